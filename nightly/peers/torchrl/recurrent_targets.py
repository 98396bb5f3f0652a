"""DQN's targets for one episode, against the Q-values that the same weights gave while playing."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import GymEnv, InitTracker
from torchrl.modules import LSTMModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, HardUpdate

torch.manual_seed(0)
env = GymEnv("CartPole-v1").append_transform(InitTracker())
env.set_seed(0)
lstm = LSTMModule(4, 8, in_key="observation", out_key="features")
env.append_transform(lstm.make_tensordict_primer())
head = TensorDictModule(torch.nn.Linear(8, 2), ["features"], ["action_value"])
policy = TensorDictSequential(lstm, head, QValueModule(spec=env.action_spec))
loss = DQNLoss(policy, action_space=env.action_spec)
loss.make_value_estimator(gamma=0.9)
HardUpdate(loss)


def targets(next_steps):
    return (1 + 0.9 * next_steps["chosen_action_value"]).flatten()


with torch.no_grad():
    episode = env.rollout(4, policy)
    loss(batch := episode.clone())
    got = (episode["chosen_action_value"] + batch["td_error"].sqrt()).flatten()[:-1]
    with set_recurrent_mode(True):
        forgetful = policy(episode[1:].exclude("recurrent_state_h", "recurrent_state_c").clone())
for label, numbers in [
    ("expected targets", targets(episode[1:])),
    ("got", got),
    ("without the first observation, they would be", targets(forgetful)),
]:
    print(label, numbers.double().numpy().round(3).tolist())

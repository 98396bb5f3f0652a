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

with torch.no_grad():
    episode = env.rollout(4, policy)
played = episode["chosen_action_value"].flatten()
expected = 1 + 0.9 * played[1:]
for recurrent in False, True:
    with set_recurrent_mode(recurrent):
        loss(batch := episode.clone())
    got = (played + batch["td_error"].flatten().sqrt())[:-1]
    shown = (each.double().numpy().round(3).tolist() for each in (expected, got))
    print("recurrent mode {}: expected targets {}, got {}".format(recurrent, *shown))

"""A batch of two slices, from two episodes. Only the first slice is changed."""

import torch
import torchrl
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, InitTracker, StepCounter
from torchrl.modules import LSTMModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, HardUpdate

torchrl.logger.setLevel("WARNING")
torch.manual_seed(0)
env = GymEnv("CartPole-v1").append_transform(InitTracker()).append_transform(StepCounter(4))
env.set_seed(0)
lstm = LSTMModule(4, 8, in_key="observation", out_key="features")
env.append_transform(lstm.make_tensordict_primer())
head = TensorDictModule(torch.nn.Linear(8, 2), ["features"], ["action_value"])
policy = TensorDictSequential(lstm, head, QValueModule(spec=env.action_spec))
loss = DQNLoss(policy, action_space=env.action_spec)
HardUpdate(loss)

sampler = SliceSampler(slice_len=4, end_key=("next", "done"))
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40), sampler=sampler)
with torch.no_grad():
    buffer.extend(env.rollout(40, policy, break_when_any_done=False))
    batch = buffer.sample(8)
    changed = batch.clone()
    changed["next", "observation"][:4] += 5
    with set_recurrent_mode(True):
        loss(batch), loss(changed)
moved = (batch["td_error"][4:].sqrt() - changed["td_error"][4:].sqrt()).abs().flatten()
print("expected the second slice's targets to move by 0, got", moved.double().numpy().round(3))

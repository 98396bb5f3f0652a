"""Two steps with TD errors of 1 and 3, in a prioritized buffer with alpha 1."""

import numpy as np
import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import Categorical, LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

torchrl.logger.setLevel("WARNING")
np.random.seed(0)
torch.manual_seed(0)
network = torch.nn.Linear(1, 2, bias=False)  # every observation is 0, and so is every Q-value
loss = DQNLoss(QValueActor(network, spec=Categorical(2)), action_space="categorical")
ended, observation = torch.ones(2, 1, dtype=torch.bool), torch.zeros(2, 1)
after = dict(observation=observation, reward=torch.tensor([[1.0], [3.0]]), done=ended)
steps = TensorDict(observation=observation, action=torch.tensor([0, 0]), next=after, batch_size=2)

buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(2))
buffer.extend(steps)
loss(batch := buffer.sample(64))
buffer.update_tensordict_priority(batch)
share = (buffer.sample(20_000)["next", "reward"] == 3).float().mean()
print(f"expected the larger error in 3/4 = 0.75 of the draws, got {share:.2f}")

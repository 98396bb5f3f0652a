"""A priority arrives after the step that it was meant for has been overwritten."""

import torch
from torchrl.data import ListStorage, PrioritizedReplayBuffer

buffer = PrioritizedReplayBuffer(alpha=1, beta=1, storage=ListStorage(2))
slots = buffer.extend(torch.tensor([1, 2]))
buffer.extend(torch.tensor([3, 4]))
buffer.update_priority(slots[:1], torch.tensor([1e9]))  # for step 1
print("expected draws of steps [3, 4], got", sorted(set(buffer.sample(100).tolist())))

"""A buffer with a row for each env is given rollouts of two steps, then of one."""

import logging

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

ENVS = 4

logging.getLogger("torchrl").setLevel(logging.WARNING)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100, ndim=2))
for steps in 2, 1:
    before = len(buffer)
    try:
        buffer.extend(TensorDict({"reward": torch.zeros(ENVS, steps, 1)}, [ENVS, steps]))
        outcome = len(buffer) - before
    except RuntimeError:
        outcome = "a RuntimeError"
    print(f"rollouts of {steps}: expected {ENVS * steps} more steps, got {outcome}")

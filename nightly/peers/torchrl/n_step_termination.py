"""A two-step episode without rewards terminates in a state that the critic values at 1."""

import torch
from tensordict import TensorDict
from torchrl.data import MultiStep
from torchrl.objectives.value import TD0Estimator

ends = torch.tensor([[False], [True]])
after = {"reward": torch.zeros(2, 1), "value": torch.ones(2, 1), "done": ends, "terminated": ends}
steps = MultiStep(gamma=0.9, n_steps=3)(TensorDict({"next": after}, [2]))
estimator = TD0Estimator(gamma=0.9, value_network=None)  # as in DQNLoss
targets = estimator.value_estimate(steps, next_value=steps["next", "value"])
print("expected targets [0, 0], got", [round(target, 2) for target in targets.flatten().tolist()])

"""An observation that is a 2 by 2 grid of categories, flattened as the connector does it."""

import gymnasium as gym
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor

grid = gym.spaces.MultiDiscrete([[2, 3], [4, 2]])
try:
    flatten_inputs_to_1d_tensor(grid.sample(), grid, batch_axis=False)
except ValueError as error:
    print("expected 11 numbers, or a word about the space, got:", error)

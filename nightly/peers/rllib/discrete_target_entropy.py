"""SAC's automatic target entropy for Discrete actions is one that no policy has."""

import math

import gymnasium as gym
from ray.rllib.algorithms.sac import SACConfig

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(4)
learner = SACConfig().build_learner(spaces={"default_policy": spaces, "__env_single__": spaces})
target = float(learner.target_entropy["default_policy"])
print(f"expected a target entropy between 0 and {math.log(4):.2f}, got {target:g}")

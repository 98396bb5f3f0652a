"""An env whose observation is the number of its episode."""

import gymnasium as gym
import numpy as np
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper


class Resets(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 99), gym.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        self.count += 1
        return np.float32([self.count]), {}

    def step(self, action):
        return np.float32([self.count]), 0.0, False, False, {}


collector = Collector(GymWrapper(Resets()), None, frames_per_batch=1, total_frames=1)
collector.set_seed(0)
step = next(iter(collector))
acted_on, led_to = step["observation"].item(), step["next", "observation"].item()
print(f"expected to act on the observation of episode {led_to:g}, got that of {acted_on:g}")

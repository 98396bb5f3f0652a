"""Observations that are 2 by 2 grids, of categories and of bits."""

import gymnasium as gym
from torchrl.envs import GymWrapper, SerialEnv

for grid in gym.spaces.MultiDiscrete([[2, 3], [4, 2]]), gym.spaces.MultiBinary([2, 2]):

    def make(grid=grid):
        env = gym.make("CartPole-v1")
        return GymWrapper(gym.wrappers.TransformObservation(env, lambda _: grid.sample(), grid))

    try:
        SerialEnv(2, make).rollout(2)
    except (RuntimeError, TypeError) as error:
        print("expected a rollout, or a word about the space, got:", error)

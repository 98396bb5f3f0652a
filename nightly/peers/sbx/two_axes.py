"""An observation that is a 2 by 2 grid of categories."""

import gymnasium as gym
from sbx import DQN

grid = gym.spaces.MultiDiscrete([[2, 3], [4, 2]])
env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: grid.sample(), grid)
try:
    DQN("MlpPolicy", env).learn(10)
except ValueError as error:
    print("expected training, or a word about the space, got:", error)

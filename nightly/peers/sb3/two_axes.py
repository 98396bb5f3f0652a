"""An observation that is a 2 by 2 grid of categories."""

import gymnasium as gym
from stable_baselines3 import PPO

env = gym.make("CartPole-v1")
env.observation_space = gym.spaces.MultiDiscrete([[2, 3], [4, 2]])
try:
    PPO("MlpPolicy", env)
except ValueError as error:
    print("expected a model, or a word about the space, got:", error)

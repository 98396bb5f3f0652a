"""An env whose actions are 5, 6 and 7."""

import gymnasium as gym
from torchrl.envs import GymWrapper

env = gym.make("CartPole-v1").unwrapped
env.action_space = gym.spaces.Discrete(3, start=5)
wrapped = GymWrapper(env)
taken = {int(wrapped.read_action(wrapped.action_spec.rand())) for _ in range(100)}
print("expected actions [5, 6, 7], got", sorted(taken))

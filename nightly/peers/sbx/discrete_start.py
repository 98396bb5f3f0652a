"""An env whose actions are 5, 6 and 7."""

import gymnasium as gym
from sbx import PPO

env = gym.make("CartPole-v1")
env.action_space = gym.spaces.Discrete(3, start=5)
model, (observation, _) = PPO("MlpPolicy", env), env.reset()
taken = {int(model.predict(observation)[0]) for _ in range(100)}
print("expected actions [5, 6, 7], got", sorted(taken))

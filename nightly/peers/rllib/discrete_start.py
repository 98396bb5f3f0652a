"""An env whose actions are 5, 6 and 7."""

import gymnasium as gym
from ray.rllib.algorithms.ppo import PPOConfig

taken = set()


class Shifted(gym.ActionWrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = gym.spaces.Discrete(3, start=5)

    def action(self, action):
        taken.add(int(action))
        return 0


config = PPOConfig().environment(Shifted, disable_env_checking=True).env_runners(num_env_runners=0)
config.build_algo().env_runner.sample(num_timesteps=100)
print("expected actions [5, 6, 7], got", sorted(taken))

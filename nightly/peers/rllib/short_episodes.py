"""Half of all episodes last one step, and half last 50. Each evaluation plays ten on eight envs."""

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

rng = np.random.default_rng(0)


class ShortOrLong(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = rng.choice([1, 50])
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.ones(1, np.float32), 1.0, self.left == 0, False, {}


config = PPOConfig().environment(ShortOrLong).env_runners(num_envs_per_env_runner=8)
sampler = SingleAgentEnvRunner(config=config)
returns = [episode.get_return() for _ in range(50) for episode in sampler.sample(num_episodes=10)]
print(f"expected a mean return near 25.5, got {np.mean(returns):.1f} over {len(returns)} episodes")

"""A restored learner refreshes its target network at once, in the middle of a period."""

import gymnasium as gym
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
spaces = {"default_policy": spaces, "__env_single__": spaces}


def refreshes(learner, step):
    online, target = learner.module["default_policy"].get_target_network_pairs()[0]
    with torch.no_grad():
        next(online.parameters()).add_(1)
    counts = {"num_env_steps_sampled_lifetime": step, "num_env_steps_trained_lifetime": step}
    learner.after_gradient_based_update(timesteps=counts)
    return torch.equal(next(online.parameters()), next(target.parameters()))


for config in DQNConfig(), APPOConfig():
    original, restored = (config.build_learner(spaces=spaces) for _ in range(2))
    assert refreshes(original, 1_000_000)
    restored.set_state(original.get_state())
    expected, got = (refreshes(learner, 1_000_001) for learner in (original, restored))
    print(f"{type(config).__name__}: a refresh one step later? expected {expected}, got {got}")

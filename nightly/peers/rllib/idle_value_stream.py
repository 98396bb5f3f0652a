"""With atoms, the dueling head's value stream changes no Q-value."""

import gymnasium as gym
import torch
from ray.rllib.algorithms.dqn import DQNConfig

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
spaces = {"default_policy": spaces, "__env_single__": spaces}

for atoms in 1, 51:
    config = DQNConfig().training(dueling=True, num_atoms=atoms)
    module = config.build_learner(spaces=spaces).module["default_policy"]
    with torch.no_grad():
        before = module.compute_q_values({"obs": torch.ones(1, 1)})["qf_preds"]
        [*module.vf.parameters()][-1].add_(5)  # the stream's last bias
        after = module.compute_q_values({"obs": torch.ones(1, 1)})["qf_preds"]
    move = (after - before).abs().max()
    print(f"num_atoms {atoms}: expected the Q-values to move, got a move of {move:.2f}")

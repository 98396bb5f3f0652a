"""PPO appends a row to each episode, for its bootstrap, and then treats that row as data."""

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
config = PPOConfig().training(gamma=0.5)
learner = config.build_learner(spaces={"default_policy": spaces, "__env_single__": spaces})


def episodes():
    """32 of one step each, which pay 0 and 2 by turns."""
    outputs = {"action_logp": [np.log(0.5)], "action_dist_inputs": [np.zeros(2, np.float32)]}
    return [
        SingleAgentEpisode(
            observations=[np.zeros(1, np.float32)] * 2,
            actions=[0],
            rewards=[2.0 * (i % 2)],
            extra_model_outputs=outputs,
            terminated=True,
            len_lookback_buffer=0,
        ).to_numpy()
        for i in range(32)
    ]


batch = learner._make_batch_if_necessary(TrainingData(episodes=episodes()))["default_policy"]
real = batch["advantages"][batch["loss_mask"]]
print(f"expected advantages of mean 0 and deviation 1, got {real.mean():.2f} and {real.std():.2f}")

learner.update(episodes=episodes(), num_epochs=1, minibatch_size=16)
updates = max(int(moments["step"]) for moments in learner.get_optimizer().state.values())
print("expected 2 updates from 32 steps in minibatches of 16, got", updates)

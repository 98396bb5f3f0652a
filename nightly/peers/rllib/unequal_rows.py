"""Two learners' minibatches are equally long, and hold different numbers of real steps."""

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
learner = PPOConfig().build_learner(spaces={"default_policy": spaces, "__env_single__": spaces})


def episode(steps):
    outputs = {"action_logp": [np.log(0.5)], "action_dist_inputs": [np.zeros(2, np.float32)]}
    return SingleAgentEpisode(
        observations=[np.zeros(1, np.float32)] * (steps + 1),
        actions=[0] * steps,
        rewards=[0.0] * steps,
        extra_model_outputs={name: one * steps for name, one in outputs.items()},
        terminated=True,
        len_lookback_buffer=0,
    ).to_numpy()


def weight_of_a_row(share):
    """The second derivative of the loss at a row's value. The learners' losses are averaged."""
    whole = learner._make_batch_if_necessary(TrainingData(episodes=share))
    rows = MiniBatchCyclicIterator(whole, minibatch_size=16, shuffle_batch_per_epoch=False)
    batch = next(iter(rows)).policy_batches
    outputs, values = learner.module.forward_train(batch), torch.zeros(16, requires_grad=True)
    learner.module["default_policy"].compute_values = lambda *_, **__: values
    loss = learner.compute_losses(fwd_out=outputs, batch=batch)["default_policy"]
    del learner.module["default_policy"].compute_values
    (gradient,) = torch.autograd.grad(loss, values, create_graph=True)
    return float(torch.autograd.grad(gradient[0], values)[0][0])


short, long = weight_of_a_row([episode(1) for _ in range(32)]), weight_of_a_row([episode(32)])
print(f"expected a step to weigh the same on both learners, got {short / long:g} times as much")

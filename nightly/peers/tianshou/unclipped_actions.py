"""TD3's critics read actions beyond the bounds: from the buffer, and in the target."""

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import TD3
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, ReplayBuffer
from tianshou.exploration import GaussianNoise
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step

np.random.seed(0)
torch.manual_seed(0)
env, adam, buffer = gym.make("Pendulum-v1"), AdamOptimizerFactory(), ReplayBuffer(500)
actor = ContinuousActorDeterministic(preprocess_net=Net(state_shape=3), action_shape=1)
torch.nn.init.constant_([*actor.parameters()][-1], 100)  # so that it says 1, the upper bound
critic = ContinuousCritic(preprocess_net=Net(state_shape=3, action_shape=1, concat=True))
policy = ContinuousDeterministicPolicy(
    actor=actor, exploration_noise=GaussianNoise(sigma=0.1), action_space=env.action_space
)
td3 = TD3(policy=policy, policy_optim=adam, critic=critic, critic_optim=adam)
Collector(td3, env, buffer, exploration_noise=True).collect(500, reset_before_collect=True)
print(f"expected stored actions of at most 1, got {buffer.act.max():.1f}")

td3.critic_old.register_forward_pre_hook(
    lambda _, inputs: print(f"expected target actions of at most 1, got {inputs[1].max():.1f}")
)
with policy_within_training_step(policy):
    td3.update(buffer, 500)

"""`return_scaling` takes the deviation of the value targets, which short rollouts make smaller."""

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

rng, actor = np.random.default_rng(0), Net(state_shape=1, action_shape=2)
policy = DiscreteActorPolicy(actor=actor, action_space=gym.spaces.Discrete(2))
critic = DiscreteCritic(preprocess_net=Net(state_shape=1, action_shape=2))
torch.nn.utils.vector_to_parameters(torch.zeros(100), critic.parameters())  # the true value is 0
settings = {"gamma": 0.8, "gae_lambda": 1, "return_scaling": True}

for length in 100, 2:  # of a rollout, in an endless episode that pays 3 or -3
    ppo = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(lr=0), **settings)
    for rewards in rng.choice([-3, 3], (200, length)):
        buffer, seen = ReplayBuffer(length), {"obs": np.ones(1), "obs_next": np.ones(1), "info": {}}
        for reward in rewards:
            buffer.add(Batch(**seen, act=0, rew=reward, terminated=False, truncated=False))
        with policy_within_training_step(policy):
            ppo.update(buffer, length, 1)
    scale = ppo.ret_rms.var**0.5
    print(f"rollouts of {length}: expected 3 / sqrt(1 - 0.8^2) = 5, got {scale:.1f}")

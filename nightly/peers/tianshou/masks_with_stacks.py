"""A masked, recurrent Q policy, given a batch from a buffer with `stack_num`."""

import gymnasium as gym
import numpy as np
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Batch, ReplayBuffer
from tianshou.utils.net.common import Recurrent

buffer = ReplayBuffer(1, stack_num=4)
seen = {"obs": np.ones(1), "mask": np.ones(2, bool)}
buffer.add(Batch(obs=seen, obs_next=seen, act=0, rew=0, terminated=True, truncated=False))
network = Recurrent(layer_num=1, state_shape=1, action_shape=2)
policy = DiscreteQLearningPolicy(model=network, action_space=gym.spaces.Discrete(2))
try:
    print("expected actions of shape (8,), got", policy(buffer.sample(8)[0]).act.shape)
except RuntimeError as error:
    print("expected actions of shape (8,), got RuntimeError:", error)

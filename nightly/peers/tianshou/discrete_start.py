"""A policy for the actions 5, 6 and 7."""

import gymnasium as gym
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.utils.net.common import Net

actions = gym.spaces.Discrete(3, start=5)
policy = DiscreteActorPolicy(actor=Net(state_shape=1, action_shape=3), action_space=actions)
print("expected actions [5, 6, 7], got", sorted({policy.compute_action([0]) for _ in range(200)}))

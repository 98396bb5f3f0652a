"""What `Algorithm.state_dict` leaves out: the target's counter, the schedule and the scale."""

import gymnasium as gym
import numpy as np
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch, ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

actions, buffer = gym.spaces.Discrete(2), ReplayBuffer(2)
for reward in 0, 20:
    seen = {"obs": np.ones(1), "obs_next": np.ones(1), "info": {}}
    buffer.add(Batch(**seen, act=0, rew=reward, terminated=True, truncated=False))


def dqn():
    policy = DiscreteQLearningPolicy(model=Net(state_shape=1, action_shape=2), action_space=actions)
    return DQN(policy=policy, optim=AdamOptimizerFactory(), target_update_freq=100)


def ppo():
    policy = DiscreteActorPolicy(actor=Net(state_shape=1, action_shape=2), action_space=actions)
    critic = DiscreteCritic(preprocess_net=Net(state_shape=1, action_shape=2))
    falling = AdamOptimizerFactory(1e-3).with_lr_scheduler_factory(
        LRSchedulerFactoryLinear(1, 10, 1)
    )
    return PPO(policy=policy, critic=critic, optim=falling, return_scaling=True)


def original_and_restored(build, *update_arguments):
    original, restored = build(), build()
    with policy_within_training_step(original.policy):
        for _ in range(5):
            original.update(buffer, *update_arguments)
    restored.load_state_dict(original.state_dict())
    return original, restored


expected, got = (each._iter for each in original_and_restored(dqn, 2))
print(f"expected {expected} updates since the target's refresh, got {got}: it is refreshed at once")
pair = original_and_restored(ppo, 2, 1)
expected, got = (each.lr_schedulers[0].last_epoch for each in pair)
print(f"expected the schedule at step {expected}, got {got}")
expected, got = (each.ret_rms.var**0.5 for each in pair)
print(f"expected returns scaled by {expected:g}, got {got:g}")

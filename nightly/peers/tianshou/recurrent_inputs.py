"""A recurrent policy with frozen weights, as it acts and as it is trained."""

import gymnasium as gym
import torch
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Batch, Collector, ReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Recurrent

torch.manual_seed(0)
envs, buffer = DummyVectorEnv([lambda: gym.make("CartPole-v1")]), ReplayBuffer(9, stack_num=4)
network = Recurrent(layer_num=1, state_shape=4, action_shape=2)
policy = DiscreteQLearningPolicy(model=network, action_space=envs.action_space[0])
acted = []
hook = network.register_forward_hook(lambda _, __, output: acted.append(output[0]))
Collector(policy, envs, buffer).collect(6, reset_before_collect=True, gym_reset_kwargs={"seed": 0})
hook.remove()

batch = buffer[:]
same = torch.isclose(torch.cat(acted), policy(batch).logits, atol=1e-6).all(-1)
print("expected the learner to see the actor's outputs at steps [0, 1, 2, 3, 4, 5], got", end=" ")
print(same.nonzero().flatten().tolist())
bootstrap = policy(Batch(obs=batch.obs_next[:1], info={})).logits
same = torch.allclose(bootstrap, acted[1], atol=1e-6)
print(
    "expected step 0 to be bootstrapped from the outputs of step 1, got",
    "those" if same else "others",
)

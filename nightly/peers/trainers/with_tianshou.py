"""Trains one of Tianshou's other algorithms, as its examples do: `with_tianshou.py ALGORITHM`."""

import sys

import gymnasium as gym
import numpy as np
import torch
from tianshou import algorithm as algorithms
from tianshou.algorithm.modelfree import c51, ddpg, discrete_sac, qrdqn, reinforce, sac
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.exploration import GaussianNoise
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import Net

np.random.seed(0)  # whether an action passes a bound within an audit is a matter of chance
torch.manual_seed(0)
NAME = sys.argv[1]
ENV = "Pendulum-v1" if NAME in ("ddpg", "td3", "sac") else "CartPole-v1"
envs = DummyVectorEnv([lambda: gym.make(ENV)] * 4)
observations, actions = envs.observation_space[0], envs.action_space[0]
adam = AdamOptimizerFactory(lr=1e-3)


def network(**settings):
    return Net(state_shape=observations.shape, hidden_sizes=[32], **settings)


def discrete_actor():
    return discrete.DiscreteActor(
        preprocess_net=network(), action_shape=actions.n, softmax_output=False
    )


def critic():
    if isinstance(actions, gym.spaces.Discrete):
        return discrete.DiscreteCritic(preprocess_net=network(), last_size=actions.n)
    torso = network(action_shape=actions.shape, concat=True)
    return continuous.ContinuousCritic(preprocess_net=torso)


def off_policy_actor_critic():
    parts = dict(policy_optim=adam, critic=critic(), critic_optim=adam)
    twin = dict(critic2=critic(), critic2_optim=adam)
    if NAME == "discrete-sac":
        policy = discrete_sac.DiscreteSACPolicy(actor=discrete_actor(), action_space=actions)
        alpha = sac.AutoAlpha(0.5, -1.0, adam)
        return algorithms.DiscreteSAC(policy=policy, alpha=alpha, **parts, **twin)
    layers = dict(preprocess_net=network(), action_shape=actions.shape)
    if NAME == "sac":
        actor = continuous.ContinuousActorProbabilistic(
            **layers, unbounded=True, conditioned_sigma=True
        )
        policy = sac.SACPolicy(actor=actor, action_space=actions)
        return algorithms.SAC(policy=policy, alpha=sac.AutoAlpha(-1, -1.0, adam), **parts, **twin)
    policy = ddpg.ContinuousDeterministicPolicy(
        actor=continuous.ContinuousActorDeterministic(**layers),
        exploration_noise=GaussianNoise(sigma=0.1),
        action_space=actions,
    )
    if NAME == "td3":
        return algorithms.TD3(policy=policy, **parts, **twin)
    return algorithms.DDPG(policy=policy, **parts)


def distributional_dqn():
    acting = dict(action_space=actions, eps_training=0.3)
    learning = dict(optim=adam, n_step_return_horizon=3, target_update_freq=50)
    if NAME == "c51":
        model = network(action_shape=actions.n, num_atoms=51, softmax=True)
        return algorithms.C51(policy=c51.C51Policy(model, **acting), **learning)
    policy = qrdqn.QRDQNPolicy(model=network(action_shape=actions.n, num_atoms=8), **acting)
    return algorithms.QRDQN(policy=policy, num_quantiles=8, **learning)


def policy_gradient():
    policy = reinforce.DiscreteActorPolicy(actor=discrete_actor(), action_space=actions)
    if NAME == "reinforce":
        return algorithms.Reinforce(policy=policy, optim=adam)
    value = discrete.DiscreteCritic(preprocess_net=network())
    return algorithms.A2C(policy=policy, critic=value, optim=adam)


if NAME in ("reinforce", "a2c"):
    algorithm, kind = policy_gradient(), OnPolicyTrainerParams
    rounds = dict(batch_size=None, collection_step_num_env_steps=64)
    if NAME == "reinforce":
        rounds |= dict(collection_step_num_env_steps=None, collection_step_num_episodes=8)
else:
    algorithm = distributional_dqn() if NAME in ("c51", "qrdqn") else off_policy_actor_critic()
    kind = OffPolicyTrainerParams
    rounds = dict(collection_step_num_env_steps=16, update_step_num_gradient_steps_per_sample=0.25)
collector = Collector(algorithm, envs, VectorReplayBuffer(20_000, 4), exploration_noise=True)
algorithm.run_training(kind(training_collector=collector, show_progress=False, **rounds))

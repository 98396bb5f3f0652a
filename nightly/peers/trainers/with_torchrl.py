"""Trains one of TorchRL's other losses, as its examples do: `with_torchrl.py ALGORITHM`."""

import sys

import torch
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequential
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv
from torchrl.objectives.value import GAE

NAME = sys.argv[1]
env = GymEnv("Pendulum-v1" if NAME in ("ddpg", "td3", "sac") else "CartPole-v1")
spec = env.action_spec
observations, actions = env.observation_spec["observation"].shape[-1], spec.shape[-1]


def layers(outputs, inputs=observations):
    return modules.MLP(inputs, outputs, num_cells=[32])


def network(outputs, key):
    return Module(layers(outputs), ["observation"], [key])


def critic():
    return modules.ValueOperator(layers(1, observations + actions), ["observation", "action"])


def stochastic_actor():
    parts, keys = network(actions, "logits"), ["logits"]
    kind, bounds = modules.OneHotCategorical, {}
    if NAME == "sac":
        keys, head = ["loc", "scale"], NormalParamExtractor()
        parts = Module(torch.nn.Sequential(layers(2 * actions), head), ["observation"], keys)
        kind, bounds = modules.TanhNormal, dict(low=spec.space.low, high=spec.space.high)
    return modules.ProbabilisticActor(
        parts,
        in_keys=keys,
        spec=spec,
        distribution_class=kind,
        distribution_kwargs=bounds,
        default_interaction_type=ExplorationType.RANDOM,
    )


def build():
    """-> the policy that plays, and the loss."""
    if NAME == "c51":
        support = torch.linspace(-10, 10, 51)
        actor = modules.DistributionalQValueActor(layers((51, actions)), support, spec=spec)
        loss = objectives.DistributionalDQNLoss(actor, gamma=0.99)
        return Sequential(actor, modules.EGreedyModule(spec, 0.3, 0.3)), loss
    if NAME in ("ddpg", "td3"):
        actor = Sequential(
            network(actions, "raw"), modules.TanhModule(["raw"], ["action"], spec=spec)
        )
        noisy = Sequential(actor, modules.AdditiveGaussianModule(spec, std=0.1))
        if NAME == "ddpg":
            return noisy, objectives.DDPGLoss(actor, critic(), delay_actor=True)
        return noisy, objectives.TD3Loss(actor, critic(), action_spec=spec)
    actor = stochastic_actor()
    if NAME == "sac":
        return actor, objectives.SACLoss(actor, critic())
    if NAME == "discrete-sac":
        q = network(actions, "action_value")
        return actor, objectives.DiscreteSACLoss(actor, q, action_space=spec, num_actions=actions)
    return actor, objectives.A2CLoss(actor, network(1, "state_value"))


def step(batch):
    optimizer.zero_grad()
    sum(value for name, value in loss(batch).items() if name.startswith("loss")).backward()
    optimizer.step()


policy, loss = build()
optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
if NAME == "a2c":
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=loss.critic_network)
    for rollout in Collector(env, policy, frames_per_batch=64):
        with torch.no_grad():
            gae(rollout)
        step(rollout)
else:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20_000), batch_size=64)
    targets = objectives.SoftUpdate(loss, tau=0.005)
    for rollout in Collector(env, policy, frames_per_batch=16):
        buffer.extend(rollout)
        for _ in range(4):
            step(buffer.sample())
            targets.step()

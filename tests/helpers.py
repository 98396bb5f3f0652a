"""Envs, encoders and shortcuts that several test files use."""

import copy
import dataclasses
import itertools
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import minirl
from minirl.api.training import find_config_class
from minirl.core.learners import Learners
from minirl.runner.earlier import Earlier
from minirl.runner.job import Job, Options
from minirl.runner.run import Run
from minirl.runner.source import EnvSource
from minirl.store.folder import RunFolder

ALGORITHMS = ["ppo", "appo", "dqn"]
MINIRL = [sys.executable, "-m", "minirl"]
# algorithm, masked, recurrent, pixels
COMBINATIONS = list(itertools.product(ALGORITHMS, *[(False, True)] * 3))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
no_torchrun = pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv there")


def nightly(*values):
    """A case of a parametrized test that only the nightly runs."""
    return pytest.param(*values, marks=pytest.mark.nightly)


def skip_without_fork(small_trainer):
    if sys.platform == "win32" and small_trainer in ("appo", "parallel_dqn"):
        pytest.skip("that trainer forks")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def small(algorithm, **settings):
    """A config that does several updates within 200 steps."""
    base = {"num_envs": 4, "rollout_length": 8, "minibatch_size": 32, "hidden_sizes": (16,)}
    if settings.get("recurrent"):
        base["recurrent_size"] = 8
    if algorithm == "appo":
        base |= {"actors": 0, "target_every_updates": 3}
    if algorithm == "dqn":
        base |= {"learning_starts": 60, "target_every_steps": 40, "minibatch_size": 8}
        base |= {"capacity": 2_000, "steps_per_update": 16}
        base |= {"sequence_length": 4, "burn_in": 2} if settings.get("recurrent") else {}
    return getattr(minirl, algorithm.upper())(**base | settings)


def train(config, env, steps=200, **options):
    return minirl.train(config, env, steps, **{"progress": False, "device": "cpu"} | options)


def weights(thing):
    network = getattr(thing, "network", thing)
    return torch.cat(
        [tensor.detach().cpu().double().flatten() for tensor in network.state_dict().values()]
    )


def same_weights(first, second):
    return torch.equal(weights(first), weights(second))


@contextmanager
def learner_for(config, env, learners=None, encoder=None, **options):
    """An algorithm's `Learner`, outside of its loop."""
    options, earlier = Options(**options), None
    if options.resume:
        earlier = Earlier.to_resume(RunFolder(Path(options.out)), None, config)
    job = Job("test", config, options, EnvSource(env, {}, 0), {}, encoder, None, earlier=earlier)
    with ExitStack() as cleanup:
        run = Run(job, learners or Learners(torch.device("cpu")), cleanup, lambda: False)
        yield sys.modules[type(config).__module__].Learner(config, run)


def experience(learner, steps=24):
    """What the algorithm's `update` takes, before `run.batch`: a rollout, or a replay sample."""
    rows = learner.run.collector.collect(steps)
    if not isinstance(learner.config, minirl.DQN):
        return rows
    replay = minirl.dqn.build_replay(learner.config, learner.run)
    replay.add(rows[:-1])
    sample = replay.sample(12, np.random.default_rng(0))
    return dataclasses.replace(sample, probabilities=np.linspace(0.01, 0.2, 12))


def gradient(learner, data):
    """The gradient of the first update on `data`, before clipping and Adam. No weight changes."""
    found, optimizer = [], learner.optimizer

    def only_backward(losses, valid):
        means = optimizer.backward(losses, valid)
        found.append(optimizer.gradient.clone())
        return means

    optimizer.step = only_backward
    learner.run.rng = np.random.default_rng(0)
    learner.update(learner.run.batch(data) if isinstance(data, np.ndarray) else copy.copy(data))
    return found[0]


class Wander(gymnasium.Env):
    """Random observations and rewards, with short episodes that end in both ways.

    It raises on an illegal action, so every test that uses it checks masking too.
    """

    def __init__(self, masked=False, pixels=False, action_space=None):
        self.masked = masked
        self.action_space = action_space or Discrete(4)
        self.inner = Box(0, 255, (6, 7, 3), np.uint8) if pixels else Box(-3, 3, (3,))
        mask = Box(0, 1, (4,), np.int8)
        self.observation_space = Dict(x=self.inner, action_mask=mask) if masked else self.inner

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masked or self.mask[action], "illegal action"
        reward = float(np.float32(2 * self.np_random.normal() + np.sum(action)))
        luck = self.np_random.random()
        return self.observe(), reward, luck < 0.1, luck > 0.9, {}

    def observe(self):
        x = self.np_random.uniform(self.inner.low, self.inner.high).astype(self.inner.dtype)
        self.mask = (self.np_random.permutation(4) < 2).astype(np.int8)
        return {"x": x, "action_mask": self.mask} if self.masked else x


class NormedEncoder(nn.Module):
    """A user's encoder with running statistics and a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Tanh())
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, obs):
        return self.gain * self.layers(obs)


def edited_ppo(folder, old, new):
    """The config class of a user's copy of ppo.py."""
    source = Path(minirl.ppo.__file__).read_text(encoding="utf-8")
    assert source.count(old) == 1
    (folder / "edited_ppo.py").write_text(source.replace(old, new), encoding="utf-8")
    return find_config_class(str(folder / "edited_ppo.py"))

"""The calls that an algorithm makes. A reader of the algorithms can stop at this file."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from minirl.core.batch import Batch, Rows, row_dtype
from minirl.core.compiling import CompiledOptimizer
from minirl.core.learners import Learners
from minirl.core.networks import Architecture, Network
from minirl.core.normalization import RewardScaler
from minirl.core.optimizer import Optimizer
from minirl.core.schedules import Clock
from minirl.errors import SettingsError
from minirl.models.whole import build_network
from minirl.runner.actors import ActorPool
from minirl.runner.job import Job
from minirl.runner.periodic import PeriodicTasks
from minirl.runner.progress import Metrics
from minirl.runner.rollout import Collector, start_collecting
from minirl.runner.seeding import env_seed, seed_globals
from minirl.runner.storage import Storage
from minirl.store.checkpoint import value_units
from minirl.system.memory import require_memory
from minirl.system.watchdog import WATCHDOG

N = TypeVar("N", bound=Network)
T = TypeVar("T")


class Run:
    """One learner's part in a run. An algorithm builds its parts, and loops over `iterations()`.

    `steps` counts real env steps over all learners, `now(setting)` is a schedule's present value,
    `rng` is for shuffling and sampling, and `learners` reaches the other learners.
    """

    network: Network
    optimizer: Optimizer

    def __init__(
        self, job: Job, learners: Learners, cleanup: ExitStack, interrupted: Callable[[], bool]
    ) -> None:
        self.job, self.config, self.seed = job, job.config, job.options.seed
        self.learners, self.device = learners, learners.device
        self.source, self.spec = job.source, replace(job.source.spec, info_keys=())
        self.columns = job.source.columns(self.config.num_envs)  # B, of one collector's rows
        self.cleanup = cleanup  # is closed however the run ends
        self._interrupted, self._stopping = interrupted, False

        self.metrics = Metrics(job.source.spec.info_keys, job.resumed.get("steps", 0))
        self.now = Clock(job.options.steps, self.steps)
        self._env_seed = env_seed(self.seed, self.steps, stream=learners.rank)
        seed_globals(self._env_seed)
        self.rng = np.random.default_rng([self.seed, self.steps, learners.rank])

        self.storage = Storage(job, learners, self.metrics, self.rng)
        self.kept = self.storage.kept
        self._units = value_units(self.config.to_dict(), self.spec.atari is not None)
        clip, normalize = self._units["clip_rewards"], self.config.normalize_rewards
        scale = job.earlier.policy.get("reward_scale", 1) if job.earlier else 1
        self.reward_scaler = RewardScaler(self.config.gamma, clip, normalize, scale)
        self.keep("reward_scale", self.reward_scaler)
        self._observed: list[Rows] = []  # valid rows that the network's normaliser has yet to see

    @property
    def steps(self) -> int:
        return self.metrics.steps

    # In the loop

    def iterations(self) -> Iterator[None]:
        """Yields until the steps are used up. Between iterations it logs, saves and evaluates."""
        self.storage.begin()
        periodic = PeriodicTasks(self.storage, self.optimizer, self.cleanup)
        done = self.steps >= self.now.total
        any_calls_back = self.learners.count(self.job.callback is not None) > 0
        while not done:
            yield
            self.metrics.iterations += 1
            periodic.read_losses()
            if self._observed:  # only now: the learner has to see the inputs that the actor saw
                self.network.preprocess.observe(np.concatenate(self._observed), self.learners)
                self._observed = []
            if self.config.average_steps:
                self.storage.average(self.network, new_steps=self.steps - self.now.step)
            if self.job.callback is not None:
                with WATCHDOG.paused():
                    self.job.callback(self)
            if any_calls_back:
                self.learners.barrier()
                self.storage.asked = self.learners.count(self.storage.asked) > 0
            any_stops = self.learners.count(self._stopping or self._interrupted()) > 0
            done = any_stops or self.steps >= self.now.total
            periodic.run_due(self.now.step, done)
            self.now.step = self.steps
        if not self.optimizer.updates:
            self.storage.say("the run ended before its first update, so the policy is untrained")

    def collect(self) -> Rows:
        """Play one rollout with the current network: [rollout_length + 1, B]."""
        rows = self.collector.collect(self.config.rollout_length)
        self._count(rows, actor=0)
        return rows

    def receive(self, actors: ActorPool) -> list[Rows]:
        """Wait for the actors' oldest order, and return its rows in minibatches."""
        fragments = actors.take()
        for fragment in fragments:
            self._count(fragment.rows, fragment.actor)
        self.log(policy_lag=actors.version - fragments[0].version)
        rows = np.concatenate([one.rows for one in fragments], axis=1)
        return np.array_split(rows, math.ceil(rows.shape[1] / actors.batch_columns), axis=1)

    def collect_from(self, actors: ActorPool) -> list[Rows]:
        """Send the actors the current weights, and take their oldest rows, in minibatches."""
        actors.publish(self.network)
        while len(actors.orders) <= actors.max_lag:
            actors.order()
        return self.receive(actors)

    def batch(self, rows: Rows) -> Batch:
        """Rows as tensors on the learner's device, with the rewards clipped or scaled if asked."""
        batch = Batch.from_rows(rows, self.device)
        batch.reward = self.reward_scaler.forward(batch.reward)
        return batch

    def log(self, **numbers: Any) -> None:
        """Add to the metrics. Each line of the log has the mean since the one before."""
        self.metrics.add(numbers)

    def stop(self) -> None:
        """End the run after this iteration, on all learners, as if its steps were used up."""
        self._stopping = True

    def _count(self, rows: Rows, actor: int) -> None:
        """Note the steps, episodes and statistics of a new rollout."""
        steps = rows[:-1]
        self.metrics.steps += self.learners.count(steps["valid"].sum())
        self.metrics.count_episodes(rows, actor)
        self.reward_scaler.observe(steps, actor, self.learners)
        self.network.reward_scale = self.reward_scaler.scale
        if self.config.normalize_observations:
            self._observed.append(steps[steps["valid"]])

    # In a callback

    @property
    def iteration(self) -> int:
        """How many have been finished, those before a resume included."""
        return self.metrics.iterations

    def save(self) -> Path:
        """Write a checkpoint and keep it. -> its file. Several learners write it once all their
        callbacks have returned, so it is enough for one to ask."""
        if self.storage.folder is None:
            raise SettingsError("run.save() has nowhere to write: give the run an out folder")
        self.storage.asked = True
        if self.learners.size == 1:
            self.storage.save(numbered=True)
        return self.storage.folder.kept_at(self.steps)

    # Before the loop

    def build(self, kind: type[N], **choices: bool | None) -> N:
        """The network to train: on this learner's device, with the first learner's weights."""
        own, activation = self.job.own_module, kind.default_activation
        # States that differ only in their mask have different Q-values.
        needs_mask = kind.bootstraps_with_mask and self.spec.masked
        choices["sees_mask"] = needs_mask and self.job.model is None
        if earlier := self.job.earlier:
            choices["sees_mask"] = earlier.policy["architecture"].get("sees_mask", False)
        shape = Architecture.choose(self.config, self.spec, own is not None, activation, **choices)
        shape = replace(shape, own_model=self.job.model is not None)
        network = self.network = build_network(kind, self.spec, shape, own)
        network.value_units, network.reward_scale = self._units, self.reward_scaler.scale
        if earlier:
            earlier.restore(network)
        self.learners.broadcast_weights(network.to(self.device))
        self.storage.keep_network(network)
        self.row_dtype = row_dtype(self.spec, network.state_size)
        self.require_rows((self.config.rollout_length + 1) * self.columns)
        return network

    def build_optimizer(self) -> Optimizer:
        """Adam for that network. Its `minimize` and `step` take a loss for each row."""
        lr = partial(self.now, self.config.lr)
        kind = CompiledOptimizer if self.config.compile else Optimizer
        self.optimizer = kind(self.network, self.config, self.learners, lr)
        return self.keep("optimizer", self.optimizer)

    def start_actors(self, count: int, minibatch_size: int, max_lag: int | None) -> ActorPool:
        """Processes that play with copies of the network, up to `max_lag` iterations ahead."""
        actors = ActorPool(self.job, self.network, count, minibatch_size, max_lag)
        self.cleanup.callback(actors.close)
        actors.start(self.learners, self.steps, own=None if count else self.collector)
        return actors

    def keep(self, name: str, part: T) -> T:
        """Put a part into checkpoints, and restore it now if this run is a resumed one.

        It is a tensor that changes in place, or has `state_dict` and `load_state_dict`.
        """
        self.storage.keep(name, part)
        return part

    def keep_replay(self, replay: T, save: bool) -> T:
        """Like `keep`, for a buffer, which differs between learners and may be left out."""
        self.storage.keep_replay(replay, save)
        return replay

    def require_rows(self, count: int) -> None:
        """Refuse batches that cannot fit: as rows, as tensors, and as a layer's activations."""
        needed = count * (6 * self.row_dtype.itemsize + 8 * self.network.torso.size)
        fix = "lower num_envs, rollout_length or minibatch_size"
        require_memory(needed * self.learners.local_size, f"a batch of {count:,} rows", fix)

    @cached_property
    def collector(self) -> Collector:
        """This process's own envs, which are opened at their first use."""
        open_envs = self.job.env_opener(torch.get_num_threads())
        collector = start_collecting(open_envs, self.network, self._env_seed)
        self.cleanup.callback(collector.envs.close)
        return collector

"""One learner's view of a run: all that an algorithm's loop needs and no paper describes."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from minirl.core.batch import Batch, Rows, row_dtype
from minirl.core.job import Job
from minirl.core.learners import Learners
from minirl.core.memory import require_memory
from minirl.core.networks import Architecture, Network
from minirl.core.normalization import RewardScaler
from minirl.core.optimizer import Optimizer
from minirl.core.progress import Display, Metrics
from minirl.core.rollout import Collector, start_collecting
from minirl.core.schedules import Schedule
from minirl.core.seeding import EVALUATION_STREAM, env_seed, seed_globals
from minirl.core.storage import Storage
from minirl.envs.base import Envs
from minirl.errors import TrainingError
from minirl.evaluation import play_episodes

N = TypeVar("N", bound=Network)
T = TypeVar("T")


class Run:
    """An algorithm builds its parts through this, and then loops over `iterations()`.

    Whatever it passes to `keep` goes into checkpoints, and comes back restored on a resume.
    """

    network: Network
    optimizer: Optimizer

    def __init__(
        self, job: Job, learners: Learners, cleanup: ExitStack, interrupted: Callable[[], bool]
    ) -> None:
        self.job, self.config, self.seed = job, job.config, job.options.seed
        self.learners, self.device = learners, learners.device
        self.source, self.spec = job.source, job.source.spec
        self.columns = job.source.columns(self.config.num_envs)  # B, of one collector's rows
        self.cleanup = cleanup  # is closed however the run ends
        self.storage = Storage(job, learners, cleanup)
        self.kept = self.storage.kept
        self.steps = self.storage.resumed_at or 0  # real env steps, over all learners

        self._steps_before = self.steps  # at the start of this iteration
        self._interrupted, self._stopping = interrupted, False
        self._unobserved: list[Rows] = []
        self._env_seed = env_seed(self.seed, self.steps, stream=learners.rank)
        seed_globals(self._env_seed)
        self.rng = np.random.default_rng([self.seed, self.steps, learners.rank])

        clip = self.config.clip_rewards
        clip = self.spec.atari is not None if clip is None else clip
        scaler = RewardScaler(self.config.gamma, clip, self.config.normalize_rewards)
        self.scale_rewards = self.keep("reward_scale", scaler)
        self.metrics = self.keep("metrics", Metrics())
        self.metrics.steps = self.steps

    # Building the parts

    def build(self, kind: type[N], **choices: bool | None) -> N:
        """The network to train: on this learner's device, with the first learner's weights."""
        own_encoder, activation = self.job.encoder is not None, kind.default_activation
        shape = Architecture.choose(self.config, self.spec, own_encoder, activation, **choices)
        network = self.network = kind(self.spec, shape, self.job.encoder)
        self.storage.keep_network(network)
        network.to(self.device)
        network.reward_scale = self.scale_rewards.scale
        self.learners.broadcast_weights(network)
        self.row_dtype = row_dtype(self.spec, network.state_size)
        self.require_rows((self.config.rollout_length + 1) * self.columns)
        return network

    def build_optimizer(self) -> Optimizer:
        lr = partial(self.now, self.config.lr)
        self.optimizer = self.keep(
            "optimizer", Optimizer(self.network, self.config, self.learners, lr)
        )
        return self.optimizer

    def keep(self, name: str, part: T) -> T:
        """`part` is a tensor that changes in place, or has `state_dict` and `load_state_dict`."""
        self.storage.keep(name, part)
        return part

    def keep_replay(self, replay: T, save: bool) -> T:
        """Unlike what `keep` takes, a buffer differs between learners, and may be left out."""
        self.storage.keep_replay(replay, save)
        return replay

    def require_rows(self, count: int) -> None:
        """Refuse batches that cannot fit: as rows, as tensors, and as a layer's activations."""
        needed = count * (6 * self.row_dtype.itemsize + 8 * self.network.torso.size)
        fix = "lower num_envs, rollout_length or minibatch_size"
        require_memory(needed * self.learners.local_size, f"a batch of {count:,} rows", fix)

    def env_opener(self, threads: int) -> Callable[[], Envs]:
        config = self.config
        options = config.env_workers, threads, config.timeout_seconds
        return partial(self.source.open, config.num_envs, *options)

    @cached_property
    def collector(self) -> Collector:
        open_envs = self.env_opener(torch.get_num_threads())
        collector = start_collecting(open_envs, self.network, self._env_seed)
        self.cleanup.callback(collector.envs.close)
        return collector

    # Inside the loop

    def now(self, setting: float | Schedule) -> float:
        """A schedule's value in this iteration. Plain numbers stay as they are."""
        if isinstance(setting, Schedule):
            return setting.at(self._steps_before, self.job.options.steps)
        return setting

    def collect(self) -> Rows:
        """Play one rollout with the current network: [rollout_length + 1, B]."""
        rows = self.collector.collect(self.config.rollout_length)
        self.record([(0, rows)])
        return rows

    def record(self, rollouts: list[tuple[int, Rows]]) -> None:
        """Count the steps and episodes in new rollouts, each given with its actor's number."""
        for actor, rows in rollouts:
            self.metrics.count_episodes(rows, actor)
            self.scale_rewards.observe(rows[:-1], actor, self.learners)
            if self.config.normalize_observations:
                self._unobserved.append(rows[:-1][rows["valid"][:-1]])
        if self.config.normalize_rewards:
            self.network.reward_scale = self.scale_rewards.scale
        self.steps += self.learners.count(sum(rows["valid"][:-1].sum() for _, rows in rollouts))

    def batch(self, rows: Rows) -> Batch:
        """Rows as tensors on the learner's device, with the rewards clipped or scaled if asked."""
        batch = Batch.from_rows(rows, self.device)
        batch.reward = self.scale_rewards(batch.reward)
        return batch

    def multiples_passed(self, period: float, after: int = 0) -> list[float]:
        """The multiples of `period`, beyond `after`, that `steps` passed in this iteration."""
        first, last = (
            int(steps / period) for steps in (max(self._steps_before, after), self.steps)
        )
        return [number * period for number in range(first + 1, last + 1)]

    def log(self, **numbers: Any) -> None:
        """Add to the metrics. Each line of the log has the mean since the one before."""
        self.metrics.add(numbers)

    def stop(self) -> None:
        """End the run after this iteration, on all learners, as if its steps were used up."""
        self._stopping = True

    # The loop itself

    def iterations(self) -> Iterator[None]:
        """Yields until the steps are used up. Between iterations it logs, saves and evaluates."""
        options = self.job.options
        self.storage.begin(self.rng, self.steps)
        visible = options.progress and self.learners.rank == 0
        display = self.cleanup.enter_context(closing(Display(options.steps, visible)))
        done = self.steps >= options.steps
        while not done:
            yield
            self._log_updates()
            self._update_normalizer()
            if self.job.callback is not None:
                self.job.callback(self)
            done = self.learners.count(self._stopping or self._interrupted()) > 0
            done = done or self.steps >= options.steps
            if done or self._passed(self.config.checkpoint_every_steps):
                self.storage.save(self.rng, self.steps)
            evaluating = self._passed(self.config.eval_every_steps)
            if evaluating:
                self.log(eval_return=self._evaluate())
            if done or evaluating or self._passed(self.config.log_every_steps):
                line = self.metrics.line(self.steps, self.optimizer.updates, self.learners)
                self.storage.log(line)
                display.show(line, last=done)
            self._steps_before = self.steps
        if not self.optimizer.updates:
            self.storage.say("the run ended before its first update, so the policy is untrained")

    def _passed(self, period: int | None) -> bool:
        return period is not None and self.steps // period > self._steps_before // period

    def _log_updates(self) -> None:
        """Read this iteration's losses, with one wait for the device, and stop on a bad one."""
        history, self.optimizer.history = self.optimizer.history, []
        if not history:
            return
        names = list(history[0])
        table = torch.stack([means[name] for means in history for name in names]).cpu()
        first_update = self.optimizer.updates - len(history) + 1
        for update, values in enumerate(table.view(-1, len(names)).tolist(), first_update):
            means = dict(zip(names, values, strict=True))
            if bad := [f"{name} is {x}" for name, x in means.items() if not math.isfinite(x)]:
                raise TrainingError(
                    f"in update {update}, near step {self.steps}: {', '.join(bad)}. Nothing was "
                    "saved over the last checkpoint. Look for huge rewards or observations, a "
                    "learning rate that is too high, or a fault in your encoder"
                )
            self.log(**means)
        self.log(lr=self.now(self.config.lr))

    def _update_normalizer(self) -> None:
        # Only now, after the update: the learner has to see the inputs that the actor saw.
        if self._unobserved:
            rows, self._unobserved = np.concatenate(self._unobserved), []
            self.network.preprocess.observe(rows, self.learners)

    def _evaluate(self) -> float:
        """The learners share the episodes, so that none waits long for another."""
        rank, size = self.learners.rank, self.learners.size
        start, stop = (self.config.eval_episodes * index // size for index in (rank, rank + 1))
        seed = env_seed(self.seed, self.steps, EVALUATION_STREAM) + start
        returns, _ = play_episodes(self.network, self.source, stop - start, seed, greedy=True)
        return float(np.mean(np.concatenate(self.learners.gather(returns))))

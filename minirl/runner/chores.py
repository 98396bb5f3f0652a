"""What happens between two iterations: logging, saving and evaluating."""

import math
from contextlib import ExitStack, closing

import numpy as np
import torch

from minirl.core.optimizer import Optimizer
from minirl.errors import TrainingError
from minirl.runner.episodes import play_episodes
from minirl.runner.progress import Display, Metrics
from minirl.runner.resuming import Storage
from minirl.runner.seeding import EVALUATION_STREAM, env_seed


class Chores:
    def __init__(
        self, storage: Storage, optimizer: Optimizer, metrics: Metrics, cleanup: ExitStack
    ) -> None:
        self.storage, self.optimizer, self.metrics = storage, optimizer, metrics
        self.job, self.learners = storage.job, storage.learners
        visible = self.job.options.progress and self.learners.rank == 0
        self.display = cleanup.enter_context(closing(Display(self.job.options.steps, visible)))

    def read_losses(self, steps: int) -> None:
        """Log this iteration's, with one wait for the device, and stop on a bad one."""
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
                    f"in update {update}, near step {steps}: {', '.join(bad)}. Nothing was "
                    "saved over the last checkpoint. Look for huge rewards or observations, a "
                    "learning rate that is too high, or a fault in your encoder"
                )
            self.metrics.add(means)
        self.metrics.add({"lr": self.optimizer.lr()})

    def do_those_due(self, before: int, steps: int, done: bool, rng: np.random.Generator) -> None:
        """After an iteration that took the count of env steps from `before` to `steps`."""
        config = self.job.config
        periods = config.checkpoint_every_steps, config.eval_every_steps, config.log_every_steps
        saves, evaluates, logs = (every and steps // every > before // every for every in periods)
        if done or saves:
            self.storage.save(rng, steps)
        if evaluates:
            self.metrics.add({"eval_return": self._evaluate(steps)})
        if done or evaluates or logs:
            line = self.metrics.line(steps, self.optimizer.updates, self.learners)
            if self.storage.folder and self.learners.rank == 0:
                self.storage.folder.log(line)
            self.display.show(line, last=done)

    def _evaluate(self, steps: int) -> float:
        """The learners share the episodes, so that none waits long for another."""
        job, rank, size = self.job, self.learners.rank, self.learners.size
        start, stop = (job.config.eval_episodes * index // size for index in (rank, rank + 1))
        seed = env_seed(job.options.seed, steps, EVALUATION_STREAM) + start
        returns, _ = play_episodes(self.storage.network, job.source, stop - start, seed, True)
        return float(np.mean(np.concatenate(self.learners.gather(returns))))

"""What happens between two iterations: saving, evaluating and logging."""

import math
from contextlib import ExitStack, closing

import torch

from minirl.core.optimizer import Optimizer
from minirl.errors import TrainingError, warn
from minirl.runner.devices import describe_devices
from minirl.runner.display import Display
from minirl.runner.episodes import Evaluation, Evaluator, describe_cut
from minirl.runner.seeding import EVALUATION_STREAM, env_seed
from minirl.runner.storage import Storage


class PeriodicTasks:
    def __init__(self, storage: Storage, optimizer: Optimizer, cleanup: ExitStack) -> None:
        self.storage, self.optimizer, self.metrics = storage, optimizer, storage.metrics
        job, learners = self.job, self.learners = storage.job, storage.learners
        visible = job.options.progress and learners.rank == 0
        self.display = Display(job.options.steps, visible, job.in_notebook)
        cleanup.enter_context(closing(self.display))
        self.display.announce(describe_devices(learners))

        # The learners share an evaluation's episodes, so that none waits long for another.
        config, rank, size = job.config, learners.rank, learners.size
        start, stop = (config.eval_episodes * index // size for index in (rank, rank + 1))
        source = job.eval_source or job.source
        workers = config.env_workers if source.can_use_workers else 0
        limits = config.eval_max_steps, workers, config.timeout_seconds
        self.evaluator = Evaluator(source, stop - start, config.eval_greedy, *limits)
        cleanup.enter_context(closing(self.evaluator))
        self.first_episode, self.has_cut = start, False

    def read_losses(self) -> None:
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
                    f"in update {update}, near step {self.metrics.steps}: {', '.join(bad)}. "
                    "Nothing was saved over the last checkpoint. Look for huge rewards or "
                    "observations, a learning rate that is too high, or a fault in your encoder "
                    "or model"
                )
            self.metrics.add(means)
        self.metrics.add({"lr": self.optimizer.lr()})

    def run_due(self, before: int, done: bool) -> None:
        """After an iteration that began when `before` env steps had been taken."""
        config, steps = self.job.config, self.metrics.steps
        periods = config.checkpoint_every_steps, config.eval_every_steps, config.log_every_steps
        saves, evaluates, logs = (every and steps // every > before // every for every in periods)
        asked = self.storage.asked
        can_show = self.optimizer.updates or steps >= self.job.options.steps or asked
        if can_show and not self.storage.has_begun:  # only now is an old run overwritten
            self.storage.save(with_replay=False)
        if (done or saves or asked) and self.storage.has_begun:
            self.storage.save(numbered=asked or config.keep_checkpoints is not None)
        if evaluates:
            numbers = self._evaluate(steps)
            self.metrics.add(numbers)
            self.storage.save_if_best(numbers["eval_return"])
        if done or evaluates or logs:
            line = self.metrics.line(self.optimizer.updates, self.learners, last=done)
            self.storage.log(line)
            self.display.show(line, last=done)

    def _evaluate(self, steps: int) -> dict[str, float]:
        seed = env_seed(self.job.options.seed, steps, EVALUATION_STREAM) + self.first_episode
        own = self.evaluator.play(self.storage.network, seed)
        self.learners.barrier()
        shares = self.learners.gather(own)
        result = Evaluation.of([episode for share in shares for episode in share])
        numbers = {"eval_return": result.mean_return}
        numbers |= {f"eval_return/{name}": x for name, x in result.mean_agent_returns.items()}
        numbers |= {f"eval_info/{key}": mean for key, mean in result.mean_info.items()}
        if any(result.cut):
            numbers["eval_cut"] = sum(result.cut)
            if not self.has_cut and self.learners.rank == 0:
                warn(describe_cut(result, self.evaluator.max_steps, "eval_max_steps"))
            self.has_cut = True
        return numbers

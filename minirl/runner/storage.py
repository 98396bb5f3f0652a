"""Saving a run's parts in its folder, and restoring them on a resume."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minirl.core.learners import Learners
from minirl.core.networks import Network
from minirl.errors import CheckpointError, SettingsError, TrainingError, say
from minirl.runner.changes import evaluated_with
from minirl.runner.job import Job
from minirl.runner.progress import Metrics
from minirl.runner.seeding import generator_states, restore_generators
from minirl.store import checkpoint
from minirl.store.folder import RunFolder
from minirl.system.watchdog import WATCHDOG


class Storage:
    """Every learner calls each method. Without an `out` folder, they only note what is kept."""

    network: Network  # the policy: the network that is trained, or its running average

    def __init__(
        self, job: Job, learners: Learners, metrics: Metrics, rng: np.random.Generator
    ) -> None:
        self.job, self.learners, self.metrics, self.rng = job, learners, metrics, rng
        self.folder = None if job.options.out is None else RunFolder(Path(job.options.out))
        self.is_first = learners.rank == 0
        self.kept: dict[str, Any] = {}
        self.replay: Any = None  # if checkpoints include it
        self.asked = False  # to save at the end of this iteration
        self.best = -math.inf  # the return of the best checkpoint
        self.has_begun = False  # whether the folder holds this run yet
        self.unwritten: list[Mapping[str, float]] = []  # the metrics until then
        self.keep("metrics", metrics)
        if metrics.infos.keys:
            self.keep("info_keys", metrics.infos)
        if job.is_another_env:
            metrics.recent.clear()
            metrics.infos.recent.clear()

    def keep(self, name: str, part: Any) -> None:
        """A part that is named after a setting, as `kl_coef` is, starts afresh if that changes."""
        self.kept[name], earlier = part, self.job.earlier
        if not (earlier and earlier.training) or name in self.job.changes:
            return
        with checkpoint.interpreting(earlier.path):
            saved = earlier.training["kept"][name]
            if isinstance(part, Tensor):
                part.copy_(saved)
            elif isinstance(part, nn.Module):
                checkpoint.load_weights(part, saved, earlier.path)
            else:
                part.load_state_dict(saved)

    def keep_network(self, online: Network) -> None:
        """It comes with the weights of the earlier policy, which may have been an average."""
        self.network, earlier = online, self.job.earlier
        if self.job.config.average_steps:
            self.network, self.kept["online"] = copy.deepcopy(online).to(online.device), online
        if earlier and (weights := earlier.training.get("kept", {}).get("online")):
            checkpoint.load_weights(online, weights, earlier.path)

    @torch.no_grad()
    def average(self, online: Network, new_steps: int) -> None:
        """A step's share falls by e in `average_steps`. As in Adam, the shares add up to 1."""
        policy, span = self.network, self.job.config.average_steps or math.nan
        share = new_steps and math.expm1(-new_steps / span) / math.expm1(-self.metrics.steps / span)
        for mean, latest in zip(policy.parameters(), online.parameters(), strict=True):
            mean.lerp_(latest, share)
        for statistic, current in zip(policy.buffers(), online.buffers(), strict=True):
            statistic.copy_(current)
        for name in vars(online).keys() & {"reward_scale", "epsilon"}:
            setattr(policy, name, getattr(online, name))

    def keep_replay(self, replay: Any, save: bool) -> None:
        if save and self.folder is None:
            raise SettingsError("save_replay has no effect without out: set that too")
        self.replay, saved = replay if save else None, self.job.resumed
        if save and self.folder and self.learners.size > self.learners.local_size:
            self._require_one_folder(self.folder)
        if not (saved and self.folder):
            return
        shard, reason = {}, ""
        if not saved["replay_shards"]:
            fix = "first and kept ones never do" if save else "save_replay would include it"
            reason = f"the checkpoint has no replay buffer ({fix})"
        elif self.job.is_another_env:
            reason = "the replay buffer is from another env"
        elif saved["replay_shards"] != self.learners.size:
            reason = f"the replay buffer was saved by {saved['replay_shards']} learner(s)"
        else:
            try:
                path = self.folder.shard(saved["steps"], self.learners.rank)
                with WATCHDOG.paused():
                    shard = checkpoint.read(path, mmap=True)
                reason = "" if replay.fits(shard) else "the replay buffer's settings have changed"
            except CheckpointError as error:
                reason = str(error)
        self.learners.barrier()
        if reasons := [reason for reason in self.learners.gather(reason) if reason]:
            self.say(f"{reasons[0]}: starting with an empty buffer, and warming up again")
        else:
            replay.load_state_dict(shard)

    def _require_one_folder(self, folder: RunFolder) -> None:
        with folder.marked() if self.is_first else nullcontext("") as mark:
            if not self.learners.all((folder.path / self.learners.broadcast(mark)).exists()):
                raise SettingsError(
                    f"save_replay needs an out folder that all machines share, and {folder.path} "
                    "is not one: put it on a shared file system, or leave save_replay out"
                )

    def begin(self) -> None:
        """Everything is built, and nothing more can be refused: now the folder may change."""
        folder, saved, learners = self.folder, self.job.resumed, self.learners
        if not (saved and folder):
            # A run that is to be overwritten stays until `save` is called with something to show.
            if learners.broadcast(not (folder and folder.has_work())):
                self.save(with_replay=False)
            return
        steps, total = saved["steps"], self.job.options.steps
        done = "" if steps < total else ": nothing is left to do, unless you raise steps"
        self.say(f"resuming at step {steps:,} of {total:,}{done}")
        if len(saved["generators"]) == learners.size and "seed" not in self.job.changes:
            restore_generators(saved["generators"][learners.rank], self.rng, learners.device)
        if done:
            return
        self.has_begun, self.best = True, learners.broadcast(self._read_best(folder))
        if self.job.options.checkpoint not in (None, "last"):
            if self.is_first:
                say(f"what came after that is now in {folder.set_aside_after(steps)}")
            self.save(with_replay=False)
        if self.is_first:
            folder.resume(self.job.settings(), steps)

    def log(self, line: Mapping[str, float]) -> None:
        if self.folder and self.is_first:
            (self.folder.log if self.has_begun else self.unwritten.append)(line)

    def save(self, with_replay: bool = True, numbered: bool = False) -> None:
        """New shards come first and old ones go last, so the checkpoint always has its own.

        With `numbered`, a copy is kept, without the replay buffer.
        """
        folder, steps = self.folder, self.metrics.steps
        is_new, self.has_begun, self.asked = not self.has_begun, True, False
        if folder is None:
            return
        count = self.learners.size if self.replay is not None and with_replay else 0
        shards = [folder.shard(steps, rank) for rank in range(count)]
        if self.is_first:
            folder.claim(shards)
        content = self._content()
        with WATCHDOG.paused():
            if shards:
                checkpoint.write(shards[self.learners.rank], self.replay.state_dict())
                self.learners.barrier()
            if self.is_first:
                training = content["training"] | {"replay_shards": len(shards)}
                checkpoint.write(folder.checkpoint, content | {"training": training})
                folder.drop_shards(keep=shards)
                if is_new:
                    folder.begin(self.job.settings())
                while self.unwritten:
                    folder.log(self.unwritten.pop(0))
                if numbered:
                    folder.keep(content, folder.kept_at(steps), self.job.config.keep_checkpoints)
            self.learners.barrier()  # nobody starts on a newer shard while old ones are dropped

    def save_if_best(self, score: float) -> None:
        if self.folder is None or score <= self.best or not self.has_begun:
            return
        content, self.best = self._content(), score
        content["training"]["eval_return"] = score
        if self.is_first:
            self.folder.keep(content, self.folder.best)

    def _content(self) -> dict[str, Any]:
        self.metrics.synchronize(self.learners)
        parts = {
            name: part if isinstance(part, Tensor) else part.state_dict()
            for name, part in self.kept.items()
        }
        policy, kept = checkpoint.pack_network(self.network), checkpoint.on_cpu(parts)
        steps = self.metrics.steps
        if name := checkpoint.first_not_finite({"policy": policy, "kept": kept}):
            raise TrainingError(f"{name} is NaN or infinite at step {steps}, and was not saved")
        generators = self.learners.gather(generator_states(self.rng, self.learners.device))
        training = {"steps": steps, "settings": self.job.settings(), "kept": kept}
        training |= {"generators": generators, "replay_shards": 0}
        training |= {"config_class": type(self.job.config).__name__}
        return {"policy": policy, "training": training}

    def _read_best(self, folder: RunFolder) -> float:
        """The return that a resumed run has to beat."""
        if not (self.is_first and folder.best.is_file()):
            return -math.inf
        with checkpoint.interpreting(folder.best):
            saved = checkpoint.read(folder.best)["training"]
            is_comparable = evaluated_with(saved["settings"]) == evaluated_with(self.job.settings())
            if is_comparable or not self.job.config.eval_every_steps:
                return float(saved["eval_return"])
        aside = folder.set_aside(copied=[], moved=[folder.best])
        say(f"the evaluation has changed, so the best checkpoint so far is now in {aside}")
        return -math.inf

    def say(self, notice: str) -> None:
        if self.is_first:
            say(notice)

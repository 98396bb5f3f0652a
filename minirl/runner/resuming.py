"""Saving a run's state in its folder, and restoring it on a resume."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from minirl.core.learners import Learners
from minirl.core.networks import Architecture, Network
from minirl.core.spaces import Spec
from minirl.errors import CheckpointError, SettingsError, TrainingError
from minirl.runner.job import Job
from minirl.runner.seeding import generator_states, restore_generators
from minirl.store import checkpoint
from minirl.store.folder import RunFolder


class Storage:
    """Every learner calls each method. Without an `out` folder, they only note what is kept."""

    network: Network

    def __init__(self, job: Job, learners: Learners, cleanup: ExitStack) -> None:
        self.job, self.learners = job, learners
        self.folder = None if job.options.out is None else RunFolder(Path(job.options.out))
        self.kept: dict[str, Any] = {}
        self.replay: Any = None  # if checkpoints include it
        self.saved: dict[str, Any] | None = None  # the checkpoint that is being resumed
        self.resumed_at: int | None = None
        self.path = self.folder.checkpoint if self.folder else Path()
        if self.folder and learners.rank == 0:
            self.folder.check(job.options.resume, job.options.overwrite)
            cleanup.enter_context(self.folder.locked())
        if job.options.resume:
            self.saved = learners.broadcast(self._read() if learners.rank == 0 else {})
            self.resumed_at = self.saved["steps"]

    def _read(self) -> dict[str, Any]:
        content = checkpoint.read(self.path)
        if "training" not in content:
            raise CheckpointError(f"{self.path} holds a policy alone, and cannot be resumed")
        with checkpoint.interpreting(self.path):
            saved, ours = content["training"], type(self.job.config).__name__
            if (theirs := saved["config_class"]) != ours:
                raise SettingsError(f"{self.path} is a run of {theirs}, and not of {ours}")
            return {**saved, "steps": int(saved["steps"]), "policy": content["policy"]}

    def keep_network(self, network: Network) -> None:
        self.network = network
        if self.saved is None:
            return
        with checkpoint.interpreting(self.path):
            policy = self.saved["policy"]
            spec = Spec.from_dict(policy["spec"])
            changes = network.spec.differences(spec)
            changes += network.architecture.differences(Architecture(**policy["architecture"]))
        if network.spec.atari != spec.atari:
            changes.append(f"the Atari preprocessing is {network.spec.atari}, not {spec.atari}")
        if changes:
            raise SettingsError(*(f"this run differs from {self.path}: {c}" for c in changes))
        checkpoint.load_weights(network, policy["weights"], self.path)

    def keep(self, name: str, part: Any) -> None:
        self.kept[name] = part
        if self.saved is None:
            return
        with checkpoint.interpreting(self.path):
            saved = self.saved["kept"][name]
            if isinstance(part, Tensor):
                part.copy_(saved)
            elif isinstance(part, nn.Module):
                checkpoint.load_weights(part, saved, self.path)
            else:
                part.load_state_dict(saved)

    def keep_replay(self, replay: Any, save: bool) -> None:
        if save and self.folder is None:
            raise SettingsError("save_replay has no effect without out: set that too")
        self.replay = replay if save else None
        if self.saved is None or self.folder is None:
            return
        shard, reason = {}, ""
        if not self.saved["replay_shards"]:
            reason = "the checkpoint has no replay buffer (save_replay would include it)"
        elif self.saved["replay_shards"] != self.learners.size:
            reason = f"the replay buffer was saved by {self.saved['replay_shards']} learner(s)"
        else:
            try:
                path = self.folder.shard(self.saved["steps"], self.learners.rank)
                shard = checkpoint.read(path, mmap=True)
                reason = "" if replay.fits(shard) else "the replay buffer's settings have changed"
            except CheckpointError as error:
                reason = str(error)
        if reasons := [reason for reason in self.learners.gather(reason) if reason]:
            self.say(f"{reasons[0]}: starting with an empty buffer, and warming up again")
        else:
            replay.load_state_dict(shard)

    def begin(self, rng: np.random.Generator, steps: int) -> None:
        """Everything is built, and nothing more can be refused: now the folder may change."""
        if self.saved is not None:
            total = self.job.options.steps
            done = "" if steps < total else ": nothing is left to do, unless you raise steps"
            self.say(f"resuming at step {steps:,} of {total:,}{done}")
            generators = self.saved["generators"]
            if len(generators) == self.learners.size:  # otherwise they stay freshly seeded
                restore_generators(generators[self.learners.rank], rng, self.learners.device)
        else:
            self.save(rng, steps, with_replay=False)
        if self.folder and self.learners.rank == 0:
            self.folder.begin(self.job.settings(), self.resumed_at)
        self.saved = None

    def save(self, rng: np.random.Generator, steps: int, with_replay: bool = True) -> None:
        """New shards come first and old ones go last, so the checkpoint always has its own."""
        if self.folder is None:
            return
        parts = {
            name: part if isinstance(part, Tensor) else part.state_dict()
            for name, part in self.kept.items()
        }
        content = {
            "policy": checkpoint.pack_network(self.network),
            "kept": checkpoint.on_cpu(parts),
        }
        if name := checkpoint.first_not_finite(content):
            raise TrainingError(f"{name} is NaN or infinite at step {steps}, and was not saved")

        shards = []
        if self.replay is not None and with_replay:
            shards = [self.folder.shard(steps, rank) for rank in range(self.learners.size)]
            checkpoint.write(shards[self.learners.rank], self.replay.state_dict())
        generators = self.learners.gather(generator_states(rng, self.learners.device))
        if self.learners.rank == 0:  # the gather has waited for every shard
            training = {"steps": steps, "settings": self.job.settings(), "kept": content["kept"]}
            training |= {"generators": generators, "replay_shards": len(shards)}
            training |= {"config_class": type(self.job.config).__name__}
            checkpoint.write(self.path, {"policy": content["policy"], "training": training})
            self.folder.drop_shards(keep=shards)
        self.learners.all(True)  # nobody starts on a newer shard while old ones are being dropped

    def say(self, notice: str) -> None:
        if self.learners.rank == 0:
            print(f"minirl: {notice}", file=sys.stderr, flush=True)

"""Saving a run's state in its folder, and restoring it on a resume."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from minirl.core.learners import Learners
from minirl.core.networks import Architecture, Network
from minirl.core.spaces import Spec
from minirl.errors import CheckpointError, SettingsError, TrainingError, say
from minirl.runner.changes import ENV, Changes, differences
from minirl.runner.job import Job
from minirl.runner.seeding import generator_states, restore_generators
from minirl.store import checkpoint
from minirl.store.folder import RunFolder
from minirl.store.kept import pick
from minirl.store.own_code import other_class
from minirl.store.runfiles import bare_name
from minirl.system.watchdog import WATCHDOG

# The settings without which two evaluations' returns cannot be compared.
EVALUATION = "env_kwargs", "eval_env_kwargs", "eval_greedy", "eval_max_steps"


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
        self.asked = False  # to save at the end of this iteration
        self.best = -math.inf  # the return of the best checkpoint
        self.changes: Changes = {}  # from the resumed checkpoint's settings
        self.before_saving: list[Callable[[], None]] = []
        self.has_begun = False  # whether the folder holds this run yet
        self.unwritten: list[Mapping[str, float]] = []  # the metrics until then
        if self.folder and learners.rank == 0:
            self.folder.check(job.options.resume, job.options.overwrite)
            cleanup.enter_context(self.folder.locked())
        if job.options.resume:
            self.saved = learners.broadcast(self._read() if learners.rank == 0 else {})
            self.resumed_at = self.saved["steps"]
            self.changes = differences(self.saved["settings"], job.settings())

    def _read(self) -> dict[str, Any]:
        assert self.folder is not None
        self.path = pick(self.folder.path, self.job.options.checkpoint)
        content = checkpoint.read(self.path)
        if "training" not in content:
            raise CheckpointError(f"{self.path} holds a policy alone, and cannot be resumed")
        with checkpoint.interpreting(self.path):
            saved = content["training"] | {"policy": content["policy"]}
            saved["steps"], theirs = int(saved["steps"]), saved["config_class"]
            counts = saved["kept"]["metrics"]
            counts["seconds"] = max(counts["seconds"], self.folder.seconds_logged(saved["steps"]))
        if theirs != (ours := type(self.job.config).__name__):
            raise SettingsError(f"{self.path} is a run of {theirs}, and not of {ours}")
        return dict(saved)

    @property
    def earlier_policy(self) -> dict[str, Any] | None:
        """The packed one that this run resumes, or starts from."""
        if self.saved is not None:
            return dict(self.saved["policy"])
        return None if self.job.start is None else self.job.start.packed

    def keep_network(self, network: Network) -> None:
        self.network, start = network, self.job.start
        if (policy := self.earlier_policy) is not None:
            self._restore(policy, Path(start.name) if start and not self.saved else self.path)

    def _restore(self, policy: dict[str, Any], path: Path) -> None:
        network = self.network
        with checkpoint.interpreting(path):
            kind, spec = policy["kind"], Spec.from_dict(policy["spec"])
            changes = network.spec.differences(spec)
            changes += network.architecture.differences(Architecture(**policy["architecture"]))
            changes += [
                f"the saved values would be read in other units: set {name} to {str(was).lower()}"
                for name, was in policy["value_units"].items()
                if network.value_units[name] != was and self.saved is None
            ]
        is_built_in = type(network).__module__.startswith("minirl.")
        if is_built_in and (own := other_class(type(network), policy, path)):
            changes.append(
                f"that had your own network class, {own}: train with the file that has it"
            )
        if kind != network.kind:
            changes = ["DQN has Q-values, and PPO and APPO an actor and a critic"]
        if network.spec.atari != spec.atari and self.saved is not None:
            changes.append(f"the Atari preprocessing is {network.spec.atari}, not {spec.atari}")
        if changes:
            raise SettingsError(*(f"this run differs from {path}: {c}" for c in changes))
        checkpoint.load_weights(network, policy["weights"], path)

    def keep(self, name: str, part: Any) -> None:
        """A part that is named after a setting, as `kl_coef` is, starts afresh if that changes."""
        self.kept[name] = part
        if self.saved is None or name in self.changes:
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
        if save and self.folder and self.learners.size > self.learners.local_size:
            self._require_one_folder(self.folder)
        if self.saved is None or self.folder is None:
            return
        shard, reason = {}, ""
        if not self.saved["replay_shards"]:
            fix = "first and kept ones never do" if save else "save_replay would include it"
            reason = f"the checkpoint has no replay buffer ({fix})"
        elif self.is_another_env:
            reason = "the replay buffer is from another env"
        elif self.saved["replay_shards"] != self.learners.size:
            reason = f"the replay buffer was saved by {self.saved['replay_shards']} learner(s)"
        else:
            try:
                path = self.folder.shard(self.saved["steps"], self.learners.rank)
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

    @property
    def is_another_env(self) -> bool:
        return any(name in self.changes for name in ENV)

    def _require_one_folder(self, folder: RunFolder) -> None:
        with ExitStack() as cleanup:
            is_first = self.learners.rank == 0
            mark = self.learners.broadcast(
                cleanup.enter_context(folder.marked()) if is_first else ""
            )
            if not self.learners.all((folder.path / mark).exists()):
                raise SettingsError(
                    f"save_replay needs an out folder that all machines share, and {folder.path} "
                    "is not one: put it on a shared file system, or leave save_replay out"
                )

    def begin(self, rng: np.random.Generator, steps: int) -> None:
        """Everything is built, and nothing more can be refused: now the folder may change."""
        saved, self.saved, total = self.saved, None, self.job.options.steps
        if saved is None:
            # A run that is to be overwritten stays until `save` is called with something to show.
            if self.learners.broadcast(not (self.folder and self.folder.has_work())):
                self.save(rng, steps, with_replay=False)
            return
        done = "" if steps < total else ": nothing is left to do, unless you raise steps"
        self.say(f"resuming at step {steps:,} of {total:,}{done}")
        if len(saved["generators"]) == self.learners.size and "seed" not in self.changes:
            restore_generators(saved["generators"][self.learners.rank], rng, self.learners.device)
        if done:
            return
        assert self.folder is not None
        self.has_begun, self.best = True, self.learners.broadcast(self._read_best())
        if self.job.options.checkpoint not in (None, "last"):
            if self.learners.rank == 0:
                self.say(f"what came after that is now in {self.folder.set_aside_after(steps)}")
            self.save(rng, steps, with_replay=False)
        if self.learners.rank == 0:
            self.folder.begin(self.job.settings(), steps)

    def log(self, line: Mapping[str, float]) -> None:
        if self.folder and self.learners.rank == 0:
            (self.folder.log if self.has_begun else self.unwritten.append)(line)

    def save(
        self, rng: np.random.Generator, steps: int, with_replay: bool = True, numbered: bool = False
    ) -> None:
        """New shards come first and old ones go last, so the checkpoint always has its own.

        With `numbered`, a copy is kept, without the replay buffer.
        """
        folder, is_first = self.folder, self.learners.rank == 0
        is_new, self.has_begun, self.asked = not self.has_begun, True, False
        if folder is None:
            return
        count = self.learners.size if self.replay is not None and with_replay else 0
        shards = [folder.shard(steps, rank) for rank in range(count)]
        if is_first:
            folder.claim(shards)
        content = self._content(rng, steps)
        with WATCHDOG.paused():
            if shards:
                checkpoint.write(shards[self.learners.rank], self.replay.state_dict())
                self.learners.barrier()
            if is_first:
                training = content["training"] | {"replay_shards": len(shards)}
                checkpoint.write(folder.checkpoint, content | {"training": training})
                folder.drop_shards(keep=shards)
                if is_new:
                    folder.begin(self.job.settings())
                while self.unwritten:
                    folder.log(self.unwritten.pop(0))
                if numbered:
                    folder.keep(content, folder.kept.at(steps), self.job.config.keep_checkpoints)
            self.learners.barrier()  # nobody starts on a newer shard while old ones are dropped

    def save_when_safe(self, rng: np.random.Generator, steps: int) -> Path:
        """Saving takes all learners, and a callback may ask for it on only one."""
        if self.folder is None:
            raise SettingsError("run.save() has nowhere to write: give the run an out folder")
        self.asked = True
        if self.learners.size == 1:
            self.save(rng, steps, numbered=True)
        return self.folder.kept.at(steps)

    def save_if_best(self, rng: np.random.Generator, steps: int, score: float) -> None:
        if self.folder is None or score <= self.best or not self.has_begun:
            return
        content, self.best = self._content(rng, steps), score
        content["training"]["eval_return"] = score
        if self.learners.rank == 0:
            self.folder.keep(content, self.folder.kept.best)

    def _content(self, rng: np.random.Generator, steps: int) -> dict[str, Any]:
        for prepare in self.before_saving:
            prepare()
        parts = {
            name: part if isinstance(part, Tensor) else part.state_dict()
            for name, part in self.kept.items()
        }
        policy, kept = checkpoint.pack_network(self.network), checkpoint.on_cpu(parts)
        if name := checkpoint.first_not_finite({"policy": policy, "kept": kept}):
            raise TrainingError(f"{name} is NaN or infinite at step {steps}, and was not saved")
        generators = self.learners.gather(generator_states(rng, self.learners.device))
        training = {"steps": steps, "settings": self.job.settings(), "kept": kept}
        training |= {"generators": generators, "replay_shards": 0}
        training |= {"config_class": type(self.job.config).__name__}
        return {"policy": policy, "training": training}

    def _read_best(self) -> float:
        """The return that a resumed run has to beat."""
        if self.learners.rank or not (self.folder and self.folder.kept.best.is_file()):
            return -math.inf
        best, settings = self.folder.kept.best, self.job.settings()
        with checkpoint.interpreting(best):
            saved = checkpoint.read(best)["training"]
            is_comparable = _evaluated_with(saved["settings"]) == _evaluated_with(settings)
            if is_comparable or not self.job.config.eval_every_steps:
                return float(saved["eval_return"])
        aside = self.folder.set_aside(copied=[], moved=[best])
        self.say(f"the evaluation has changed, so the best checkpoint so far is now in {aside}")
        return -math.inf

    def say(self, notice: str) -> None:
        if self.learners.rank == 0:
            say(notice)


def _evaluated_with(settings: dict[str, Any]) -> list[Any]:
    env = bare_name(settings.get("eval_env", settings["env"]))
    return [env, *map(settings.get, EVALUATION)]

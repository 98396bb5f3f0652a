"""Everything that `minirl.train` was asked to do, checked and ready to send to the learners."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any

from minirl.core.config import Config
from minirl.core.encoders import Encoder
from minirl.core.settings import Count, Range, Settings
from minirl.envs.base import Envs
from minirl.models.whole import Model
from minirl.runner.changes import ENV, Changes, differences
from minirl.runner.earlier import Earlier
from minirl.runner.source import EnvSource
from minirl.store.runfiles import store_kwargs
from minirl.system.usercode import reference_to


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """The settings of a run that do not belong to its algorithm."""

    steps: Count = 100_000  # env steps over all learners, those before a resume included
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0  # on the CPU, the same seed gives the same run
    learners: Annotated[int, Range(1, 1024)] = 1  # processes that learn as one
    device: str = "auto"  # cuda: a GPU for each learner; cuda:N: one for all; cpu; auto
    out: str | None = None  # folder for the checkpoint, the settings and the metrics
    resume: bool = False  # continue the run in that folder
    auto_resume: bool = False  # continue it if there is one, and otherwise start it
    overwrite: bool = False  # replace the run in that folder
    checkpoint: str | None = None  # to resume from: best, or a kept one's steps; none: the last
    progress: bool = True  # show how the run is going

    def problems(self) -> Iterator[str]:
        if not isinstance(self.out, str | os.PathLike | None) or self.out == "":
            yield f"out must be the path of a folder, not {self.out!r}"
        yield from self.needs(self.out, "out", "resume", "auto_resume", "overwrite")
        yield from self.needs(self.resume, "resume", "checkpoint")
        if (self.resume or self.auto_resume) and self.overwrite:
            yield "resume continues a run and overwrite replaces it: choose one"


@dataclass(frozen=True)
class Job:
    algorithm: str  # ppo, appo, dqn or a file
    config: Config
    options: Options
    source: EnvSource
    env_kwargs: Mapping[str, Any]
    encoder: Encoder | None
    callback: Callable[[Any], object] | None
    model: Model | None = None
    earlier: Earlier | None = None
    start_from: str | None = None
    in_notebook: bool = False
    eval_source: EnvSource | None = None  # if it is not the training's
    eval_settings: Mapping[str, Any] = field(default_factory=dict)  # what that was made from

    @property
    def own_module(self) -> Model | None:
        return self.encoder if self.model is None else self.model

    @property
    def resumed(self) -> dict[str, Any]:
        """The saved state of training, or nothing if this run is a new one."""
        return self.earlier.training if self.earlier else {}

    @cached_property
    def changes(self) -> Changes:
        return differences(self.resumed["settings"], self.settings()) if self.resumed else {}

    @property
    def is_another_env(self) -> bool:
        return any(name in self.changes for name in ENV)

    def env_opener(self, threads: int) -> Callable[[], Envs]:
        """Opens one collector's envs, in whichever process it is called."""
        config = self.config
        options = config.env_workers, threads, config.timeout_seconds
        return partial(self.source.open, config.num_envs, *options)

    def settings(self) -> dict[str, Any]:
        """The resolved settings, in the form that `minirl train --config` reads."""
        options = self.options.to_dict()
        settings = {"algorithm": self.algorithm, "env": self.source.reference}
        settings |= {name: options[name] for name in ("steps", "seed", "learners", "device")}
        if self.own_module is not None:
            settings["encoder" if self.model is None else "model"] = reference_to(self.own_module)
        if self.start_from is not None:
            settings["start_from"] = self.start_from
        settings |= self.eval_settings
        env_kwargs = self.source.spec.atari or store_kwargs(self.env_kwargs)
        return settings | self.config.to_dict() | {"env_kwargs": env_kwargs}

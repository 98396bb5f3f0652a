"""The checkpoint that a run resumes, or the policy that it starts from. It is read once."""

import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from minirl.core.config import Config
from minirl.core.networks import Architecture, Network
from minirl.core.schedules import Linear, Piecewise
from minirl.core.spaces import Spec
from minirl.errors import CheckpointError, SettingsError, say
from minirl.runner.changes import differences
from minirl.store import checkpoint
from minirl.store.folder import RunFolder
from minirl.store.kept import pick
from minirl.store.own_code import other_class

RECORDABLE = bool, int, float, str, tuple, Linear, Piecewise, type(None)


@dataclass(frozen=True)
class Earlier:
    path: Path
    policy: dict[str, Any]
    spec: Spec
    training: dict[str, Any] = field(default_factory=dict)  # empty, unless the run is resumed

    @classmethod
    def to_start_from(cls, policy: Network | str | os.PathLike[str]) -> Self:
        if isinstance(policy, Network):
            return cls(Path("a Policy"), checkpoint.pack_network(policy), policy.spec)
        with checkpoint.interpreting(path := checkpoint.locate(policy)):
            packed = checkpoint.read(path)["policy"]
            return cls(path, packed, Spec.from_dict(packed["spec"]))

    @classmethod
    def to_resume(cls, folder: RunFolder, which: str | None, config: Config) -> Self:
        content = checkpoint.read(path := pick(folder.path, which))
        if "training" not in content:
            raise CheckpointError(f"{path} holds a policy alone, and cannot be resumed")
        with checkpoint.interpreting(path):
            policy, training = content["policy"], content["training"]
            if (theirs := training["config_class"]) != (ours := type(config).__name__):
                raise SettingsError(f"{path} is a run of {theirs}, and not of {ours}")
            training |= {"steps": int(training["steps"]), "settings": dict(training["settings"])}
            counts = training["kept"]["metrics"]
            counts["seconds"] = max(counts["seconds"], folder.seconds_logged(training["steps"]))
            return cls(path, policy, Spec.from_dict(policy["spec"]), training)

    def fill_in(self, config: Config) -> Config:
        """With the saved value of each setting that it leaves out. A default may have moved."""
        saved, now = self.training["settings"], vars(config)
        unnamed = {field.name for field in fields(config)} - config.named
        kept = {
            name: saved[name]
            for name in differences(saved, saved | config.to_dict())
            if name in unnamed & saved.keys() and isinstance(now[name], RECORDABLE)
        }
        if kept:
            say(f"keeping the saved {', '.join(f'{name}={value}' for name, value in kept.items())}")
        return replace(config, **kept)

    def restore(self, network: Network) -> None:
        """Give it the saved weights, if they mean the same in it."""
        policy, path = self.policy, self.path
        with checkpoint.interpreting(path):
            changes = network.spec.differences(self.spec)
            changes += network.architecture.differences(Architecture(**policy["architecture"]))
            changes += [
                f"the saved values would be read in other units: set {name} to {str(was).lower()}"
                for name, was in policy["value_units"].items()
                if network.value_units[name] != was and not self.training
            ]
            kind, weights = policy["kind"], policy["weights"]
        is_built_in = type(network).__module__.startswith("minirl.")
        if is_built_in and (own := other_class(type(network), policy, path)):
            changes.append(
                f"that had your own network class, {own}: train with the file that has it"
            )
        if kind != network.kind:
            changes = ["DQN has Q-values, and PPO and APPO an actor and a critic"]
        if self.training and (atari := network.spec.atari) != self.spec.atari:
            changes.append(f"the Atari preprocessing is {atari}, not {self.spec.atari}")
        if changes:
            raise SettingsError(*(f"this run differs from {path}: {c}" for c in changes))
        checkpoint.load_weights(network, weights, path)

"""How a resumed run differs from its checkpoint, and how one learner differs from another."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from minirl.core.learners import Learners
from minirl.errors import SettingsError, say, warn
from minirl.store.runfiles import bare_name, comparable
from minirl.version import VERSION

Changes = dict[str, tuple[Any, Any]]  # by setting: the old value and the new

CODE = "env", "eval_env", "encoder", "model"  # may have moved, and is compared by its name
EXTENT = "steps", "learners", "device"  # how far the run goes and where, and not what it is
ENV = "env", "env_kwargs"
# Two evaluations' returns can be compared only if these are the same.
EVALUATION = "env_kwargs", "eval_env_kwargs", "eval_greedy", "eval_max_steps"
# The network's shape cannot change either, which `Architecture.differences` sees to.
UNITS = "normalize_rewards", "value_rescaling"
# Learners that differ in any other would wait at different places, or train different weights.
PER_MACHINE = {"device", "seed", "threads", "env_workers", "timeout_seconds", "start_from"}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    old, new = comparable(before), comparable(after)
    if "start_from" not in new:  # which mattered only at the start
        old.pop("start_from", None)

    def meaning(settings: Mapping[str, Any], name: str) -> Any:
        if name == "algorithm":
            return PureWindowsPath(settings[name]).name  # which knows both kinds of slash
        return bare_name(settings.get(name)) if name in CODE else settings.get(name)

    names = (name for name in old | new if meaning(old, name) != meaning(new, name))
    return {name: (old.get(name, "none"), new.get(name, "none")) for name in names}


def describe(changes: Changes) -> str:
    return ", ".join(f"{name} from {old} to {new}" for name, (old, new) in changes.items())


def evaluated_with(settings: Mapping[str, Any]) -> list[Any]:
    return [bare_name(settings.get("eval_env", settings["env"])), *map(settings.get, EVALUATION)]


def announce(changes: Changes, has_steps_left: bool) -> None:
    """Those of a resume, unless one of them has to be refused."""
    if refused := [
        f"{name} cannot change in a resume, since the saved values would be read in the wrong "
        f"units. Keep it {changes[name][0]}, or begin a new run"
        for name in UNITS
        if name in changes
    ]:
        raise SettingsError(*refused)
    extent = {name: changes[name] for name in EXTENT if name in changes}
    others = describe({name: change for name, change in changes.items() if name not in EXTENT})
    if extent and has_steps_left:
        say(f"changing {describe(extent)}")
    if others and has_steps_left:
        warn(f"as asked, this resume changes the saved settings: {others}")
    elif others:
        warn(f"the run has no steps left, so this is not changed: {others}")


def require_agreement(settings: Mapping[str, Any], learners: Learners) -> None:
    """Under torchrun, every machine is given its own command."""
    shared = {name: value for name, value in settings.items() if name not in PER_MACHINE}
    first, *others = learners.gather({**shared, "minirl": VERSION})
    for rank, theirs in enumerate(others, 1):
        if changes := differences(first, theirs):
            raise SettingsError(
                f"learner {rank} differs from learner 0 ({describe(changes)}): give every machine "
                "the same command and the same version of minirl"
            )

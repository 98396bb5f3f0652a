"""Finding a checkpoint in a run folder, and what it was trained with."""

import os
from pathlib import Path
from typing import Any

from minirl.errors import CheckpointError, SettingsError
from minirl.store.checkpoint import interpreting, locate, read
from minirl.store.folder import RunFolder
from minirl.store.runfiles import bare_name, names_code
from minirl.system.paths import user_path


def checkpoints(run: str | os.PathLike[str]) -> dict[int, Path]:
    """The checkpoints that a run folder has kept, by their env steps, oldest first."""
    if not locate(run).is_file() or user_path(run).is_file():
        raise CheckpointError(f"{run} is not a run folder")
    return RunFolder(user_path(run)).numbered()


def pick(path: str | os.PathLike[str], which: int | str | None) -> Path:
    """The file for "last", "best" or a number of env steps, in a run folder."""
    if which in (None, "last"):
        return locate(path)
    if which != "best" and not str(which).replace("_", "").isdecimal():
        raise SettingsError(f"checkpoint must be last, best or a number of steps, not {which!r}")
    run, numbered = RunFolder(user_path(path)), checkpoints(path)
    file = run.best if which == "best" else run.kept_at(int(str(which).replace("_", "")))
    if file.is_file():
        return file
    if which == "best":
        raise CheckpointError(f"{path} has no best checkpoint: that takes eval_every_steps")
    others = ", ".join(map(str, numbered)) or "none: keep_checkpoints would keep some"
    raise CheckpointError(f"{path} has no checkpoint of step {which}. It has kept {others}")


def settings_in(file: Path) -> dict[str, Any]:
    """Of the run that wrote this checkpoint. A policy alone has none."""
    with interpreting(file):
        return dict(read(file).get("training", {}).get("settings", {}))


def trained_env(file: Path, asked: str | None = None) -> tuple[str | None, Any]:
    """The env to play, and the arguments that it was trained with if it is the same one.

    Unless it is asked for, it is None if it is code, which a run folder must not get imported.
    """
    saved = settings_in(file)
    trained_on = str(saved.get("env", ""))
    env = asked or (trained_on if trained_on and not names_code(trained_on) else None)
    return env, saved.get("env_kwargs", {}) if bare_name(env) == bare_name(trained_on) else {}

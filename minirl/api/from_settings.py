"""Training from one flat table of settings, as the command line and `minirl.resume` do."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from minirl.api.policy import Policy
from minirl.api.training import ALGORITHMS, find_config_class, train
from minirl.core.config import Config
from minirl.core.other_names import TRAIN_ARGUMENTS, unknown_setting
from minirl.errors import SettingsError
from minirl.runner.job import Options
from minirl.runner.run import Run
from minirl.store.folder import RunFolder
from minirl.store.runfiles import SETTINGS, names_code, read_settings, restore_kwargs, table
from minirl.system.paths import user_path

CODE = ("algorithm", "env", "eval_env", "encoder", "model")
KWARGS = ("env_kwargs", "eval_env_kwargs")
INPUTS = (*CODE, *KWARGS, "start_from")


def resume(
    out: str | os.PathLike[str], *, callback: Callable[[Run], object] | None = None, **changes: Any
) -> Policy:
    """Continue the run in `out` with its saved settings, and return the policy.

    `changes` override them by name, as in `steps=200_000`, `lr=1e-4` or `checkpoint="best"`. Code
    is never imported from a run folder, so pass your own `env`, `eval_env`, `encoder`, `model` or
    `algorithm` (a file, or a config class) again.
    """
    settings = saved_settings(user_path(out), changes, how="{name}=..., which was {value}")
    for name in KWARGS:
        changes[name] = restore_kwargs(settings.get(name, {}), table(changes.get(name) or {}))
    return train_from(settings | changes | {"out": out, "resume": True}, callback)


def saved_settings(out: Path, asked: Mapping[str, Any], how: str) -> dict[str, Any]:
    """Those of the run to resume. `how` words the way to name code again."""
    RunFolder(out).check(resume=True, overwrite=False)
    saved = read_settings(out / SETTINGS) if (out / SETTINGS).is_file() else {}
    algorithms = {str(each.get("algorithm")).lower() for each in (saved, asked)}
    if len(algorithms & set(ALGORITHMS)) > 1:
        raise SettingsError(f"{out} is a run of {saved['algorithm']}: resume it as that")
    for name in CODE:  # a run folder may come from anyone
        if name not in asked and names_code(str(saved.get(name))):
            flag = "" if name == "algorithm" else f"--{name.replace('_', '-')} "
            again = how.format(name=name, flag=flag, value=saved[name])
            raise SettingsError(
                f"this run's {name} is code, which is never imported unasked: "
                f"give it again, as in {again}"
            )
    return saved


def train_from(
    settings: Mapping[str, Any], callback: Callable[[Run], object] | None = None
) -> Policy:
    """Build the config and train, or report everything that is wrong with the settings."""
    algorithm = settings.get("algorithm")
    is_class = isinstance(algorithm, type) and issubclass(algorithm, Config)
    kind: Any = algorithm if is_class else find_config_class(str(algorithm))
    problems = [f"--{name} is needed" for name in ("env", "steps") if name not in settings]
    known, built = list(INPUTS), list[Any]()
    for part in (kind, Options):
        names = [field.name for field in dataclasses.fields(part)]
        known += names
        try:
            built.append(part(**{name: settings[name] for name in names if name in settings}))
        except SettingsError as error:
            problems += error.problems
    for name in settings:
        if name not in known:
            problems.append(
                unknown_setting(name, kind.__name__, known, TRAIN_ARGUMENTS, "minirl.train")
            )
    if problems:
        raise SettingsError(*problems)
    inputs = {name: settings[name] for name in INPUTS if name in settings and name != "algorithm"}
    return train(built[0], **inputs, **dataclasses.asdict(built[1]), callback=callback)

"""The options that `minirl check` and the pytest plugin share."""

import pkgutil
import shutil
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl.system.paths import require_writable, user_path
from minirl.testing.host.pythons import versions_in
from minirl.testing.known import Known, read_known

MAX_SEED = 500_000  # a task's seed is a few thousand times this, and must stay below 2**31

OPTIONS: dict[str, dict[str, Any]] = {
    "--quick": {"action": "store_true", "help": "run the subset meant for the edit loop"},
    "--seed": {"type": int, "default": 0, "help": "of the whole run (default: 0)"},
    "--device": {"default": "cpu", "help": "that the library trains on (default: cpu)"},
    "--model": {
        "dest": "checked_model",
        "metavar": "FILE.py:NAME",
        "help": "for the reference: a function that builds your own model from the two spaces",
    },
    "--python": {
        "dest": "trainers_python",
        "metavar": "PATH",
        "help": "run the adapter in this Python, such as that of the trainer's own environment",
    },
    "--require": {
        "type": int,
        "default": 0,
        "metavar": "N",
        "help": "fail unless at least this many cells pass",
    },
    "--known": {
        "metavar": "FILE",
        "help": "failures to expect, as lines of `CHECK CASE  # reason`; * is a wildcard",
    },
    "--case-timeout": {
        "type": float,
        "default": 300.0,
        "metavar": "SECONDS",
        "help": "allowed for each call to the adapter (default: 300)",
    },
    "--json": {"dest": "json_results", "metavar": "FILE", "help": "write the results as JSON"},
    "--html": {"dest": "html_results", "metavar": "FILE", "help": "write them as one web page"},
}


@dataclass(frozen=True)
class Options:
    adapter: str  # as the user wrote it
    adapter_location: str  # a built-in's name, or an absolute path
    quick: bool
    seed: int
    device: str
    known: list[Known]
    case_timeout: float
    json: Path | None
    html: Path | None
    model: str | None = None
    python: str | None = None  # that hosts the adapter, if it is not this one
    python_versions: dict[str, str] | None = None  # of that, and of its packages
    require: int = 0

    @classmethod
    def parse(cls, given: Namespace) -> "Options":
        """Raises ValueError, with the cause and the fix, for a bad value."""
        if not 0 <= given.seed <= MAX_SEED:
            raise ValueError(f"--seed must be from 0 to {MAX_SEED}, not {given.seed}.")
        if not given.case_timeout > 0:
            raise ValueError(f"--case-timeout must be above 0 seconds, not {given.case_timeout}.")
        if (require := getattr(given, "require", 0)) < 0:
            raise ValueError(f"--require must be 0 or more, not {require}.")
        if python := getattr(given, "trainers_python", None):
            # Its links are not followed: a virtual environment's Python is one.
            python = str(Path(shutil.which(user_path(python)) or user_path(python)).absolute())
        return cls(
            adapter=given.adapter,
            adapter_location=_locate(given.adapter),
            quick=given.quick,
            seed=given.seed,
            device=given.device,
            known=read_known(user_path(given.known)) if given.known else [],
            case_timeout=given.case_timeout,
            json=_output_file(given.json_results),
            html=_output_file(given.html_results),
            model=getattr(given, "checked_model", None),
            python=python,
            python_versions=versions_in(python) if python else None,
            require=require,
        )


def built_in_adapters() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / "adapters")])
    return sorted(module.name for module in modules if module.ispkg)


def _locate(adapter: str) -> str:
    if adapter in built_in_adapters():
        return adapter
    path = user_path(adapter).resolve()
    if path.suffix != ".py":
        raise ValueError(
            f"There is no adapter called {adapter!r}. Give the path of a .py file, or one of: "
            f"{', '.join(built_in_adapters())}."
        )
    if not path.is_file():
        raise ValueError(f"The adapter {path} does not exist.")
    if "." in path.stem:
        raise ValueError(f"Python cannot import {path.name}. Rename it, with no dot before .py.")
    return str(path)


def _output_file(name: str | None) -> Path | None:
    """Find out now, not after the run, that the file cannot be written."""
    if name is None:
        return None
    require_writable(path := user_path(name).resolve())
    return path

"""The options that `minirl check` has beyond the audit's."""

import pkgutil
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirl.audit.report import require_guard
from minirl.errors import SettingsError
from minirl.rules.catalogue import ADAPTED
from minirl.rules.options import Options
from minirl.system.paths import user_path
from minirl.testing.host.pythons import versions_in

MAX_SEED = 500_000  # a task's seed is a few thousand times this, and must stay below 2**31
EVIDENCE = "auto", "audit", "probe", "both"
BUILT_IN = sorted(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "adapters")])
    if module.ispkg
)
ADAPTER_HELP = (
    f"{', '.join(BUILT_IN)}, your own adapter's .py file, or an edited copy of ppo.py, appo.py or "
    "dqn.py (reference)"
)
CHECK_FLAGS: dict[str, dict[str, Any]] = {
    "--quick": dict(action="store_true", help="run the subset meant for the edit loop"),
    "--evidence": dict(
        choices=EVIDENCE, help="auto trains only for the rules that the audit has not settled"
    ),
    "--device": dict(help="that the library trains on (cpu)"),
    "--model": dict(
        metavar="FILE.py:NAME",
        help="for the reference: a function that builds your own model from the two spaces",
    ),
    "--python": dict(
        metavar="PATH", help="run the adapter in this Python, such as the trainer's own"
    ),
}


@dataclass(kw_only=True)
class CheckOptions(Options):
    adapter: str | Path = "reference"  # as the user wrote it
    quick: bool = False
    evidence: str = "auto"
    device: str = "cpu"
    model: str | None = None
    python: str | None = None  # that hosts the adapter, if it is not this one
    workers: int | None = None
    location: str = field(init=False)  # of the adapter: a built-in's name, or an absolute path
    python_versions: dict[str, str] | None = field(init=False)  # with those of its packages

    def __post_init__(self) -> None:
        super().__post_init__()
        require_guard(self.guard)
        if self.algorithm not in (None, *ADAPTED):
            raise SettingsError(
                f"an adapter trains {', '.join(ADAPTED)}. For {self.algorithm}, run `minirl audit`"
            )
        if not 0 <= self.seed <= MAX_SEED:
            raise SettingsError(f"--seed must be from 0 to {MAX_SEED}, not {self.seed}")
        if self.evidence not in EVIDENCE:
            raise SettingsError(f"--evidence must be one of {', '.join(EVIDENCE)}")
        if self.workers is not None and self.workers < 1:
            raise SettingsError(f"--workers must be 1 or more, not {self.workers}")
        if self.python:  # its links are not followed: a virtual environment's Python is one
            path = user_path(self.python)
            self.python = str(Path(shutil.which(str(path)) or path).absolute())
        self.python_versions = versions_in(self.python) if self.python else None
        self.location = _locate(self.adapter)


def _locate(adapter: str | Path) -> str:
    if adapter in BUILT_IN:
        return str(adapter)
    path = user_path(adapter).resolve()
    if path.suffix != ".py":
        raise SettingsError(
            f"there is no adapter called {adapter!r}. Give the path of a .py file, or one of: "
            f"{', '.join(BUILT_IN)}."
        )
    if not path.is_file():
        raise SettingsError(f"the adapter {path} does not exist")
    if "." in path.stem:
        raise SettingsError(f"Python cannot import {path.name}. Rename it, with no dot before .py.")
    return str(path)

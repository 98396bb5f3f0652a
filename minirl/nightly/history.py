"""A line for every seed that a night has trained, so that a slow decline shows before it fails."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from minirl.errors import CheckpointError
from minirl.nightly.convergence import Outcome
from minirl.store.checkpoint import write_text


def read_history(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    try:
        return [dict(json.loads(line)) for line in lines]
    except (ValueError, TypeError):
        raise CheckpointError(f"{path} is no nightly history: choose another --history") from None


def add_to_history(path: Path, outcomes: Iterable[Outcome]) -> None:
    """An outcome that is there already, as one that was reused, is not added again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        lines = read_history(path)
        lines += [line for o in outcomes if o.finished and (line := _line(o)) not in lines]
        text = "".join(json.dumps(line) + "\n" for line in lines)
        write_text(path, text)


def _line(outcome: Outcome) -> dict[str, Any]:
    names = (
        "job",
        "seed",
        "date",
        "commit",
        "hardware",
        "fingerprint",
        "steps_to_threshold",
        "score",
    )
    speed = {"steps_per_second": round(outcome.steps / outcome.minutes / 60, 1)}
    return {name: getattr(outcome, name) for name in names} | speed

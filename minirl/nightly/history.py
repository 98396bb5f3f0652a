"""A line for every seed that a night has trained, and one for each verdict on a job."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from minirl.errors import CheckpointError
from minirl.nightly.outcomes import Outcome
from minirl.store.checkpoint import write_text


def read_history(path: Path) -> list[dict[str, Any]]:
    lines = (
        path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
    )
    try:
        found = [dict(json.loads(line)) for line in lines if line.strip()]
        return [line for line in found if line["job"]]
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(f"{path} is no nightly history: choose another --history") from None


def add_to_history(path: Path, outcomes: Iterable[Outcome]) -> None:
    """An outcome that is there already, as one that was reused, is not added again."""
    with _editing(path) as lines:
        lines += [line for o in outcomes if o.finished and (line := _line(o)) not in lines]


def add_verdict(path: Path, job: str, result: dict[str, Any]) -> None:
    line = {"job": job} | {name: result[name] for name in ("verdict", "date", "commit")}
    with _editing(path) as lines:
        lines += [line] * (_verdicts(lines, job)[-1:] != [line])


def describe_break(history: Sequence[dict[str, Any]], job: str) -> str:
    """Of a job that has just failed."""
    lines = _verdicts(history, job)
    good = max((i for i, line in enumerate(lines) if line["verdict"] == "passed"), default=-1)
    bad = next(line for line in lines[good + 1 :] if line["verdict"] == "failed")
    words = "{commit} (on {date})".format
    last = (
        f"The last good commit is {words(**lines[good])}"
        if good >= 0
        else "No commit has passed yet"
    )
    return f"\n{last}, and the first bad one is {words(**bad)}."


def _verdicts(history: Sequence[dict[str, Any]], job: str) -> list[dict[str, Any]]:
    return [line for line in history if line["job"] == job and "verdict" in line]


@contextmanager
def _editing(path: Path) -> Iterator[list[dict[str, Any]]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        yield (lines := read_history(path))
        write_text(path, "".join(json.dumps(line) + "\n" for line in lines))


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

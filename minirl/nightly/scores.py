"""A learning curve, from the files that a trainer writes anyway."""

import csv
import json
import math
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from minirl.errors import JobError

Row = dict[str, Any]
Curve = list[list[float]]  # [env steps, score], in order

POINTS, FINAL_SHARE = 100, 0.1
EVENT_STEP = "the event's step"
# What common trainers call their env steps. A trainer that has two of these means the earlier.
STEPS = [EVENT_STEP, "time/total_timesteps", "num_env_steps_sampled_lifetime", "global_step"]
STEPS += ["steps", "step"]


def read_curve(folder: Path, pattern: str, score: str | None, step: str | None) -> Curve:
    """A row without the score is passed over, since logs hold other things between two scores."""
    paths = sorted(path for path in folder.glob(pattern) if path.is_file())
    if not paths:
        written = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
        raise JobError(f"no file in {folder} matches scores = {pattern!r}. It has {written[:12]}")
    rows = [(where, row) for path in paths for where, row in _rows(path)]
    if all(path.name.endswith("monitor.csv") for path in paths) and step is None:
        rows, score = _with_steps(rows), score or "r"
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    step = step or next((name for name in STEPS if name in names), None)
    for key, name in {"score": score, "step": step}.items():
        if names and name not in names:
            raise JobError(f"{key} must be one of the names in {paths[0]}: {names}, not {name!r}")
    scored = [(where, row) for where, row in rows if row.get(str(score), "") != ""]
    if not scored:
        raise JobError(f"{paths[0]} holds no score")
    curve = [[_number(row, step, where), _number(row, score, where)] for where, row in scored]
    steps = np.array(curve)[:, 0]
    # Envs that are logged side by side may be a little out of order. A restart is far out.
    restarts = np.flatnonzero(np.diff(steps) < -FINAL_SHARE * steps.max())
    if len(restarts):
        where = scored[restarts[0] + 1][0]
        raise JobError(f"{where}: the steps start again. scores must match the log of one training")
    # pandas writes a NaN as an empty cell, so scores that stop must not pass for final ones.
    last = max(_number(row, step, where) for where, row in rows if row.get(str(step), "") != "")
    if last - steps.max() > np.diff(np.sort(steps)).max(initial=0):
        raise JobError(f"{paths[0]} goes on to step {last:g}, with no score after {steps.max():g}")
    return sorted(curve, key=lambda point: point[0])


def final_score(curve: Curve) -> float:
    steps, scores = np.transpose(curve)
    return float(scores[steps >= steps[-1] - FINAL_SHARE * np.ptp(steps)].mean())


def thinned(curve: Curve) -> Curve:
    """The means of at most `POINTS` equal stretches of steps."""
    points = np.reshape(curve, (-1, 2))
    since = points[:, 0] - points[:1, 0]
    stretch = POINTS * since // (since.max(initial=0) + 1)
    return [points[stretch == each].mean(0).round(6).tolist() for each in np.unique(stretch)]


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each with its place, for a message."""
    if "tfevents" in path.name:
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    number = make_ndarray(value.tensor).item()
                    yield f"{path}, step {event.step}", {EVENT_STEP: event.step, value.tag: number}
        return
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise JobError(f"{path} is not UTF-8 text, nor named as TensorBoard's events are") from None
    yield from (_csv_rows if path.suffix.lower() == ".csv" else _json_rows)(path, lines)


def _csv_rows(path: Path, lines: list[str]) -> Iterator[tuple[str, Row]]:
    # SB3's monitor files begin with a comment.
    reader = csv.reader(("" if x.startswith("#") else x for x in lines), skipinitialspace=True)
    try:
        table = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(row)]
    except csv.Error as error:
        raise JobError(f"{path}, line {reader.line_num}: {error}") from None
    for number, cells in table[1:]:
        where, names = f"{path}, line {number}", table[0][1]
        if len(cells) != len(names) or len(set(names)) < len(names):
            raise JobError(f"{where} must have one cell for each of {names}, between commas")
        yield where, dict(zip(names, cells, strict=True))


def _json_rows(path: Path, lines: list[str]) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number}"
        try:
            yield where, dict(_flattened(json.loads(line.strip() or "{}"), ""))
        except (ValueError, AttributeError):
            raise JobError(f"{where} is no JSON object, and the name has no .csv") from None


def _flattened(table: Row, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        is_table = isinstance(value, dict)
        yield from _flattened(value, f"{prefix}{name}/") if is_table else [(prefix + name, value)]


def _with_steps(episodes: list[tuple[str, Row]]) -> list[tuple[str, Row]]:
    """A monitor file has each episode's length and time, and there may be one for each env."""
    in_order = sorted(episodes, key=lambda one: _number(one[1], "t", one[0]))
    steps = accumulate(_number(row, "l", where) for where, row in in_order)
    return [(where, row | {"steps": n}) for (where, row), n in zip(in_order, steps, strict=True)]


def _number(row: Row, name: str | None, where: str) -> float:
    try:
        number = float(str(given := row.get(str(name))))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise JobError(f"{where}: {name} must be a finite number, not {given!r}")
    return number

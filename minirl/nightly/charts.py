"""The report's charts, as coordinates in its pictures."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from minirl.errors import CheckpointError
from minirl.nightly.jobs import NightlyJob
from minirl.store.runfiles import read_metrics

WIDTH, HEIGHT, MAX_POINTS = 420, 160, 300
TREND_HEIGHT = 50


def learning_curves(out: Path, job: NightlyJob) -> dict[str, Any]:
    """Each seed's mean return of recent episodes."""
    curves = []
    for seed in job.seeds:
        with suppress(CheckpointError):  # the run's folder may have been cleared away
            lines = read_metrics(job.folder(out, seed))
            points = [(x["steps"], x["recent_return"]) for x in lines if "recent_return" in x]
            curves += [np.array(points[:: -1 - len(points) // MAX_POINTS])] if points else []
    everything = np.concatenate([[(job.settings["steps"], job.threshold)], *curves])
    last_step, low, high = everything[:, 0].max(), everything[:, 1].min(), everything[:, 1].max()

    def y(score: Any) -> Any:
        return HEIGHT * (high - score) / (high - low or 1)

    paths = [np.stack([WIDTH * c[:, 0] / last_step, y(c[:, 1])], 1).round(1) for c in curves]
    return {
        "lines": [" ".join(map(str, path.ravel())) for path in paths],
        "threshold": y(job.threshold),
        "low": low,
        "high": high,
        "last_step": int(last_step),
    }


def trends(history: Sequence[dict[str, Any]], job: NightlyJob) -> list[dict[str, Any]]:
    """Night by night. Speeds compare only on one machine, so they are those of the latest."""
    lines = [line for line in history if line["job"] == job.name]
    if not lines:
        return []
    here = [line for line in lines if line["hardware"] == lines[-1]["hardware"]]
    speed = _trend(here, "steps_per_second")
    return [speed] if job.must_miss else [_trend(lines, "steps_to_threshold"), speed]


def _trend(lines: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    """A dot for each seed, and a line through each night's median. A miss is a dot at the top."""
    days = [date.fromisoformat(line["date"]).toordinal() for line in lines]
    high = 1.2 * max(line[name] or 1 for line in lines)
    dots: list[dict[str, Any]] = [
        {
            "x": round(WIDTH * (day - min(days)) / (max(days) - min(days) or 1), 1),
            "y": round(TREND_HEIGHT * (1 - (line[name] or high) / high), 1),
            "missed": line[name] is None,
            "label": f"{line['date']}, {line['commit']}, seed {line['seed']}: "
            + (f"{line[name]:,.0f}" if line[name] else "never"),
        }
        for day, line in zip(days, lines, strict=True)
    ]
    nights = sorted({dot["x"] for dot in dots})
    return {
        "title": name.replace("_", " "),
        "line": " ".join(f"{x} {median(d['y'] for d in dots if d['x'] == x)}" for x in nights),
        "dots": dots,
        "high": round(high),
        "first": date.fromordinal(min(days)),
        "last": date.fromordinal(max(days)),
    }

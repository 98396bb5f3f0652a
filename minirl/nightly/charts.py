"""The report's charts, as coordinates in its pictures."""

from collections.abc import Sequence
from datetime import date
from statistics import median
from typing import Any

import numpy as np

from minirl.nightly.jobs import NightlyJob

WIDTH, HEIGHT, TREND_HEIGHT = 420, 160, 50


def learning_curves(job: NightlyJob, result: dict[str, Any]) -> dict[str, Any] | None:
    """Each seed's curve, over the baseline's band."""
    curves = [np.array(outcome["curve"]) for outcome in result["outcomes"] if outcome["curve"]]
    if not curves:
        return None
    band = np.reshape(result.get("band", []), (-1, 3))
    outline = np.concatenate([band[:, [0, 1]], band[::-1, [0, 2]]])
    level = [] if job.threshold is None else [[(0, job.threshold)]]
    everything = np.concatenate([*level, outline, *curves])
    last_step, low, high = everything[:, 0].max(), everything[:, 1].min(), everything[:, 1].max()

    def y(score: Any) -> Any:
        return HEIGHT * (high - score) / (high - low or 1)

    def path(points: Any) -> str:
        placed = np.stack([WIDTH * points[:, 0] / (last_step or 1), y(points[:, 1])], 1)
        return " ".join(map(str, placed.round(1).ravel()))

    return {
        "lines": list(map(path, curves)),
        "band": path(outline),
        "threshold": y(job.threshold or 0),
        "low": low,
        "high": high,
        "last_step": int(last_step),
    }


def trends(history: Sequence[dict[str, Any]], job: NightlyJob) -> list[dict[str, Any]]:
    """Night by night. Speeds compare only on one machine, so they are those of the latest."""
    lines = [line for line in history if line["job"] == job.name and "seed" in line]
    if not lines:
        return []
    here = [line for line in lines if line["hardware"] == lines[-1]["hardware"]]
    speed = _trend(here, "steps_per_second")
    has_aim = job.threshold is not None and not job.must_miss
    return [_trend(lines, "steps_to_threshold"), speed] if has_aim else [speed]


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

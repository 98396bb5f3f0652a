"""`minirl plot`: learning curves. Runs that differ only in their seed share a line and a band."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minirl.errors import MinirlError, SettingsError, warn
from minirl.store.runfiles import SETTINGS, comparable, read_metrics, read_settings
from minirl.system.paths import require_writable, user_path

Curve = NDArray[np.float64]  # [2, points]: steps and values


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="minirl plot", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="run folders, or parents"
    )
    parser.add_argument("--metric", default="mean_return", help="from metrics.jsonl [mean_return]")
    parser.add_argument(
        "--out", type=user_path, default="curves.png", help="png, svg or pdf [curves.png]"
    )
    given = parser.parse_args(argv)
    require_writable(given.out)
    figure = draw(group_by_settings(_find_runs(given.runs), given.metric), given.metric)
    try:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(given.out, dpi=120, format=given.out.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise MinirlError(f"cannot write {given.out}: {error}") from None
    print(given.out)
    return 0


def _find_runs(paths: list[Path]) -> list[Path]:
    runs = []
    for path in paths:
        if not (found := sorted(file.parent for file in path.rglob(SETTINGS))):
            raise SettingsError(f"{path} holds no run. Give a folder that `train --out` wrote")
        runs += found
    return list(dict.fromkeys(runs))


def group_by_settings(runs: list[Path], metric: str) -> dict[str, list[Curve]]:
    """The runs' curves, under labels that say how the groups differ."""
    groups: dict[str, list[Curve]] = {}
    lacking: list[Path] = []
    logged: set[str] = set()
    for run in runs:
        lines = read_metrics(run)
        logged |= {name for line in lines for name in line}
        if not (points := [(line["steps"], line[metric]) for line in lines if metric in line]):
            lacking.append(run)
            continue
        # Runs of different lengths stay apart, since a schedule stretches over the whole run.
        settings = comparable(read_settings(run / SETTINGS))
        shared = {k: v for k, v in settings.items() if k not in ("seed", "device")}
        groups.setdefault(json.dumps(shared, sort_keys=True, default=str), []).append(
            np.array(points).T
        )
    if not groups:
        known = ", ".join(sorted(logged)) or "nothing yet"
        subject = f"{runs[0]} has no" if len(runs) == 1 else "none of these runs has the"
        raise SettingsError(f"{subject} metric {metric!r}. What is logged: {known}")
    for run in lacking:
        warn(f"{run} has no metric {metric!r}, and is left out of the plot")
    everyone = [json.loads(key) for key in groups]
    return {_label(own, everyone): groups[key] for own, key in zip(everyone, groups, strict=True)}


def _label(own: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    title = [own.get("algorithm"), own.get("env")]
    peers = [other for other in everyone if [other.get("algorithm"), other.get("env")] == title]
    differing = [f"{k}={v}" for k, v in own.items() if any(peer.get(k) != v for peer in peers)]
    return ", ".join([f"{title[0]} on {title[1]}", *differing])


def band(curves: list[Curve]) -> NDArray[np.float64]:
    """[4, points]: steps, then the lowest, mean and highest value of the runs that got that far."""
    steps = np.unique(np.concatenate([curve[0] for curve in curves]))
    values = np.array([np.interp(steps, x, y, right=np.nan) for x, y in curves])
    return np.array([steps, np.nanmin(values, 0), np.nanmean(values, 0), np.nanmax(values, 0)])


def draw(groups: dict[str, list[Curve]], metric: str) -> Any:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError:
        raise MinirlError(
            'drawing needs the plot extra: pip install ".[plot]" in a checkout of minirl, or '
            "pip install matplotlib"
        ) from None
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for label, curves in groups.items():
        steps, lowest, mean, highest = band(curves)
        lines += axes.plot(steps, mean, marker="o" if len(steps) == 1 else None)
        axes.fill_between(steps, lowest, highest, color=lines[-1].get_color(), alpha=0.2, lw=0)
        labels.append(label + (f" (mean and range of {len(curves)})" if len(curves) > 1 else ""))
    axes.set_xlabel("environment steps")
    axes.set_ylabel(metric.replace("_", " "), parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)  # a $ in a user's name is a $
    return figure

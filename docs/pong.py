"""Draws pong.png from the metrics of nightly runs: `python docs/pong.py [NIGHTLY_OUT]`.

pong.json keeps the points, so that one job can be run again without the others. Each finished Pong
run under NIGHTLY_OUT replaces the curve of its job and seed there.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from minirl.nightly.outcomes import OUTCOME
from minirl.store.runfiles import read_metrics

POINTS, PICTURE = Path(__file__).with_suffix(".json"), Path(__file__).with_suffix(".png")
EVERY_LINES = 10  # of metrics.jsonl
THRESHOLD = 18
HARDER = "recurrent", "sticky"  # jobs with these words go in the second panel

Curves = dict[str, list[tuple[int, float]]]  # "job/seed-N" -> steps and the mean of recent games


def read_curves(out: Path) -> Curves:
    curves = {}
    for outcome in out.glob(f"*pong*/seed-*/{OUTCOME}"):
        if "superseded" not in outcome.parent.name:
            lines = [line for line in read_metrics(outcome.parent) if "mean_return" in line]
            thinned = lines[::-EVERY_LINES][::-1]  # counted from the end, to keep the last
            name = outcome.parent.relative_to(out).as_posix()
            curves[name] = [(line["steps"], round(line["mean_return"], 1)) for line in thinned]
    return curves


def draw(curves: Curves) -> Figure:
    figure = Figure(figsize=(8, 8), layout="constrained")
    plain, harder = figure.subplots(2, sharex=True)
    jobs = sorted({name.split("/")[0] for name in curves})
    for number, job in enumerate(jobs):
        axes = harder if any(word in job for word in HARDER) else plain
        seeds = [points for name, points in curves.items() if name.startswith(f"{job}/")]
        for points in seeds:
            label = job if points is seeds[0] else None
            axes.plot(*zip(*points, strict=True), color=f"C{number}", label=label)
    for axes, title in (plain, "Four frames"), (harder, "One frame, or sticky actions"):
        axes.axhline(THRESHOLD, color="grey", linestyle="--", linewidth=1)
        axes.set(title=title, ylabel="mean score of the last 100 games", ylim=(-21, 21))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="lower right")
    harder.set_xlabel("environment steps")
    harder.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


if __name__ == "__main__":
    curves = json.loads(POINTS.read_text(encoding="utf-8"))
    for out in sys.argv[1:]:
        curves |= read_curves(Path(out))
    lines = [f"{json.dumps(name)}: {json.dumps(curves[name])}" for name in sorted(curves)]
    POINTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    draw(curves).savefig(PICTURE, dpi=100)

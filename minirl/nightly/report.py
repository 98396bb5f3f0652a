"""A nightly run's results.json, results.md and report.html. Later runs there add to them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import jinja2
import numpy as np

from minirl.errors import CheckpointError
from minirl.nightly.convergence import Outcome
from minirl.store.checkpoint import write_atomically
from minirl.store.folder import VERSIONS
from minirl.store.runfiles import read_metrics

WIDTH, HEIGHT, MAX_POINTS = 420, 160, 300  # of a chart
NO_FIGURES = "verdict", "minutes", "hardware", "message", "job", "outcomes"


def write_report(out: Path, smoke: bool, new_results: dict[str, Any]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(out / ".lock"):
        results = read_report(out).get("results", {}) | new_results
        _add_scaling(results)
        content = {"smoke": smoke, "versions": VERSIONS, "results": results}
        charts = {name: _chart(out, result) for name, result in results.items() if "job" in result}
        template = (Path(__file__).parent / "report.html").read_text(encoding="utf-8")
        page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            content, charts=charts, width=WIDTH, height=HEIGHT
        )
        _write(out / "results.json", json.dumps(content, indent=1))
        _write(out / "results.md", _as_markdown(results, smoke))
        _write(out / "report.html", page)


def read_report(out: Path) -> dict[str, Any]:
    path = out / "results.json"
    try:
        return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
    except (ValueError, TypeError):
        raise CheckpointError(f"{path} is not a nightly run's: choose another --out") from None


def _write(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def _as_markdown(results: dict[str, Any], smoke: bool) -> str:
    """One table, to be pasted into the docs."""
    lines = ["**A smoke run, on the CPU. It proves no convergence.**", ""] if smoke else []
    lines += [", ".join(f"{name} {version}" for name, version in VERSIONS.items()), ""]
    lines += ["| Job | Verdict | Minutes | Ran on | Figures |", "|---|---|---|---|---|"]
    for name, result in results.items():
        figures = [str(Outcome(**outcome)) for outcome in result.get("outcomes", [])]
        figures += [f"{k.replace('_', ' ')}: {x}" for k, x in result.items() if k not in NO_FIGURES]
        figures += result.get("message", "").splitlines()[:1]
        texts = result["verdict"], f"{result.get('minutes', 0):.1f}", result.get("hardware", "")
        cells = [re.sub(r"([\\|<*`])", r"\\\1", text) for text in (*texts, "; ".join(figures))]
        lines.append(f"| `{name.removeprefix('test_')}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _add_scaling(results: dict[str, Any]) -> None:
    """Each job's steps a second, and their ratio to those of the same job with one learner."""
    jobs = {result["job"]["name"]: result for result in results.values() if "job" in result}
    for result in jobs.values():
        steps, minutes = (sum(o[key] for o in result["outcomes"]) for key in ("steps", "minutes"))
        result["steps_per_second"] = round(steps / minutes / 60, 1)
    for result in jobs.values():
        if alone := jobs.get(result["job"]["scales"]):
            result["scaling"] = round(result["steps_per_second"] / alone["steps_per_second"], 2)


def _chart(out: Path, result: dict[str, Any]) -> dict[str, Any]:
    """Each seed's mean return of recent episodes, in the coordinates of the picture."""
    job, curves = result["job"], []
    for seed in job["seeds"]:
        with suppress(CheckpointError):  # the run's folder may have been cleared away
            lines = read_metrics(out / job["name"] / f"seed-{seed}")
            points = [(x["steps"], x["recent_return"]) for x in lines if "recent_return" in x]
            curves += [np.array(points[:: -1 - len(points) // MAX_POINTS])] if points else []
    everything = np.concatenate([[(job["settings"]["steps"], job["threshold"])], *curves])
    last_step, low, high = everything[:, 0].max(), everything[:, 1].min(), everything[:, 1].max()

    def y(score: Any) -> Any:
        return HEIGHT * (high - score) / (high - low or 1)

    paths = [np.stack([WIDTH * c[:, 0] / last_step, y(c[:, 1])], 1).round(1) for c in curves]
    return {
        "lines": [" ".join(map(str, path.ravel())) for path in paths],
        "threshold": y(job["threshold"]),
        "low": low,
        "high": high,
        "last_step": int(last_step),
    }

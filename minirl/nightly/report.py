"""A nightly run's results.json, results.md, junit.xml and report.html, with the same verdicts."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import jinja2

from minirl.errors import CheckpointError
from minirl.nightly import charts
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.outcomes import Outcome
from minirl.nightly.provenance import code_fingerprint
from minirl.rules.files import junit
from minirl.store.checkpoint import write_text
from minirl.store.folder import VERSIONS

NO_FIGURES = {"verdict", "minutes", "message", "job", "outcomes", "band"}
NO_FIGURES |= {"date", "commit", "hardware", "reused"}
UNFINISHED = "This run has not reached its end. The same command continues it."
NOT_RUN = "The run ended before this job did."


def write_report(
    out: Path,
    smoke: bool,
    new_results: dict[str, Any],
    *,
    history: Sequence[dict[str, Any]] = (),
    keep_earlier: bool = True,
    **about_the_run: Any,
) -> None:
    """Earlier results stay beside the new ones only if the same code gave them."""
    out.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(out / ".lock"):
        results = (results_of_this_code(out) if keep_earlier else {}) | new_results
        _add_scaling(results)
        content = {"smoke": smoke, "versions": VERSIONS}
        content |= about_the_run | {"results": results}
        content["fingerprint"] = code_fingerprint() if keep_earlier else None
        jobs = {name: NightlyJob(**r["job"]) for name, r in results.items() if "job" in r}
        template = (Path(__file__).parent / "report.html").read_text(encoding="utf-8")
        page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            content,
            curves={name: charts.learning_curves(job, results[name]) for name, job in jobs.items()},
            trends={name: charts.trends(history, job) for name, job in jobs.items()},
            sizes=(charts.WIDTH, charts.HEIGHT, charts.TREND_HEIGHT),
            no_figures=NO_FIGURES,
        )
        write_text(out / "results.json", json.dumps(content, indent=1, default=str))
        write_text(out / "results.md", _as_markdown(results, smoke, about_the_run.get("trouble")))
        write_text(out / "report.html", page)
        write_text(out / "junit.xml", _as_junit(results, smoke, about_the_run.get("trouble")))


def add_to_step_summary(out: Path) -> None:
    """GitHub shows that file on the page of a workflow's run."""
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write((out / "results.md").read_text(encoding="utf-8"))


def results_of_this_code(out: Path) -> dict[str, Any]:
    report = read_report(out)
    return dict(report["results"]) if report.get("fingerprint") == code_fingerprint() else {}


def read_report(out: Path) -> dict[str, Any]:
    path = out / "results.json"
    try:
        report = dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
        return report and {name: report[name] for name in ("smoke", "versions", "results")} | report
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(f"{path} is not a nightly run's: choose another --out") from None


def require_own_reports(out: Path) -> None:
    """Nothing but an earlier night's report is written over."""
    taken = [name for name in ("results.md", "report.html", "junit.xml") if (out / name).exists()]
    if not read_report(out) and taken:
        raise CheckpointError(f"{out / taken[0]} is not a nightly run's: choose another --out")


def _as_markdown(results: dict[str, Any], smoke: bool, trouble: str | None) -> str:
    """One table, to be pasted into the docs."""
    lines = ["**A smoke run, on the CPU. It proves no convergence.**", ""] if smoke else []
    lines += [f"**{trouble}**", ""] if trouble else []
    lines += [", ".join(f"{name} {version}" for name, version in VERSIONS.items()), ""]
    lines += ["| Job | Verdict | Minutes | Date | Commit | Ran on | Figures |", "|---" * 7 + "|"]
    for name, result in results.items():
        figures = [str(Outcome(**outcome)) for outcome in result.get("outcomes", [])]
        figures += [f"{k.replace('_', ' ')}: {x}" for k, x in result.items() if k not in NO_FIGURES]
        lines_of_message = result.get("message", "").splitlines()
        figures += lines_of_message[:3] + lines_of_message[3:][-1:]
        verdict = result["verdict"] + (", reused" if result.get("reused") else "")
        texts = [verdict, f"{result.get('minutes', 0):.1f}"]
        texts += [result.get(name, "") for name in ("date", "commit", "hardware")]
        cells = [re.sub(r"([\\|<*`\[])", r"\\\1", text) for text in (*texts, "; ".join(figures))]
        lines.append(f"| `{name.removeprefix('test_')}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _as_junit(results: dict[str, Any], smoke: bool, trouble: str | None) -> str:
    kinds = {"passed": "pass", "unfinished": "skip", "skipped": "skip" if smoke else "fail"}
    tests = [
        (name, 60 * r.get("minutes", 0), kinds.get(r["verdict"], "fail"), r.get("message", ""))
        for name, r in results.items()
    ]
    if trouble and all(kind != "fail" for _, _, kind, _ in tests):
        tests.append(("the_run_as_a_whole", 0, "fail", trouble))
    return junit("minirl nightly", tests)


def _add_scaling(results: dict[str, Any]) -> None:
    """Each job's steps a second, and their ratio to those of the same job with one learner."""
    jobs = {result["job"]["name"]: result for result in results.values() if result.get("outcomes")}
    for result in jobs.values():
        steps, minutes = (sum(o[key] for o in result["outcomes"]) for key in ("steps", "minutes"))
        result["steps_per_second"] = round(steps / minutes / 60, 1)
    for result in jobs.values():
        if alone := jobs.get(result["job"]["scales"]):
            result["scaling"] = round(result["steps_per_second"] / alone["steps_per_second"], 2)

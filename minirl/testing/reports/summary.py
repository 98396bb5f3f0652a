"""What the terminal and the web page both say about results, and the results as JSON."""

import json
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata

from minirl.testing.causes import Cause, causes
from minirl.testing.checks import all_checks
from minirl.testing.faults import Readings
from minirl.testing.options import Options
from minirl.testing.verdicts import Result, Verdict, succeeded

STYLES: dict[Verdict, tuple[str, str]] = {  # mark in the table, and its colour
    "pass": ("ok", "green"),
    "fail": ("FAIL", "bold red"),
    "crash": ("CRASH", "bold magenta"),
    "timeout": ("HANG", "bold magenta"),
    "inconclusive": ("?", "bold yellow"),
    "unsupported": ("-", "dim"),
    "known": ("known", "yellow"),
}
NOTHING_PASSED = "Nothing passed, so nothing is shown to work."
PACKAGES = [
    "minirl-conformance",
    "gymnasium",
    "numpy",
    "torch",
    "stable-baselines3",
    "sb3-contrib",
    "sbx-rl",
    "sbx-rl",
    "jax",
    "ray",
    "tianshou",
    "torchrl",
]


def in_suite_order(results: Sequence[Result]) -> list[Result]:
    """Workers finish in any order; reports should not."""
    cells = [(check.name, str(case)) for check in all_checks() for case in check.cases]
    rank = {cell: i for i, cell in enumerate(cells)}
    return sorted(results, key=lambda result: rank.get((result.check, result.case), len(rank)))


def show(value: Readings | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return "  ".join(f"{name} = {round(number, 3) + 0.0:g}" for name, number in value.items())


def explain(result: Result) -> dict[str, str]:
    """The labelled lines of a diagnosis."""
    tolerance = f"  (within {result.tolerance:.2g})" if result.tolerance else ""
    signature = result.signatures.get(result.faults[0]) if result.faults else None
    lines = {
        "rule": result.rule,
        "probe": result.probe if result.observed else None,
        "expected": show(result.expected) + tolerance,
        "observed": show(result.observed),
        "diagnosis": result.diagnosis,
        "which gives": show(signature),
        "so would": "; ".join(result.lookalikes),
        "fix": result.fix,
        "details": result.details,
        "rerun": result.rerun,
    }
    if not result.faults:
        lines = {"could be" if label == "so would" else label: t for label, t in lines.items()}
    return {label: text.rstrip() for label, text in lines.items() if text}


def as_text(result: Result) -> str:
    lines = [f"{label}: {text}" for label, text in explain(result).items()]
    return "\n".join([f"{result.verdict}: {result.diagnosis}", *lines])


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    line = ", ".join(f"{counts[verdict]} {verdict}" for verdict in STYLES if counts[verdict])
    return line if counts["pass"] else f"{line}. {NOTHING_PASSED}".lstrip(". ")


def devices(results: Sequence[Result]) -> str:
    """A check of a formula or of a buffer trains nothing, and so stays on the CPU."""
    ran = Counter(r.device for r in results if r.device and r.verdict != "unsupported")
    return ", ".join(f"{count} on {device}" for device, count in ran.most_common())


def problems(results: Sequence[Result]) -> list[tuple[Result, list[Result]]]:
    """Each cause, with the other cells that show it."""
    return [(cause.first, cause.alike + cause.consequences) for cause in causes(results)]


def describe(cause: Cause) -> dict[str, str]:
    """The labelled lines of its first cell, and which others it accounts for."""
    others = {"also in": cause.alike, "explains": cause.consequences}
    listed = {label: " ".join(result.cell for result in cells) for label, cells in others.items()}
    return explain(cause.first) | {label: text for label, text in listed.items() if text}


def coverage(results: Sequence[Result]) -> str:
    """How much was checked, and what would unlock the most."""
    reasons = unsupported(results)
    line = f"{len(results) - reasons.total()} of {len(results)} cells were checked."
    for reason, count in reasons.most_common(1):
        line += f" The most, {count}, would be unlocked by dealing with this: {reason}"
    return line


def matrix(results: Sequence[Result]) -> tuple[list[str], dict[str, dict[str, Result]]]:
    """The cases and {check: {case: result}}, without the cases that are wholly unsupported."""
    cases = {result.case for result in results if result.verdict != "unsupported"}
    order = {"ppo": 0, "appo": 1, "dqn": 2}
    columns = sorted(cases, key=lambda case: (order[case.split("-")[0]], case.count("-"), case))
    rows: dict[str, dict[str, Result]] = {}
    for result in results:
        if result.case in cases:
            rows.setdefault(result.check, {})[result.case] = result
    return columns, rows


def unsupported(results: Sequence[Result]) -> Counter[str]:
    return Counter(str(r.diagnosis) for r in results if r.verdict == "unsupported")


def versions(options: Options | None = None) -> dict[str, str]:
    """In the Python that hosts the adapter."""
    if options and (theirs := options.python_versions):
        return {name: theirs[name] for name in ["python", *PACKAGES] if name in theirs}
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        for distribution in metadata.distributions(name=package):
            found[package] = distribution.version
    return found


def as_json(results: Sequence[Result], options: Options, shortfalls: Sequence[str] = ()) -> str:
    reasons = unsupported(results)
    document = {
        "causes": [_as_json(cause) for cause in causes(results)],
        "succeeded": succeeded(results) and not shortfalls,
        "shortfalls": list(shortfalls),
        "checked": len(results) - reasons.total(),
        "unsupported": dict(reasons.most_common()),
        "adapter": options.adapter,
        "model": options.model,
        "seed": options.seed,
        "device": options.device,
        "quick": options.quick,
        "versions": versions(options),
        "results": [asdict(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"


def _as_json(cause: Cause) -> dict[str, object]:
    fields = "diagnosis", "verdict", "faults", "rule", "expected", "observed", "fix", "rerun"
    consequences = [result.cell for result in cause.consequences]
    described = {name: getattr(cause.first, name) for name in fields}
    return described | {"cells": cause.cells, "consequences": consequences}

"""What the terminal and the web page both say about results, and the results as JSON."""

import json
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata

from minirl.testing.checks import all_checks
from minirl.testing.faults import Readings
from minirl.testing.options import Options
from minirl.testing.verdicts import BAD, Result, Verdict, succeeded

STYLES: dict[Verdict, tuple[str, str]] = {  # mark in the table, and its colour
    "pass": ("ok", "green"),
    "fail": ("FAIL", "bold red"),
    "crash": ("CRASH", "bold magenta"),
    "timeout": ("HANG", "bold magenta"),
    "inconclusive": ("?", "bold yellow"),
    "unsupported": ("-", "dim"),
    "known": ("known", "yellow"),
}
PACKAGES = [
    "minirl-conformance",
    "gymnasium",
    "numpy",
    "torch",
    "stable-baselines3",
    "sb3-contrib",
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
    return line if counts["pass"] else f"{line}. Nothing passed, so nothing is shown to work."


def devices(results: Sequence[Result]) -> str:
    """A check of a formula or of a buffer trains nothing, and so stays on the CPU."""
    ran = Counter(r.device for r in results if r.device and r.verdict != "unsupported")
    return ", ".join(f"{count} on {device}" for device, count in ran.most_common())


def problems(results: Sequence[Result]) -> list[tuple[Result, list[Result]]]:
    """Each distinct failure, with the other cells that failed in the same way."""
    groups: dict[object, list[Result]] = {}
    for result in results:
        if result.verdict in BAD:
            same_check = result.check if result.observed else None
            groups.setdefault((same_check, result.verdict, result.diagnosis), []).append(result)
    # A named fault comes first: it often explains the unnamed ones.
    ordered = sorted(groups.values(), key=lambda group: not group[0].faults)
    return [(first, rest) for first, *rest in ordered]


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


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        for distribution in metadata.distributions(name=package):
            found[package] = distribution.version
    return found


def as_json(results: Sequence[Result], options: Options) -> str:
    document = {
        "adapter": options.adapter,
        "model": options.model,
        "seed": options.seed,
        "device": options.device,
        "quick": options.quick,
        "succeeded": succeeded(results),
        "versions": versions(),
        "results": [asdict(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"

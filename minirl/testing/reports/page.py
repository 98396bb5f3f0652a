"""Results as one self-contained web page, with a picture of each wrong number."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from minirl.testing.causes import causes
from minirl.testing.faults import Readings
from minirl.testing.options import Options
from minirl.testing.reports import summary
from minirl.testing.verdicts import BAD, Result

MAX_AXES = 4


class Axis(NamedTuple):
    """The number line of one reading."""

    name: str
    low: float
    high: float

    def percent(self, number: float) -> float:
        return round(5 + 90 * (number - self.low) / (self.high - self.low), 1)


def axes_of(result: Result) -> list[Axis]:
    """An axis for each of the readings that are furthest off, wide enough for every known fault."""
    expected, observed, tolerance = result.expected, result.observed, result.tolerance
    if not isinstance(expected, dict) or not isinstance(observed, dict) or tolerance is None:
        return []
    worst = sorted(expected, key=lambda name: -abs(observed[name] - expected[name]))[:MAX_AXES]
    axes = []
    for name in filter(worst.__contains__, expected):
        numbers = [observed[name], expected[name] - tolerance, expected[name] + tolerance]
        numbers += [wrong[name] for wrong in result.signatures.values()]
        if min(numbers) < max(numbers):
            axes.append(Axis(name, min(numbers), max(numbers)))
    return axes


def known_readings(result: Result) -> list[tuple[str, str, Readings]]:
    """The picture's rows for known faults: (label, style, readings)."""
    return [
        (name, "known" if name in result.faults else "unsupported", readings)
        for name, readings in result.signatures.items()
    ]


def render(results: Sequence[Result], options: Options, shortfalls: Sequence[str] = ()) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    cases, rows = summary.matrix(results)
    return template.render(
        options=options,
        tally=summary.tally(results),
        devices=summary.devices(results),
        versions=summary.versions(options),
        shortfalls=[line for line in shortfalls if line != summary.NOTHING_PASSED],
        coverage=summary.coverage(results),
        causes=causes(results),
        unsupported=summary.unsupported(results),
        cases=cases,
        rows=rows,
        bad=BAD,
        marks={verdict: mark for verdict, (mark, _) in summary.STYLES.items()},
        describe=summary.describe,
        axes_of=axes_of,
        known_readings=known_readings,
    )

"""A report as a file: JSON, JUnit XML, or one web page with a picture of each wrong number."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import jinja2

from minirl.rules.report import Report
from minirl.rules.result import Result
from minirl.rules.settings import show_value
from minirl.rules.terminal import MARKS

MAX_AXES = 4
JUNIT_TAGS = {"fail": "failure", "xfail": "skipped", "skip": "skipped"}


def as_json(report: Report) -> str:
    return json.dumps(report.as_json(), indent=1) + "\n"


def as_junit(report: Report) -> str:
    tests = [(result.cell, result.seconds, *report.outcome(result)) for result in report.results]
    if report.shortfall:  # JUnit knows only tests, and takes a run without a failed one for a pass
        tests.append(("the_run_as_a_whole", 0, "fail", report.shortfall))
    return junit(report.title, tests)


def junit(title: str, tests: Sequence[tuple[str, float, str, str]]) -> str:
    """Each test has a name, its seconds, its outcome and a message."""
    suite = Element("testsuite", name=title, tests=str(len(tests)), errors="0")
    for name, seconds, outcome, message in tests:
        test = SubElement(suite, "testcase", classname="minirl", name=name, time=f"{seconds:g}")
        if tag := JUNIT_TAGS.get(outcome):
            SubElement(test, tag, message=message.partition("\n")[0]).text = message
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    (suites := Element("testsuites")).append(suite)
    return re.sub(r"[\x00-\x08\x0b-\x1f]", "", tostring(suites, "unicode"))  # XML forbids those


def as_page(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(report=report, marks=MARKS, axes_of=_axes_of, show_value=show_value)


class Axis(NamedTuple):
    """The number line of one reading."""

    name: str
    low: float
    high: float

    def percent(self, number: float) -> float:
        return round(5 + 90 * (number - self.low) / (self.high - self.low), 1)


def _axes_of(result: Result) -> list[Axis]:
    """An axis for each of the readings that are furthest off, wide enough for every known fault."""
    expected, observed, tolerance = result.expected, result.observed, result.tolerance
    if isinstance(expected, str) or isinstance(observed, str) or tolerance is None:
        return []
    worst = sorted(expected, key=lambda name: -abs(observed[name] - expected[name]))[:MAX_AXES]
    axes = []
    for name in filter(worst.__contains__, expected):
        numbers = [observed[name], expected[name] - tolerance, expected[name] + tolerance]
        numbers += [wrong[name] for wrong in result.signatures.values()]
        if min(numbers) < max(numbers):
            axes.append(Axis(name, min(numbers), max(numbers)))
    return axes

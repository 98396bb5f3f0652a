"""A report's cells as the outcomes of pytest's tests."""

import pytest

from minirl.rules.report import Report
from minirl.rules.result import Result


def end_test(report: Report, result: Result) -> None:
    outcome, message = report.outcome(result)
    if outcome == "fail":
        pytest.fail(message, pytrace=False)
    if outcome == "xfail":
        pytest.xfail(message)
    if outcome == "skip":
        pytest.skip(message)


def require_whole_run(report: Report) -> None:
    if report.shortfall:
        pytest.fail(f"{report.shortfall}\n{report.output}".strip(), pytrace=False)

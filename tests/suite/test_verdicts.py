"""How misses become a verdict, and verdicts an exit code."""

from unittest.mock import Mock

import pytest

from minirl.testing.faults import NO_DISCOUNT, NO_FUTURE
from minirl.testing.reports import progress
from minirl.testing.verdicts import Finding, Miss, Result, succeeded, weigh


def miss(error, *faults, final=False):
    return Miss(Finding({"V": 0.0}, {"V": error}, 0.1, faults=faults), final)


@pytest.mark.parametrize(
    ("misses", "verdict"),
    [
        ([miss(1, final=True)], "fail"),
        ([miss(1, NO_FUTURE)], None),
        ([miss(1, NO_FUTURE), miss(1, NO_FUTURE)], "fail"),
        ([miss(1, NO_FUTURE), miss(2, NO_DISCOUNT)], None),
        ([miss(1), miss(1)], "fail"),
        ([miss(1), miss(0.9)], None),
        ([miss(0.2), miss(0.2)], None),
        ([miss(0.2), miss(0.2), miss(0.2)], "fail"),
        ([miss(1), miss(2), miss(9)], "fail"),
        ([miss(1), miss(0.5), miss(0.2)], "inconclusive"),
        ([miss(4), miss(2), miss(1, NO_FUTURE)], "fail"),
    ],
)
def test_weighing(misses, verdict):
    assert weigh(misses, attempts=3) == verdict


@pytest.mark.parametrize(
    ("verdicts", "success"),
    [
        ("pass", True),
        ("pass unsupported known", True),
        ("", False),
        ("unsupported known", False),
        *((f"pass {bad}", False) for bad in ("fail", "crash", "timeout", "inconclusive")),
    ],
)
def test_success_needs_a_pass_and_nothing_bad(verdicts, success):
    assert succeeded([Result("", "", verdict, "") for verdict in verdicts.split()]) == success


def test_the_time_left_counts_groups_of_cells(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    reporter = Mock(isatty=lambda: False)
    line = progress.Progress(reporter)
    tests = ["a.py::one[ppo]", "a.py::two[ppo]", "a.py::one[dqn]", "b.py::three[ppo]"]
    line.plan(tests)
    line.finish(tests[0], bad=0)
    now[0] = 120
    line.finish(tests[1], bad=1)
    reporter.write_line.assert_called_once_with("2 of 4 cells, 1 wrong, about 4 min left")

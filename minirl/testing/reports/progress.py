"""How far a run has come, and about how long it will still take."""

import time
from collections import Counter
from collections.abc import Sequence

import pytest

SECONDS_BETWEEN_LINES = 30  # in a log; a terminal has its one line rewritten


class Progress:
    def __init__(self, reporter: pytest.TerminalReporter) -> None:
        self.reporter = reporter
        self.plan([])

    def plan(self, tests: Sequence[str]) -> None:
        self.total, self.done = len(tests), 0
        self.left = Counter(map(_group, tests))
        self.began = self.shown = time.monotonic()

    def finish(self, test: str, bad: int) -> None:
        self.done += 1
        self.left[_group(test)] -= 1
        if self.reporter.isatty():
            self.reporter.rewrite(self.line(bad), erase=True)
        elif time.monotonic() > self.shown + SECONDS_BETWEEN_LINES:
            self.shown = time.monotonic()
            self.reporter.write_line(self.line(bad))

    def line(self, bad: int) -> str:
        """The estimate counts groups, since the cells of one share their training."""
        line = f"{self.done} of {self.total} cells" + (f", {bad} wrong" if bad else "")
        waiting = sum(count > 0 for count in self.left.values())
        if waiting in (0, len(self.left)):
            return line
        seconds = (time.monotonic() - self.began) * waiting / (len(self.left) - waiting)
        left = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
        return f"{line}, about {left} left"


def _group(test: str) -> tuple[str, str]:
    """The file and the case, from pytest's id."""
    return test.partition("::")[0], test.partition("[")[2].partition("]")[0]

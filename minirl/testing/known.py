"""A file of expected failures, read against the suite's cells."""

from pathlib import Path

from minirl.audit import known
from minirl.audit.known import Known, reason_for
from minirl.testing.checks import all_checks

__all__ = ["Known", "read_known", "reason_for"]


def read_known(path: Path) -> list[Known]:
    cells = [(check.name, str(case)) for check in all_checks() for case in check.cases]
    return known.read_known(path, cells, "minirl check --list")

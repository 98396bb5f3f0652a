"""The trainer's tests in full. `make test` leaves out those that are marked `nightly`."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
__test__ = (ROOT / "tests").is_dir()  # the wheel has no such folder


def test_whole_matrix(smoke):
    files = sorted(ROOT.glob("tests/test_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--whole-matrix", *files, "regression"]
    assert subprocess.call(command + ["--collect-only"] * smoke, cwd=ROOT) == 0

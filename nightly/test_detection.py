"""The suite's power: every planted fault of tests/suite/faults, against the checks it names."""

import tempfile
from pathlib import Path

import pytest

CAUGHT, NAMED = 0.95, 0.8  # the least shares of the faults


def test_detection_rate(smoke, note, tmp_path):
    planted = pytest.importorskip("tests.suite.planted", reason="the faults are in a checkout only")
    faults, missed, misnamed = planted.FAULTS[: 1 if smoke else None], [], []
    for fault in faults:
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            results = fault.results(Path(folder))
        if any(result.verdict != "fail" for result in results.values()):
            missed.append(fault.name)
        elif {cell: result.diagnosis for cell, result in results.items()} != fault.caught:
            misnamed.append(fault.name)
    note(faults=len(faults), missed=missed, misnamed=misnamed)
    assert len(faults) - len(missed) >= CAUGHT * len(faults)
    assert len(faults) - len(missed) - len(misnamed) >= NAMED * len(faults)

"""Audits the small trainers of trainers/, with the faults of faults/ planted in a copy.

A fault has `edits`, as pairs of old and new text, and may give the trainer `arguments` and the
audit `options`. Its `fails` has the diagnosis and the formula for each rule that must fail; no
other may. Both are worked out from the edit. A `*` stands for any text.
"""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Fault(NamedTuple):
    trainer: str
    edits: list
    fails: dict
    arguments: tuple = ()
    options: tuple = ()


FAULTS = {
    name: Fault(path.stem, **fields)
    for path in sorted(HERE.glob("faults/*.toml"))
    for name, fields in tomllib.loads(path.read_text()).items()
}


def write_trainer(folder, trainer, edits=(), seed=0):
    source = (HERE / "trainers" / f"{trainer}.py").read_text().replace("SEED = 0", f"SEED = {seed}")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)


def audit(folder, *arguments, options=(), command=(sys.executable, "train.py")):
    """-> the JSON report, with the terminal's text as `text`."""
    report = folder / "report.json"
    words = ["audit", f"--json={report}", *options, "--", *command, *arguments]
    done = subprocess.run(
        [sys.executable, "-m", "minirl", *words], cwd=folder, capture_output=True, text=True
    )
    assert report.exists(), done.stderr
    found = json.loads(report.read_text()) | {"text": done.stdout}
    assert found["exit_code"] == done.returncode
    return found


def assert_clean(report, algorithm, **settings):
    bad = [r for r in report["results"] if r["verdict"] != "pass"]
    assert (report["algorithm"], report["exit_code"], bad) == (algorithm, 0, []), report["text"]
    assert {name: report["settings"].get(name, "unread") for name in settings} == settings


def assert_caught(folder, names, seed=0):
    """Plants faults of one trainer together."""
    faults = [FAULTS[name] for name in names]
    write_trainer(
        folder, faults[0].trainer, [edit for fault in faults for edit in fault.edits], seed
    )
    arguments = max((fault.arguments for fault in faults), key=len)
    options = [word for fault in faults for word in fault.options]
    report = audit(folder, *arguments, options=[f"--seed={seed}", *options])
    expected = {rule: words for fault in faults for rule, words in fault.fails.items()}
    failed = {r["rule"]: r for r in report["results"] if r["verdict"] == "fail"}
    assert set(failed) == set(expected), report["text"]
    for rule, result in failed.items():
        for pattern, text in zip(
            expected[rule], (result["diagnosis"], result["observed"]), strict=True
        ):
            assert re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), text), report["text"]
        assert result["fix"]
        if not rule.startswith("expect_"):
            assert result["example"]
            assert result["where"].startswith("train.py:")
    assert len(report["causes"]) == len({result["diagnosis"] for result in failed.values()})
    assert report["exit_code"] == 1

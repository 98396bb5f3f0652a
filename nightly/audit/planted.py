"""Audits the trainers of sources.py, with the faults of faults/ planted in a copy.

A fault has `edits`, as pairs of old and new text, and may give the trainer `arguments` and the
audit `options`. Its `fails` has the diagnosis and the formula for each rule that must fail; no
other may. Both are worked out from the edit. A `*` stands for any text.
"""

import json
import re
import sys
import tomllib
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import minirl.audit
from minirl.cli import main
from nightly.audit.sources import edited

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
# These fail every rule. Planted together they are quick, and show that none hides another.
GROUPS = [
    "time-limit-as-termination rollout-end-as-termination entropy-sign no-zero-grad "
    "clip-without-min value-clip-with-min dropout-in-policy layer-not-optimized",
    "bootstrap-past-termination kl-rewarded drawn-with-replacement value-loss-maximised",
    "clipped-action-scored advantage-sign ratio-against-itself clip-before-backward reward-negated",
    "reset-row-trained softmax-twice",
    "own-sum-runs-on",
    "advantages-per-env entropy-summed",
    "clip-before-unscale",
    "q-time-limit-as-termination networks-swapped polyak-swapped weights-inverted plays-the-worst",
    "n-step-one-discount dueling-over-batch priorities-inverted buffer-stops-filling",
    "q-target-attached",
    "loss-without-mask memory-never-reset padding-trained",
    "explores-among-all bootstrap-without-mask sequence-weights-unused",
    "exploration-repaired burn-in-outputs-trained",
    "weights-upside-down",
    "advantage-past-termination",
    "actor-keeps-its-first-weights",
    "mean-of-means seeds-overlap",
    "bias-not-reduced",
    "no-correction larger-twin temperature-runs-away envs-action-stored",
    "sample-for-rsample",
    "hard-target",
    "twins-copied cleared-after-the-step next-action-from-this-step",
    "noise-unclipped target-shares-a-layer",
    "expectation-without-probabilities",
    "returns-run-forwards",
    "mass-lost dueling-over-atoms",
    "q-values-bounded features-centred-over-the-batch one-seed-for-all-episodes",
    "epsilon-stays-at-one",
    "warm-up-never-ends",
]


def write_trainer(folder, trainer, edits=(), seed=0):
    (folder / "train.py").write_text(edited(trainer, edits, seed))


def audit(folder, *arguments, options=(), command=(sys.executable, "train.py")):
    """`minirl audit`, in this process. -> the JSON report, with the terminal's text as `text`."""
    report = folder / "report.json"
    words = ["audit", f"--json={report}", *options, "--", *map(str, command), *arguments]
    with chdir(folder), redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
        exit_code = main(words)
    assert report.exists(), errors.getvalue()
    found = json.loads(report.read_text()) | {"text": out.getvalue()}
    assert found["exit_code"] == exit_code
    return found


def audit_function(train, **options):
    """`minirl.audit.audit`. -> the same, with what did not pass as `text`."""
    report = minirl.audit.audit(train, **options)
    text = str([report.trouble, *report.problems, *report.notes()])
    return report.as_json() | {"text": text}


def replacing_listen(replacement):
    """A context in which `audit` gets its `Outcome` from there, and not from `session.listen`."""
    return mock.patch("minirl.audit.command.listen", replacement)


def assert_clean(report, algorithm, **settings):
    bad = [r for r in report["results"] if r["verdict"] != "pass"]
    assert (report["algorithm"], report["exit_code"], bad) == (algorithm, 0, []), report["text"]
    assert {name: report["settings"].get(name, "unread") for name in settings} == settings, report[
        "settings"
    ]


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
    assert {rule for cause in report["causes"] for rule in cause["rules"]} == set(failed)
    assert len(report["causes"]) <= len(names), report["text"]
    assert report["exit_code"] == 1

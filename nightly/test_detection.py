"""The suite's power: how many planted faults it catches, and how often it cries wolf."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from nightly.suite import planted

needs_sb3 = pytest.mark.skipif(not find_spec("sb3_contrib"), reason="needs the sb3 extra")

NAMED = 0.8  # the least share of the faults

# The blind faults that no check catches. docs/findings.md says why.
STILL_MISSED = {
    "bernoulli-mode-thresholds-logits",
    "evaluate-clears-every-envs-return",
    "framestack-terminal-stack-misaligned",
    "images-scaled-despite-setting",
    "load-overrides-lose-to-saved-values",
    "monitor-keeps-rewards-after-early-reset",
    "ppo-kl-stop-ends-only-the-epoch",
    "predict-values-uses-actor-extractor",
    "recurrent-dict-critic-cell-is-hidden",
    "resume-flags-episode-start",
    "vecnormalize-reward-stats-move-when-frozen",
}


def in_a_fresh_folder(function):
    with tempfile.TemporaryDirectory() as folder:
        return function(Path(folder))


@needs_sb3
def test_detection_rate(smoke, note):
    """Each fault of nightly/suite/faults, against the checks that it names."""
    faults, missed, misnamed = planted.FAULTS[: 1 if smoke else None], [], []
    for fault in faults:
        results = in_a_fresh_folder(fault.results)
        if any(result.verdict != "fail" for result in results.values()):
            missed.append(fault.name)
        elif {cell: result.diagnosis for cell, result in results.items()} != fault.caught:
            misnamed.append(fault.name)
    note(faults=len(faults), missed=missed, misnamed=misnamed)
    assert missed == []
    assert len(faults) - len(missed) - len(misnamed) >= NAMED * len(faults)


@needs_sb3
def test_blind_faults(smoke, note):
    """Each fault of nightly/suite/blind_faults, against every check until one fails."""
    faults = planted.BLIND_FAULTS[: 0 if smoke else None]
    missed = [fault.name for fault in faults if not in_a_fresh_folder(fault.first_failure)]
    note(faults=len(faults), missed=missed)
    assert set(missed) <= STILL_MISSED


@needs_sb3
def test_reported_faults(smoke, note):
    """Each bug of nightly/suite/reported.toml that has been caught, against its cell."""
    faults = [fault for fault in planted.REPORTED_FAULTS[: 0 if smoke else None] if fault.caught]
    lost = [fault.name for fault in faults if in_a_fresh_folder(fault.result).verdict != "fail"]
    note(faults=len(faults), lost=lost)
    assert lost == []


def test_the_learned_checks_with_compile(out, smoke):
    """The quick subset, since each probe has a graph of its own to compile."""
    selection = "test_gae_formula" if smoke else "not audit_ and not recurrent"
    command = [sys.executable, "-m", "minirl", "check", planted.HERE / "compiled.py", "--quick"]
    assert subprocess.call([*command, "-k", selection, f"--json={out / 'compiled.json'}"]) == 0


@pytest.mark.parametrize(
    ("adapter", "seed"),
    [(name, seed) for name, runs in {"reference": 10, "sb3": 5}.items() for seed in range(runs)],
)
def test_no_false_alarm(adapter, seed, out, smoke, note):
    if smoke and seed:
        pytest.skip("the same command as for seed 0")
    report = out / f"conformance-{adapter}-{seed}.json"
    command = [
        sys.executable,
        "-m",
        "minirl",
        "check",
        adapter,
        f"--seed={seed}",
        f"--json={report}",
    ]
    command += ["-k", "test_reward[ppo]"] if smoke else []
    if adapter == "sb3":
        command += [f"--known={planted.HERE / 'sb3_known.txt'}"]
    assert subprocess.call(command) == 0
    results = json.loads(report.read_text(encoding="utf-8"))["results"]
    note(
        passed=sum(result["verdict"] == "pass" for result in results),
        of_them_after_a_miss=sum(r["verdict"] == "pass" and r["attempts"] > 1 for r in results),
    )

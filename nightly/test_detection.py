"""The suite's power: how many faults it catches and names, and how often it cries wolf."""

import json
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest

from minirl.nightly.provenance import code_fingerprint
from nightly.checking import check_on
from nightly.suite import mutants, naming, planted
from nightly.suite.measuring import answered, measure

needs_sb3 = pytest.mark.skipif(not find_spec("sb3_contrib"), reason="needs the sb3 extra")
weekly = pytest.mark.profile("weekly")

ONE_RIGHT_CAUSE, FALSE_NAME = 0.9, 0.02  # the least and the most share of the planted faults
# Their cells fail without a name, since the numbers are not quite those that the model predicts.
FAR_FROM_THEIR_SIGNATURES = {"actor-never-resets", "learner-never-resets"}
MUTANTS = 100  # of each library
FIRST_SEED = 500  # of the runs on correct libraries. Do not develop checks with these.


@pytest.fixture
def measured(out, request, note):
    """`measure`, with a folder of this job's own for this very code."""

    def run(function, faults):
        folder = out / request.node.originalname / code_fingerprint()
        note(reused=any(answered(fault, folder) for fault in faults))
        return measure(function, faults, folder)

    return run


@needs_sb3
@weekly
def test_detection_rate(measured, smoke, note):
    """Each fault of nightly/suite/faults, against the checks that it names."""
    faults = planted.FAULTS[: 1 if smoke else None]
    found = measured(naming.diagnoses_of, faults)
    missed = [name for name, diagnoses in found.items() if None in diagnoses.values()]
    misnamed = [f.name for f in faults if found[f.name] != f.expected and f.name not in missed]
    note(faults=len(faults), missed=missed, misnamed=misnamed)
    assert missed == []
    assert set(misnamed) <= FAR_FROM_THEIR_SIGNATURES


@needs_sb3
@weekly
def test_one_cause_for_one_fault(measured, smoke, note):
    """The same faults, each against its case's whole quick column too."""
    faults = [f for f in planted.FAULTS if not smoke or f.name == "alpha-twice-for-new-steps"]
    columns = measured(naming.column_of, faults)
    grades = {fault.name: naming.grade(fault, columns[fault.name]) for fault in faults}
    counts = Counter(grades.values())
    note(faults=len(faults), **{k: [n for n in grades if grades[n] == k] for k in naming.FLAWS})
    assert counts["missed"] == 0
    assert counts["right"] >= ONE_RIGHT_CAUSE * len(faults)
    assert counts["false name"] <= FALSE_NAME * len(faults)


@needs_sb3
@weekly
@pytest.mark.parametrize("adapter", mutants.FILES)
def test_mutants(adapter, measured, smoke, note):
    """Each must be caught, unless nightly/suite/survivors.toml says why it is not."""
    sample = mutants.sample(adapter, 1 if smoke else MUTANTS)
    assert len(sample) == (1 if smoke else MUTANTS)
    survivors = [name for name, cell in measured(mutants.catcher_of, sample).items() if not cell]
    note(mutants=len(sample), survivors=survivors)
    assert set(survivors) <= set(mutants.SURVIVORS)


@needs_sb3
@weekly
def test_blind_faults(measured, smoke, note):
    """Each fault of nightly/suite/blind_faults, against every check until one fails."""
    faults = planted.BLIND_FAULTS[: 0 if smoke else None]
    found = measured(naming.causes_of, faults)
    missed = [name for name, causes in found.items() if not causes]
    note(faults=len(faults), missed=missed, causes=found)
    assert missed == []


@needs_sb3
def test_reported_faults(tmp_path, smoke, note):
    """Each bug of nightly/suite/reported.toml, against its cell."""
    faults = planted.REPORTED_FAULTS[: 0 if smoke else None]
    lost = [f.name for f in faults if not planted.is_wrong(f.result(tmp_path / f.name))]
    note(faults=len(faults), lost=lost)
    assert lost == []


@weekly
def test_the_learned_checks_with_compile(out, smoke):
    """The quick subset, since each probe has a graph of its own to compile."""
    selection = "test_gae_formula" if smoke else "not recurrent"
    command = [sys.executable, "-m", "minirl", "check", planted.HERE / "compiled.py", "--quick"]
    command += ["--evidence=probe", "-k", selection, f"--json={out / 'compiled.json'}"]
    assert subprocess.call(command) == 0


def test_every_rule_by_both_kinds_of_evidence(out, smoke, note):
    """By default, a probe is skipped where the audit has settled its rule. Here none is."""
    check_on("cpu", ["-k", "test_gae_formula"] if smoke else [], out / "conformance", note)


@weekly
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
        f"--seed={FIRST_SEED + seed}",
        "--evidence=both",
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

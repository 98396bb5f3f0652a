"""The audit's power and its false alarms: each planted fault alone, and correct trainers."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import pytest

from nightly.audit import choices, correct, interfaces, planted, recordings, unread, unseen
from nightly.suite.measuring import measure

SEEDS = range(300, 320)


def failures(checks):
    """`checks` take a folder. -> why each one failed that did."""
    failed = {}
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(Path(folder))
            except AssertionError as error:
                failed[name] = str(error)
    return failed


def test_the_audit_names_each_fault(smoke, note):
    names = list(planted.FAULTS)[: 1 if smoke else None]
    checks = {n: lambda folder, n=n: planted.assert_caught(folder, [n], SEEDS[0]) for n in names}
    failed = failures(checks)
    note(faults=len(names), missed_or_misnamed=list(failed))
    assert not failed


def test_the_audit_names_faults_that_are_planted_together(smoke, note):
    groups = dict(list(recordings.PLANTED.items())[: 1 if smoke else None])
    failed = failures(groups)
    note(groups=len(groups), missed_or_misnamed=list(failed))
    assert not failed


@pytest.mark.profile("weekly")
def test_the_audit_on_unseen_bugs(tmp_path, smoke, note):
    """None may pass, unless nightly/audit/survivors.toml says why it does."""
    bugs = [*unseen.blind_faults(), *unseen.mutants(0 if smoke else 100)][: 1 if smoke else None]
    reports = measure(unseen.Bug.audit, bugs, tmp_path)
    passed = [name for name, report in reports.items() if report["exit_code"] == 0]
    note(bugs=len(bugs), caught=sum(r["exit_code"] == 1 for r in reports.values()), passed=passed)
    assert set(passed) <= set(unseen.SURVIVORS)


def test_the_audit_says_what_it_cannot_read(smoke, note):
    checks = dict(list(unread.CHECKS.items())[: 1 if smoke else None])
    failed = failures(checks)
    note(trainers=len(checks), alarms_or_misreadings=list(failed))
    assert not failed


def test_the_audit_fails_no_choice(smoke, note):
    trainers = list((choices.CHOICES | interfaces.INTERFACES).items())[: 1 if smoke else None]
    failed = failures({n: lambda folder, c=c: c.check(folder, SEEDS[0]) for n, c in trainers})
    note(trainers=len(trainers), alarms_or_misreadings=list(failed))
    assert not failed


@pytest.mark.profile("weekly")
@pytest.mark.parametrize("name", correct.LIBRARIES)
def test_the_audit_raises_no_false_alarm(name, smoke, note):
    trainer, seeds = correct.LIBRARIES[name], SEEDS[: 1 if smoke else None]
    failed = failures({seed: lambda folder, s=seed: trainer.check(folder, s) for seed in seeds})
    note(seeds=len(seeds), alarms_or_misreadings=list(failed))
    assert not failed


@pytest.mark.profile("weekly")
@pytest.mark.parametrize("algorithm", ["ppo", "appo", "dqn"])
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "combined"])
def test_the_audit_reads_each_feature(algorithm, alone, smoke, note):
    trainers = {
        name: trainer
        for name, trainer in correct.COMBINATIONS.items()
        if trainer.algorithm == algorithm and (len(trainer.features) <= 1) == alone
    }
    runs = list(product(trainers, SEEDS[: 20 if alone else 3]))[: 1 if smoke else None]
    failed = failures({f"{n} {s}": partial(trainers[n].check, seed=s) for n, s in runs})
    note(runs=len(runs), alarms_or_misreadings=list(failed))
    assert not failed

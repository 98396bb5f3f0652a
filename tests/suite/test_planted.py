"""Every check has a planted fault. A sample of them runs here, and nightly/ runs them all."""

from importlib.metadata import version

import pytest

from minirl.rules import faults
from minirl.testing.checks import all_checks
from nightly.audit.planted import FAULTS as AUDIT_FAULTS
from nightly.suite.planted import BLIND_FAULTS, CELLS, CHECKS, FAULTS, REPORTED_FAULTS, SB3_RELEASE


def test_every_check_has_a_planted_fault():
    covered = {CHECKS[name][0].name for fault in FAULTS for name in fault.caught}
    assert covered == {check.name for check in all_checks()}


def test_every_fault_of_the_records_is_planted():
    probed = {diagnosis for fault in FAULTS for diagnosis in fault.expected.values()}
    audited = {name for fault in AUDIT_FAULTS.values() for name, _ in fault.fails.values()}
    assert probed | audited >= {fault.name for fault in vars(faults).values()}


def test_planted_faults_name_cells_that_exist():
    named = [name for fault in FAULTS for name in fault.own_cells]
    assert {*named, *(fault.cell for fault in REPORTED_FAULTS)} <= CELLS.keys()


@pytest.mark.parametrize("package", ["minirl", "stable_baselines3", "sb3_contrib"])
def test_every_patch_applies(package):
    if package != "minirl" and version(package) != SB3_RELEASE:
        pytest.skip(f"the patches quote the source of {SB3_RELEASE}")
    for fault in FAULTS + BLIND_FAULTS + REPORTED_FAULTS:
        if fault.package == package:
            assert compile(fault.patched_source(), fault.file, "exec")


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault.ci], ids=str)
def test_fault_is_caught_and_named(fault, tmp_path):
    found = {cell: (r.verdict, r.diagnosis) for cell, r in fault.results(tmp_path).items()}
    assert found == {cell: ("fail", diagnosis) for cell, diagnosis in fault.expected.items()}


@pytest.mark.nightly
def test_episode_starts_that_are_off_by_one_give_one_cause(tmp_path):
    """The audit's formulas and its histories both go wrong."""
    fault = next(each for each in FAULTS if each.name == "recurrent-episode-starts-a-step-early")
    rules = "ordinary_target", "termination", "memory_history", "reward"
    with fault.run(tmp_path, [CELLS[f"{rule}[ppo-recurrent]"] for rule in rules]) as run:
        run.finish()
        [cause] = run.report().problems
    assert cause.first.diagnosis == faults.CUT_OFF.name
    assert "memory_history" in {result.rule for result in cause.consequences}


def test_a_cell_that_fails_without_the_fault_is_no_catch(tmp_path):
    fault = next(fault for fault in FAULTS if fault.adapter == "sb3")
    with pytest.raises(AssertionError, match="fails on sb3 without"):
        fault.rule_out_false_alarm(tmp_path, "shifted_discrete_actions[ppo]")

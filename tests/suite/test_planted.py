"""Every check has a planted fault. A sample of them runs here, and nightly/ runs them all."""

from importlib.metadata import version

import pytest

from minirl.testing.checks import all_checks
from minirl.testing.verdicts import UNNAMED
from nightly.suite.planted import BLIND_FAULTS, CELLS, FAULTS, REPORTED_FAULTS, SB3_RELEASE
from tests.suite.running import minirl_check


def test_every_check_has_a_planted_fault():
    covered = {CELLS[cell][0].name for fault in FAULTS for cell in fault.caught}
    assert covered >= {check.name for check in all_checks() if not check.exact}  # see tests/audit


def test_every_diagnosis_has_a_planted_fault():
    caught = [each for fault in FAULTS for each in fault.caught.items()]
    planted = {diagnosis for cell, diagnosis in caught if not CELLS[cell][0].exact}
    assert planted - {UNNAMED} == {fault.name for check in all_checks() for fault in check.faults}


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
    assert found == {cell: ("fail", diagnosis) for cell, diagnosis in fault.caught.items()}


def test_sb3_without_its_time_limit_bootstrap_is_diagnosed_in_the_terminal(tmp_path):
    fault = next(fault for fault in FAULTS if fault.name == "no-time-limit-bootstrap")
    site = fault.plant(tmp_path / "site")
    outcome = minirl_check(tmp_path, "sb3", "-k", "test_truncation[ppo]", site=site)
    assert outcome.code == 1
    assert "diagnosis    truncation treated as termination" in outcome.output


def test_a_cell_that_fails_without_the_fault_is_no_catch(tmp_path):
    fault = next(fault for fault in FAULTS if fault.adapter == "sb3")
    with pytest.raises(AssertionError, match="fails on sb3 without"):
        fault.rule_out_false_alarm(tmp_path, "shifted_discrete_actions[ppo]")

"""What it takes for a probe to earn a name."""

import ast
import inspect

import pytest

from minirl import MinirlWarning
from minirl.rules import faults
from minirl.testing.judge import Judge
from minirl.testing.suites import suite_path
from minirl.testing.verdicts import Miss


@pytest.fixture
def judge():
    judge = Judge()
    judge.findings = []
    return judge


def names_in(miss):
    return list(miss.value.finding.faults)


def test_a_signature_is_not_made_from_the_observation(judge):
    value = float("0.25")
    observed = {"V": value}
    for signature in observed, {"V": min(value, 0.6)}:
        with pytest.warns(MinirlWarning, match="observation itself"), pytest.raises(Miss) as miss:
            judge.expect(observed, {"V": 1}, 0.1, {faults.CUT_OFF: signature})
        assert names_in(miss) == []
    with pytest.raises(Miss) as miss:
        judge.expect(observed, {"V": 1}, 0.1, {faults.CUT_OFF: [{"V": 2}, {"V": 0.25}]})
    assert names_in(miss) == [faults.CUT_OFF]


@pytest.mark.parametrize("empty", ["first", "second"])
def test_a_mean_of_no_steps_is_a_miss(judge, empty):
    expected = {"first": 1.0, "second": 1.0}
    with pytest.raises(Miss):
        judge.expect(expected | {empty: float("nan")}, expected, 0.1)


@pytest.mark.parametrize("final", [False, True])
def test_a_breach_that_may_be_luck_has_no_name(judge, final):
    with pytest.raises(Miss) as miss:
        judge.require(False, "", "", faults.CUT_OFF, final=final)
    assert names_in(miss) == [faults.CUT_OFF] * final


@pytest.mark.parametrize("control_passes", [False, True])
def test_a_miss_is_blamed_only_if_its_control_passes(judge, control_passes):
    def control():
        judge.require(control_passes, "", "in the control")

    with pytest.raises(Miss) as miss, judge.blaming(faults.CUT_OFF, control):
        judge.require(False, "", "in the experiment")
    assert names_in(miss) == [faults.CUT_OFF] * control_passes
    assert miss.value.finding.observed == "in the experiment"


def test_a_control_must_judge_something(judge):
    with pytest.raises(AssertionError), judge.blaming(faults.CUT_OFF, lambda: None):
        judge.require(False, "", "")


def test_no_check_gives_a_fault_to_a_breach_that_may_be_luck():
    takes = inspect.signature(Judge.require)
    for path in suite_path("conformance").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "require":
                given = takes.bind_partial(
                    None, *node.args, **{k.arg: k for k in node.keywords}
                ).arguments
                assert not {"fault", "final"} <= given.keys(), f"{path.name}:{node.lineno}"

"""From failed cells to causes, and what it takes to earn a name."""

import ast
import inspect

import pytest

from minirl import MinirlWarning
from minirl.testing.causes import causes, trace
from minirl.testing.checks import all_checks
from minirl.testing.faults import NO_FUTURE
from minirl.testing.foundations import TABLE, rests_on
from minirl.testing.judge import Judge
from minirl.testing.suites import suite_path
from minirl.testing.verdicts import Miss, Result


def cell(name, fault=None, verdict="fail", **others):
    check, case = name.rstrip("]").split("[")
    named = dict(faults=[fault], fix="mend it") if fault else {}
    diagnosis = fault or "no known fault matches"
    return Result(check, case, verdict, "", "1", "2", diagnosis=diagnosis, **named, **others)


def passed(name):
    return cell(name, verdict="pass")


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        pytest.param(
            [
                cell("audit_memory_history[ppo-recurrent]", "off by one"),
                cell("stored_state[ppo-recurrent]", "blank state"),
                cell("padding[ppo-recurrent]", "padding"),
            ],
            {"off by one": 3},
            id="one bug, one name",
        ),
        pytest.param(
            [cell("truncation[ppo]", "time limit"), cell("save_and_load[ppo]", "weights")],
            {"time limit": 1, "weights": 1},
            id="two bugs",
        ),
        pytest.param(
            [cell("audit_real_rows[ppo]", "a"), passed("reward[ppo]"), passed("termination[ppo]"),
             passed("autoreset[ppo]"), passed("every_env_counts[ppo]"),
             cell("observes_dict[ppo]", "b")],
            {"a": 1, "b": 1},
            id="a foundation that passes shields",
        ),
        pytest.param(
            [cell("reward[ppo]", "a"), cell("discount[dqn]", "b")],
            {"a": 1, "b": 1},
            id="another algorithm",
        ),
        pytest.param(
            [cell("reward[ppo]", "a"), cell("padding[ppo-recurrent]", "b")],
            {"a": 2},
            id="a plainer case stands in",
        ),
        pytest.param(
            [cell("reward[ppo]"), cell("termination[ppo]", "a"), cell("autoreset[ppo]")],
            {"a": 3},
            id="of checks that rest on each other, the named one",
        ),
        pytest.param(
            [cell("truncation[ppo]", "a"), cell("n_step_formula[dqn]", "a")],
            {"a": 2},
            id="one name in two algorithms",
        ),
        pytest.param(
            [cell("reward[ppo]", "a", "known"), cell("discount[ppo]", "b")],
            {"a": 2},
            id="what rests on a known failure",
        ),
        pytest.param([cell("reward[ppo]", "a", "known")], {}, id="a known failure alone"),
    ],
)  # fmt: skip
def test_causes(results, expected):
    traced = trace(results)
    assert {cause.first.diagnosis: len(cause.cells) for cause in causes(traced)} == expected
    assert not any(result.faults or result.fix for result in traced if result.follows_from)


def test_the_worst_cause_comes_first():
    results = [
        cell("reward[dqn]"),
        cell("reward[appo]", "named"),
        cell("reward[ppo]", "x", "crash"),
    ]
    assert [c.first.case for c in causes(trace(results))] == ["ppo", "appo", "dqn"]


def test_every_check_says_what_it_rests_on():
    names = {check.name for check in all_checks()}
    patterns = [key[:-1] for key in TABLE["checks"] if key.endswith("*")]
    assert {key for key in TABLE["checks"] if not key.endswith("*")} <= names
    assert [n for n in names - set(TABLE["checks"]) if not n.startswith(tuple(patterns))] == []
    assert {below for name in names for below in rests_on(name)} <= names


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
            judge.expect(observed, {"V": 1}, 0.1, {NO_FUTURE: signature})
        assert names_in(miss) == []
    with pytest.raises(Miss) as miss:
        judge.expect(observed, {"V": 1}, 0.1, {NO_FUTURE: [{"V": 2}, {"V": 0.25}]})
    assert names_in(miss) == [NO_FUTURE]


@pytest.mark.parametrize("empty", ["first", "second"])
def test_a_mean_of_no_steps_is_a_miss(judge, empty):
    expected = {"first": 1.0, "second": 1.0}
    with pytest.raises(Miss):
        judge.expect(expected | {empty: float("nan")}, expected, 0.1)


@pytest.mark.parametrize("final", [False, True])
def test_a_breach_that_may_be_luck_has_no_name(judge, final):
    with pytest.raises(Miss) as miss:
        judge.require(False, "", "", NO_FUTURE, final=final)
    assert names_in(miss) == [NO_FUTURE] * final


@pytest.mark.parametrize("control_passes", [False, True])
def test_a_miss_is_blamed_only_if_its_control_passes(judge, control_passes):
    def control():
        judge.require(control_passes, "", "in the control")

    with pytest.raises(Miss) as miss, judge.blaming(NO_FUTURE, control):
        judge.require(False, "", "in the experiment")
    assert names_in(miss) == [NO_FUTURE] * control_passes
    assert miss.value.finding.observed == "in the experiment"


def test_a_control_must_judge_something(judge):
    with pytest.raises(AssertionError), judge.blaming(NO_FUTURE, lambda: None):
        judge.require(False, "", "")


def test_no_check_gives_a_fault_to_a_breach_that_may_be_luck():
    takes = inspect.signature(Judge.require)
    for path in suite_path("conformance").glob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "require":
                given = takes.bind_partial(
                    None, *node.args, **{k.arg: k for k in node.keywords}
                ).arguments
                assert not {"fault", "final"} <= given.keys(), f"{path.name}:{node.lineno}"

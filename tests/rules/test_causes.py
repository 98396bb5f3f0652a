"""From failed cells to their causes."""

import pytest

from minirl.rules import Result, faults
from minirl.rules.causes import causes, trace


def cell(name, fault=None, verdict="fail", evidence="probe"):
    rule, case = name.rstrip("]").split("[")
    named = dict(faults=[fault], fix="fix it") if fault else {}
    diagnosis = fault or "no known fault matches"
    return Result(rule, verdict, "1", "2", diagnosis, case=case, evidence=evidence, **named)


def audited(name, fault):
    return cell(name, fault, evidence="audit")


def passed(name):
    return cell(name, verdict="pass")


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        pytest.param(
            [
                audited("memory_history[ppo-recurrent]", "off by one"),
                cell("stored_state[ppo-recurrent]", "blank state"),
                cell("padding[ppo-recurrent]", "padding"),
            ],
            {"off by one": 3},
            id="one bug, one name",
        ),
        pytest.param(
            [cell("time_limit[ppo]", "time limit"), cell("save_and_load[ppo]", "weights")],
            {"time limit": 1, "weights": 1},
            id="two bugs",
        ),
        pytest.param(
            [audited("value_loss[ppo]", "a"), passed("reward[ppo]"), passed("termination[ppo]"),
             passed("real_rows[ppo]"), passed("every_env_counts[ppo]"),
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
            [cell("reward[ppo]"), cell("termination[ppo]", "a"), cell("real_rows[ppo]")],
            {"a": 3},
            id="of checks that rest on each other, the named one",
        ),
        pytest.param(
            [cell("time_limit[ppo]", "a"), cell("n_step_formula[dqn]", "a")],
            {"a": 2},
            id="one name in two algorithms",
        ),
        pytest.param(
            [cell("reward[ppo]", "a", "known"), cell("discount[ppo]", "b")],
            {"follows from reward[ppo]": 1},
            id="what rests on a known failure is not accepted with it",
        ),
        pytest.param([cell("reward[ppo]", "a", "known")], {}, id="a known failure alone"),
        pytest.param(
            [audited("real_rows[ppo]", "a"), audited("time_limit[ppo]", "b")],
            {"a": 1, "b": 1},
            id="two formulas",
        ),
        pytest.param(
            [audited("ordinary_target[ppo]", faults.CUT_OFF.name), audited("termination[ppo]", "b"),
             audited("memory_history[ppo-recurrent]", faults.OTHER_EPISODE.name)],
            {faults.CUT_OFF.name: 3},
            id="episode starts that are off by one",
        ),
        pytest.param(
            [audited("ordinary_target[dqn]", "a"), audited("memory_history[dqn]", "b")],
            {"a": 1, "b": 1},
            id="a wrong target and a wrong memory",
        ),
    ],
)  # fmt: skip
def test_causes(results, expected):
    traced = trace(results)
    assert {cause.first.diagnosis: len(cause.results) for cause in causes(traced)} == expected
    probed = [result for result in traced if result.follows_from and result.evidence == "probe"]
    assert not any(result.faults or result.fix for result in probed)


def test_the_worst_cause_comes_first():
    results = [
        cell("reward[dqn]"),
        cell("reward[appo]", "named"),
        cell("reward[ppo]", "x", "crash"),
    ]
    assert [c.first.case for c in causes(trace(results))] == ["ppo", "appo", "dqn"]

"""The solver against answers found by other means, and the probes' power to tell faults apart."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirl.rules import RULES
from minirl.testing import Case
from minirl.testing import signatures as models
from minirl.testing.checks import all_checks
from minirl.testing.lab import planned_task
from minirl.testing.mdp import Mdp, Move, cut, finish, go
from minirl.testing.signatures import distance, right_values, signatures

PPO, DQN = Case("ppo"), Case("dqn")
VALUE_CHECKS = [check for check in all_checks() if check.values]


def signature(mdp, task, fault):
    return list(signatures(mdp, task, (fault,))[fault].values())


@pytest.mark.parametrize("case", [PPO, Case("appo"), DQN, Case("dqn", n_step=3)], ids=str)
def test_signatures_of_a_one_step_cut(case):
    mdp = Mdp({"A": [cut("B")], "B": [cut("B", 1)]}, starts=["A", "B"])
    task = planned_task(case, mdp, gamma=0.9)
    assert list(right_values(mdp, task).values()) == pytest.approx([9, 10])
    assert signature(mdp, task, models.TRUNCATION_AS_TERMINATION) == pytest.approx([0, 1])
    assert signature(mdp, task, models.TRUNCATION_INTO_NEXT_EPISODE) == pytest.approx([4.5, 5.5])
    assert signature(mdp, task, models.TRUNCATION_FROM_PREVIOUS) == pytest.approx([0, 10])


@pytest.mark.parametrize(("lam", "value"), [(0, 2 / 3), (1, 3 / 4)])
def test_signature_of_reset_rows(lam, value):
    """Half the rows pay 1 and end. The rest lead to them: V = (1 + gamma * [V or 1]) / 2."""
    mdp = Mdp({"A": [finish(1, to="A")]}, starts=["A"])
    task = planned_task(PPO, mdp, gamma=0.5, gae_lambda=lam)
    assert signature(mdp, task, models.RESET_ROWS_TRAINED) == pytest.approx([value])


@pytest.mark.parametrize("lam", [0, 0.3, 1])
def test_aliased_states_pass_on_gamma_lambda_of_a_reward(lam):
    mdp = Mdp(
        {"A": [go("X/up")], "X/up": [finish(1)], "B": [go("X/down")], "X/down": [finish(-1)]},
        starts=["A", "B"],
    )
    values = right_values(mdp, planned_task(PPO, mdp, gamma=0.8, gae_lambda=lam))
    assert (values["V(A)"], values["V(X/up)"]) == pytest.approx((0.8 * lam, 0))
    remembering = planned_task(Case("ppo", recurrent=True), mdp, gamma=0.8, gae_lambda=lam)
    assert right_values(mdp, remembering)["V(A)"] == pytest.approx(0.8)


def test_a_window_that_runs_past_a_cut_takes_the_next_episodes_rewards():
    """Q(A) = 1 + (0 + Q(B) / 2) / 2 in place of 1 + Q(A) / 2, and Q(B) = (1 + Q(A) / 2) / 2."""
    mdp = Mdp({"A": [cut("A", 1, restart="B")], "B": [cut("B", restart="A")]}, starts=["A", "B"])
    task = planned_task(Case("dqn", n_step=2), mdp, gamma=0.5)
    assert signature(mdp, task, models.WINDOW_CROSSES_TRUNCATION) == pytest.approx([1.2, 0.8])


def test_a_fault_that_diverges_has_no_signature():
    mdp = Mdp({"A": [go("A", 1)]}, starts=["A"])
    assert signatures(mdp, planned_task(DQN, mdp), (models.NO_DISCOUNT,)) == {}


STATES = "ABC"
MOVES = st.tuples(st.sampled_from(STATES), st.floats(-2, 2), st.booleans(), st.booleans())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(MOVES, min_size=6, max_size=6), st.floats(0, 1))
def test_right_values_solve_the_bellman_equations(moves, lam):
    """Without aliasing, lambda and truncations make no difference."""
    # An episode that never ends would hide the other states, so every action may also stop it.
    table = dict(zip([(s, a) for s in STATES for a in (0, 1)], moves, strict=True))
    mdp = Mdp(
        {
            s: [*(Move(*table[s, a], action=a) for a in (0, 1)), finish(0)]  # each has chance 1/2
            for s in STATES
        },
        starts=list(STATES),
    )
    rewards, goes_to = np.zeros((3, 2)), np.zeros((3, 2, 3))
    for (state, action), (to, reward, terminated, _) in table.items():
        rewards[STATES.index(state), action] = reward / 2
        goes_to[STATES.index(state), action, STATES.index(to)] = (not terminated) / 2

    of_random_play = np.linalg.solve(np.eye(3) - 0.7 * goes_to.mean(1), rewards.mean(1))
    solved = right_values(mdp, planned_task(PPO, mdp, gamma=0.7, gae_lambda=lam))
    assert list(solved.values()) == pytest.approx(of_random_play, abs=1e-4)

    q = np.array([*right_values(mdp, planned_task(DQN, mdp, gamma=0.7)).values()]).reshape(3, 2)
    assert q == pytest.approx(rewards + 0.7 * goes_to @ q.max(1), abs=1e-6)


@pytest.mark.parametrize("check", VALUE_CHECKS, ids=lambda check: check.name)
def test_signatures_lie_three_tolerances_apart(check):
    """From the right answer always, and from each other in some case, to be named alone."""
    values, named_alone = check.values, set()
    for case in check.cases:
        task = planned_task(case, values.probe, **values.settings)
        known = signatures(values.probe, task, values.models)
        assert known, f"no fault of {check.name} changes anything for {case}"
        right = right_values(values.probe, task)
        assert max(map(abs, right.values())) >= 3 * values.within, "an untrained critic passes"
        for fault, wrong in known.items():
            assert distance(wrong, right) >= 3 * values.within, (case, fault.fault.name)
        pairs = combinations(known, 2)
        close = [(a, b) for a, b in pairs if distance(known[a], known[b]) < 3 * values.within]
        named_alone |= known.keys() - {fault for pair in close for fault in pair}
    assert {model.fault for model in values.models} <= set(RULES[check.rule].faults)
    assert named_alone == set(values.models)

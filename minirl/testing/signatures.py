"""The faults that the solver can play out on any tabular probe, and what each one reads there."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from minirl.rules import Fault, Readings, faults
from minirl.testing.mdp import Mdp
from minirl.testing.protocol import Task
from minirl.testing.solver import Learner, solve


class Model(NamedTuple):
    """One way to have a fault."""

    fault: Fault
    change: Callable[[Learner], Learner]


MODELS: list[Model] = []


def _model(fault: Fault, **changes: Any) -> Model:
    """A change is a field's new value, or a function from the right learner to that value."""

    def change(right: Learner) -> Learner:
        new: Any = {name: x(right) if callable(x) else x for name, x in changes.items()}
        return replace(right, **new)

    MODELS.append(Model(fault, change))
    return MODELS[-1]


STATES_POOLED = _model(faults.STATES_POOLED, pools_states=True)
REWARDS_CLIPPED = _model(faults.REWARDS_CLIPPED, reward_limit=1.0)
REWARDS_CENTRED = _model(faults.REWARDS_CENTRED, centres_rewards=True)
NO_DISCOUNT = _model(faults.NO_DISCOUNT, gamma=0.99)
DISCOUNTED_TWICE = _model(faults.DISCOUNTED_TWICE, gamma=lambda right: right.gamma**2)
NO_FUTURE = _model(faults.CUT_OFF, gamma=0.0)
TERMINATION_IGNORED = _model(faults.PAST_TERMINATION, at_termination="next", at_both="next")
TERMINATION_INTO_NEXT_EPISODE = _model(faults.NEXT_EPISODE, at_termination="reset", at_both="reset")
TRUNCATION_OVERRIDES_TERMINATION = _model(faults.TRUNCATION_OVERRIDES_TERMINATION, at_both="next")
TRUNCATION_AS_TERMINATION = _model(faults.TRUNCATION_AS_TERMINATION, at_truncation="nothing")
TRUNCATION_INTO_NEXT_EPISODE = _model(faults.NEXT_EPISODE, at_truncation="reset")
TRUNCATION_FROM_PREVIOUS = _model(faults.OWN_OBSERVATION, at_truncation="previous")
TRUNCATION_WITH_BLANK_MEMORY = _model(faults.FORGETFUL_BOOTSTRAP, at_truncation="blank")
ROLLOUT_END_AS_TERMINATION = _model(
    faults.ROLLOUT_END_AS_TERMINATION, within_episode="nothing", n=1
)
STALE_BOOTSTRAP = _model(faults.OWN_OBSERVATION, within_episode="previous", n=1)
RESET_ROWS_TRAINED = _model(faults.RESET_ROW, trains_reset_rows=True)
TRACE_CROSSES_TRUNCATION = _model(faults.SUM_RUNS_ON, trace_outlives=("truncation",))
TRACE_CROSSES_EPISODES = _model(faults.SUM_RUNS_ON, trace_outlives=("termination", "truncation"))
WINDOW_CROSSES_TRUNCATION = _model(faults.SUM_RUNS_ON, trace_outlives=("truncation",))
FULL_TRACE = _model(faults.FULL_TRACE, lam=1.0)
ONE_STEP_TARGETS = _model(faults.ONE_STEP_TARGETS, n=1)
TRACE_UNDISCOUNTED = _model(faults.TRACE_UNDISCOUNTED, lam=lambda right: right.lam / right.gamma)
WINDOW_TOO_SHORT = _model(faults.WINDOW_TOO_SHORT, n=lambda right: max(1, right.n - 1))
WINDOW_TOO_LONG = _model(faults.WINDOW_TOO_LONG, n=lambda right: right.n + 1)
WINDOW_BOOTSTRAP_DISCOUNTED_ONCE = _model(
    faults.WINDOW_BOOTSTRAP_DISCOUNTED_ONCE, bootstrap_power="one"
)
SHORT_WINDOW_FULLY_DISCOUNTED = _model(faults.LONG_DISCOUNT, bootstrap_power="n")
WINDOW_KEEPS_FIRST_FLAG = _model(faults.WINDOW_KEEPS_FIRST_FLAG, sees_later_terminations=False)
WINDOW_REWARDS_UNDISCOUNTED = _model(faults.WINDOW_REWARDS_UNDISCOUNTED, discounts_rewards=False)
MEAN_BACKUP = _model(faults.NOT_THE_BEST, backup="mean")
MIN_BACKUP = _model(faults.NOT_THE_BEST, backup="min")
UNMASKED_BOOTSTRAP = _model(faults.BOOTSTRAP_MASK, masks_bootstrap=False)
NO_MEMORY = _model(faults.NO_MEMORY, memory=False)
MEMORY_OUTLIVES_EPISODES = _model(
    faults.OTHER_EPISODE, memory_outlives=("termination", "truncation")
)
MEMORY_OUTLIVES_TRUNCATION = _model(faults.OTHER_EPISODE, memory_outlives=("truncation",))


def right_values(mdp: Mdp, task: Task) -> Readings:
    """What a correct learner reads on this probe."""
    readings = _read(mdp, task, Learner.of(task))
    assert readings is not None, "A probe must have an answer."
    return readings


def signatures(mdp: Mdp, task: Task, models: Iterable[Model]) -> dict[Model, Readings]:
    """What a learner with each fault reads. Faults that change nothing or diverge are left out."""
    right = right_values(mdp, task)
    found = {model: _read(mdp, task, model.change(Learner.of(task))) for model in models}
    return {m: wrong for m, wrong in found.items() if wrong and distance(wrong, right) > 1e-6}


def distance(first: Readings, second: Readings) -> float:
    """The largest difference between readings of the same name. It is NaN if any is."""
    return float(np.max([abs(first[name] - second[name]) for name in second]))


def labels(mdp: Mdp, task: Task) -> dict[str, tuple[str, list[int]]]:
    """Each reading's name, with the state and the actions whose values it averages."""
    named = {}
    for state in mdp.reads or mdp.states:
        legal = mdp.legal(state)
        if task.case.algorithm != "dqn":
            named[f"V({state})"] = state, legal
        elif all(move.action is None for move in mdp.states[state]):
            named[f"Q({state})"] = state, legal
        else:
            named |= {f"Q({state}, {action})": (state, [action]) for action in legal}
    return named


def _read(mdp: Mdp, task: Task, learner: Learner) -> Readings | None:
    table = solve(mdp, learner)
    if table is None:
        return None
    return {
        name: fmean(table[state, action] for action in actions)
        for name, (state, actions) in labels(mdp, task).items()
    }

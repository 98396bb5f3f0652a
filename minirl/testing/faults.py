"""Known faults. Those listed here are ones that the solver can play out on any tabular probe.

A fault that only one check can see is defined beside that check.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from minirl.testing.mdp import Mdp
from minirl.testing.protocol import Task
from minirl.testing.solver import Rule, solve

Readings = Mapping[str, float]  # named numbers, such as {"V(A)": 1.0}


@dataclass(frozen=True)
class Fault:
    """A diagnosis: what is wrong, and what to change."""

    name: str
    fix: str


# For each fault that the solver knows: how it changes the right rule.
MODELS: dict[Fault, Callable[[Rule], Rule]] = {}


def _modelled(name: str, fix: str, **changes: Any) -> Fault:
    """A change is a field's new value, or a function from the right rule to that value."""
    fault = Fault(name, fix)
    MODELS[fault] = lambda rule: replace(
        rule, **{field: new(rule) if callable(new) else new for field, new in changes.items()}
    )
    return fault


STATES_POOLED = _modelled(
    "every value pulled to the batch mean",
    "Look for a [B] minus [B, 1] broadcast in the loss, or observations that never reach the "
    "network or are shuffled apart from their targets.",
    pools_states=True,
)
REWARDS_CLIPPED = _modelled(
    "rewards clipped to [-1, 1]",
    "Clip rewards only when asked to.",
    reward_limit=1.0,
)
REWARDS_CENTRED = _modelled(
    "rewards shifted by their mean",
    "Only divide rewards. Subtracting a constant changes what ending an episode is worth.",
    centres_rewards=True,
)
NO_DISCOUNT = _modelled(
    "discount not applied",
    "Multiply the next value by the gamma that was asked for, not by 1 or a default.",
    gamma=0.99,
)
DISCOUNTED_TWICE = _modelled(
    "discount applied twice",
    "Each step should cost one factor of gamma.",
    gamma=lambda rule: rule.gamma**2,
)
NO_FUTURE = _modelled(
    "future rewards never reach earlier states",
    "Check that the done flag is neither inverted nor a step early, and that targets include the "
    "next value.",
    gamma=0.0,
)
TERMINATION_IGNORED = _modelled(
    "bootstrapped past a termination",
    "Multiply the next value by (1 - terminated).",
    at_termination="next",
    at_both="next",
)
TERMINATION_INTO_NEXT_EPISODE = _modelled(
    "bootstrapped from the next episode after a termination",
    "Multiply the next value by (1 - terminated), using the flag of this step.",
    at_termination="reset",
    at_both="reset",
)
TRUNCATION_OVERRIDES_TERMINATION = _modelled(
    "a termination at the time limit treated as a truncation",
    "When both flags are set the task is over: bootstrap only if `truncated and not terminated`.",
    at_both="next",
)
TRUNCATION_AS_TERMINATION = _modelled(
    "truncation treated as termination",
    "A time limit does not end the task. Where `truncated` is set, bootstrap from the value of the "
    "final observation; only `terminated` makes the future worth zero.",
    at_truncation="nothing",
)
TRUNCATION_INTO_NEXT_EPISODE = _modelled(
    "truncation bootstrapped from the next episode's first observation",
    "Autoreset has replaced the final observation. Keep the true one and bootstrap from that.",
    at_truncation="reset",
)
TRUNCATION_FROM_PREVIOUS = _modelled(
    "truncation bootstrapped from the observation before the step",
    "Bootstrap from the observation that the last step led to, not the one it started from.",
    at_truncation="previous",
)
TRUNCATION_WITH_BLANK_MEMORY = _modelled(
    "truncation bootstrapped with a blank recurrent state",
    "Value the final observation with the state that the episode had reached, before any reset.",
    at_truncation="blank",
)
ROLLOUT_END_AS_TERMINATION = _modelled(
    "the end of a rollout treated as termination",
    "Close each rollout with the value of the observation after its last step.",
    within_episode="nothing",
    n=1,
)
STALE_BOOTSTRAP = _modelled(
    "bootstrapped from the step's own observation",
    "The value that closes a target is one step out of place: use the next observation's.",
    within_episode="previous",
    n=1,
)
RESET_ROWS_TRAINED = _modelled(
    "autoreset rows trained on",
    "With next-step autoreset, the step after an episode's end ignores its action and pays 0. Keep "
    "it out of the loss and the replay buffer.",
    trains_reset_rows=True,
)
TRACE_CROSSES_TRUNCATION = _modelled(
    "return runs on into the next episode after a truncation",
    "Stop the recursion at `terminated or truncated`. Only the bootstrap tells the two apart.",
    trace_outlives=("truncation",),
)
TRACE_CROSSES_EPISODES = _modelled(
    "return runs on into the next episode",
    "Multiply the carried advantage by (1 - done), as well as the next value.",
    trace_outlives=("termination", "truncation"),
)
WINDOW_CROSSES_TRUNCATION = _modelled(
    "n-step window runs past a truncation",
    "End the window at `terminated or truncated`, and bootstrap from the final observation.",
    trace_outlives=("truncation",),
)
FULL_TRACE = _modelled(
    "lambda ignored: targets are whole returns",
    "The carried advantage decays by gamma * lambda, with the lambda that was asked for.",
    lam=1.0,
)
ONE_STEP_TARGETS = _modelled(
    "targets look only one step ahead",
    "Carry later rewards into the target: value targets are advantages plus values, and an n-step "
    "target sums n rewards.",
    n=1,
)
TRACE_UNDISCOUNTED = _modelled(
    "the trace is not discounted",
    "The carried advantage decays by gamma * lambda, not by lambda alone.",
    lam=lambda rule: rule.lam / rule.gamma,
)
WINDOW_TOO_SHORT = _modelled(
    "n-step window one step short",
    "Sum n rewards, then bootstrap from the observation n steps on.",
    n=lambda rule: max(1, rule.n - 1),
)
WINDOW_TOO_LONG = _modelled(
    "n-step window one step long",
    "Sum n rewards, then bootstrap from the observation n steps on.",
    n=lambda rule: rule.n + 1,
)
WINDOW_BOOTSTRAP_DISCOUNTED_ONCE = _modelled(
    "n-step bootstrap discounted by gamma, not gamma^n",
    "Discount the bootstrap once for each reward in the window.",
    bootstrap_power="one",
)
SHORT_WINDOW_FULLY_DISCOUNTED = _modelled(
    "a window cut short still discounts its bootstrap by gamma^n",
    "A window of k < n rewards discounts its bootstrap by gamma^k.",
    bootstrap_power="n",
)
WINDOW_KEEPS_FIRST_FLAG = _modelled(
    "an n-step window has the done flag of its first step",
    "Take `terminated` from the window's last step, as well as the next observation.",
    sees_later_terminations=False,
)
WINDOW_REWARDS_UNDISCOUNTED = _modelled(
    "rewards within an n-step window not discounted",
    "Weight the k-th reward of the window by gamma^k.",
    discounts_rewards=False,
)
MEAN_BACKUP = _modelled(
    "Q target follows the behaviour policy, not the best action",
    "Bootstrap from the largest next Q-value, not from the mean or the action taken.",
    backup="mean",
)
MIN_BACKUP = _modelled(
    "Q target takes the worst action",
    "Bootstrap from the largest next Q-value.",
    backup="min",
)
UNMASKED_BOOTSTRAP = _modelled(
    "Q target maximises over illegal actions",
    "Store the next observation's mask, and apply it before the target's max or argmax.",
    masks_bootstrap=False,
)
NO_MEMORY = _modelled(
    "the network has no memory",
    "Pass the recurrent state from each step to the next, when acting and when learning.",
    memory=False,
)
MEMORY_OUTLIVES_EPISODES = _modelled(
    "recurrent state not reset between episodes",
    "Reset the state at every episode's first step, in the learner's unroll as in the actor.",
    memory_outlives=("termination", "truncation"),
)
MEMORY_OUTLIVES_TRUNCATION = _modelled(
    "recurrent state not reset after a truncation",
    "Reset the state after `terminated or truncated`.",
    memory_outlives=("truncation",),
)


def right_values(mdp: Mdp, task: Task) -> Readings:
    """What a correct learner reads on this probe."""
    readings = _read(mdp, task, Rule.of(task))
    assert readings is not None, "A probe must have an answer."
    return readings


def signatures(mdp: Mdp, task: Task, faults: tuple[Fault, ...]) -> dict[Fault, Readings]:
    """What a learner with each fault reads. Faults that change nothing or diverge are left out."""
    right = right_values(mdp, task)
    found = {f: _read(mdp, task, MODELS[f](Rule.of(task))) for f in faults if f in MODELS}
    return {f: wrong for f, wrong in found.items() if wrong and distance(wrong, right) > 1e-6}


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


def _read(mdp: Mdp, task: Task, rule: Rule) -> Readings | None:
    table = solve(mdp, rule)
    if table is None:
        return None
    return {
        name: fmean(table[state, action] for action in actions)
        for name, (state, actions) in labels(mdp, task).items()
    }

"""The advantages that a script may have computed, right and wrong."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.judges.critic import Returns
from minirl.audit.judges.fitting import group_mean, rounded, sample_groups
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.audit.table.scores import Scores
from minirl.audit.table.visits import groups
from minirl.rules import Fault, faults

HORIZON = 300  # steps of a sum that are followed
TERMINATION, TIME_LIMIT, ROLLOUT_END = "a termination", "a time limit", "a rollout's end"


class Estimate(NamedTuple):
    formula: str
    values: Array  # [rows]; NaN where unknown
    fault: Fault | None = None
    lam: float | None = None  # if it is not the critic's


class Endings(NamedTuple):
    """What a sum of TD errors does at each kind of ending."""

    formula: str = ""
    fault: Fault | None = None
    no_bootstrap: tuple[str, ...] = (TERMINATION,)
    runs_on: tuple[str, ...] = ()


_AT_LIMIT, _RUNS_ON = f"with no V(next) at {TIME_LIMIT}", "which runs on past any ending"
_BOTH = TERMINATION, TIME_LIMIT
ENDINGS = [
    Endings(),
    Endings(_AT_LIMIT, faults.TRUNCATION_AS_TERMINATION, _BOTH),
    Endings(
        f"with no V(next) at {ROLLOUT_END}",
        faults.ROLLOUT_END_AS_TERMINATION,
        (TERMINATION, ROLLOUT_END),
    ),
    Endings(
        f"{_AT_LIMIT} or {ROLLOUT_END}", faults.TRUNCATION_AS_TERMINATION, (*_BOTH, ROLLOUT_END)
    ),
    Endings(f"with V(next) after {TERMINATION}", faults.PAST_TERMINATION, ()),
    Endings(f"which runs on past {TIME_LIMIT}", faults.SUM_RUNS_ON, runs_on=(TIME_LIMIT,)),
    Endings(_RUNS_ON, faults.SUM_RUNS_ON, runs_on=_BOTH),
    Endings(f"{_AT_LIMIT}, {_RUNS_ON}", faults.SUM_RUNS_ON, _BOTH, _BOTH),
]


def gae_estimates(
    scores: Scores, critic: Critic, returns: Returns | None, used: Array, group: Array
) -> Iterator[Estimate]:
    yield from from_targets(scores, critic, bool(returns))
    if returns:
        yield from _own_sums(scores, critic, returns, used, group)


def from_targets(scores: Scores, critic: Critic, targets_are_right: bool) -> Iterator[Estimate]:
    """Most scripts make the critic's targets and the advantages from one sum."""
    steps, here, target = critic.steps, scores.observation, critic.target_at(scores)
    value, right = critic.value_of(here, scores), "target - V(t)"
    yield Estimate(right, target - value)
    for lookup in critic.values, critic.detached:  # the value may be computed anew for each update
        yield Estimate(right, target - lookup.latest(here, scores.time)[:, 0])

    next_value, fault = critic.value_of(steps.next[here], scores), faults.NO_BASELINE
    yield Estimate("target", target, fault if targets_are_right else None)
    yield Estimate("target - V(next)", target - next_value, fault)
    yield Estimate("target + V(t)", target + value, fault)
    by_step, round_of = np.full((2, len(steps.env)), np.nan)
    by_step[here], round_of[here] = target - value, scores.round
    for formula, other in ("A(t+1)", steps.following[here]), ("A(t-1)", steps.previous[here]):
        # At a rollout's edge, a shifted array may hold anything.
        shifted = np.where(round_of[other] == scores.round, by_step[other], np.nan)
        yield Estimate(formula, shifted, faults.SHIFTED_ADVANTAGE)


def _own_sums(
    scores: Scores, critic: Critic, returns: Returns, used: Array, group: Array
) -> Iterator[Estimate]:
    """GAE with the lambda that best explains `used`, which is a line of it in each group."""
    sample = sample_groups(group) & ~np.isnan(used)
    for endings in ENDINGS:
        errors = _td_errors_ahead(scores, critic, returns, endings)
        rows = sample & ~np.isnan(errors.sum(1))
        if rows.sum() >= 20:
            lam = _best_lambda(errors[rows], used[rows], groups(group[rows]), returns.gamma)
            values = errors @ (returns.gamma * lam) ** np.arange(errors.shape[1])
            formula = f"sum of ({returns.gamma:g} x {lam:g})^k TD error(t+k) {endings.formula}"
            yield Estimate(formula.strip(), values, endings.fault, lam)


def _td_errors_ahead(scores: Scores, critic: Critic, returns: Returns, endings: Endings) -> Array:
    """[rows, steps]: each row's own TD error and those after it, and zeros once its sum ends."""
    steps, gamma, rewards = critic.steps, returns.gamma, returns.rewards
    here, errors = scores.observation, list[Array]()
    while (here >= 0).any() and len(errors) < HORIZON:
        last = critic.is_last_of_rollout(here, scores)
        ends = {
            TERMINATION: steps.terminated[here],
            TIME_LIMIT: steps.truncated[here],
            ROLLOUT_END: last & ~steps.ended[here],
        }
        no_future = sum(ends[kind] for kind in endings.no_bootstrap)
        future = np.where(no_future, 0, gamma * critic.value_of(steps.next[here], scores))
        paid = rewards.scale * rewards.shaped(steps.reward[here]) + rewards.shift
        errors.append(np.where(here >= 0, paid + future - critic.value_of(here, scores), 0))
        stops = last + sum(ends[kind] for kind in ends if kind not in endings.runs_on)
        here = np.where(stops, -1, steps.following[here])
    return np.stack(errors, 1)


def _best_lambda(errors: Array, used: Array, group: Array, gamma: float) -> float:
    """The one whose sums correlate best with `used` within the groups, on ever finer grids."""

    def centred(values: Array) -> Array:
        return np.asarray(values - group_mean(values, group))

    used, errors = centred(used)[:, None], np.apply_along_axis(centred, 0, errors)
    members = (group == np.arange(group.max() + 1)[:, None]).astype(float)  # [groups, rows]
    low, high = 0.0, 1.0
    for _ in range(5):
        grid = np.linspace(low, high, 21)
        sums = errors @ (gamma * grid) ** np.arange(errors.shape[1])[:, None]  # [rows, grid]
        variances = (members @ sums**2) * (members @ used**2) + 1e-300
        unexplained = np.abs(1 - (members @ (sums * used)) ** 2 / variances)
        best = int(np.sqrt(unexplained).sum(0).argmin())
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 20)]
    return rounded(grid[best], 2e-4) if grid[best] > 1e-4 else 0.0

"""A critic's targets: the lambda-return, r + gamma V(next) + gamma lambda A(t+1).

A(t+1) is the next step's target minus its value. So each step is judged by its own formula, and a
fault at an ending does not spread to the steps before it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges.fitting import PRECISION, close, consensus, rounded, share
from minirl.audit.judges.formulas import CONSTANT, Term, evaluate
from minirl.audit.judges.rewards import Rewards, judge_rewards, read_rewards
from minirl.audit.judges.targets import (
    LOSSES,
    Targets,
    judge_endings,
    judge_situation,
    judge_without_discount,
)
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.rules import faults

RIGHT = "target = r + gamma V(next) + gamma lambda A(t+1)"


class Weights(NamedTuple):
    """V-trace's, for each of the critic's visits. NaN leaves a visit out."""

    rho: Array  # of its TD error
    c: Array  # of all that follows it


class Returns(NamedTuple):
    """The settings that a critic's ordinary targets follow."""

    gamma: float = 0.0
    lam: float = 0.0
    rewards: Rewards = Rewards()
    standardized: bool = False
    weights: Weights | None = None

    @property
    def trace(self) -> str:
        """The name of the term that holds the later steps."""
        return "c/rho A(t+1)" if self.weights else "A(t+1)"


def read_returns(critic: Critic, weights: Weights | None = None) -> Returns | None:
    if weights:
        return _read(critic, Returns(weights=weights))
    return _read(critic, Returns()) or _read(critic, Returns(standardized=True))


def judge_critic(critic: Critic, returns: Returns | None) -> Iterator[Finding]:
    if returns is None:
        yield _judge_without_returns(critic)
        return
    steps, table = critic.steps, _table(critic, returns)
    yield Setting("gamma", returns.gamma)
    yield Setting("critic_lambda", returns.lam, "" if returns.lam else "one-step targets")
    yield Setting("return_normalization", "rollout" if returns.standardized else None)
    yield from judge_rewards(returns.rewards, table.site)

    one_step, summed = table.usual("V(next)"), table.usual("V(next)", returns.trace)
    ordinary = _ordinary(critic, returns, table)
    yield judge_situation("ordinary_target", ordinary, summed)
    taken = critic.recording.playing & (steps.stepped_at < critic.visits.time[-1])
    yield from judge_endings(table[critic.visits.trained], one_step, ordinary, summed, taken)

    cut = critic.ends_rollout & ~steps.ended[table.observation]
    if not cut.any() and critic.visits.round[-1] >= 3:
        yield Check("rollout_end").passed("every rollout ends with an episode")
    else:
        yield judge_situation("rollout_end", table[table.readable & cut], one_step)


def share_fitting(critic: Critic, returns: Returns) -> float:
    """Of the ordinary targets."""
    table = _ordinary(critic, returns, _table(critic, returns))
    right = evaluate(table.usual("V(next)", returns.trace), table.terms)
    return share(close(table.y, right, table.precision))


def fragment_ends(critic: Critic, returns: Returns) -> Array:
    """The ordinary visits whose sums stop, if those are the ones at every nth place of a batch."""
    table = _table(critic, returns)
    one_step, summed = (
        close(table.y, evaluate(table.usual("V(next)", *more), table.terms), table.precision)
        for more in ([], [returns.trace])
    )
    places, stops = critic.visits.position + 1, critic.ordinary & one_step & ~summed
    length = np.gcd.reduce(places[stops])
    at_end = critic.ordinary & (places % max(length, 1) == 0) & (length > 2)
    return np.asarray(at_end & (share(one_step[at_end & ~np.isnan(table.y)]) > 0.9))


def _ordinary(critic: Critic, returns: Returns, table: Targets) -> Targets:
    next_is_hidden = np.isnan(table.terms[returns.trace].values) & (returns.lam > 0)
    return table[table.readable & critic.ordinary & ~next_is_hidden]


def _judge_without_returns(critic: Critic) -> Result:
    table = _table(critic, Returns())
    next_is_hidden = np.isnan(table.terms["A(t+1)"].values) & ~critic.ends_rollout
    known = critic.ordinary & ~np.isnan(table.y) & ~next_is_hidden
    result = judge_without_discount(table[known], critic.errors, RIGHT)
    if result.verdict == "unread" and critic.targets_move and not critic.reevaluates:
        found = "a step gets another target at each visit, though no value was computed anew"
        check = Check(result.rule, RIGHT, table.site)
        return check.failed(faults.MISPLACED_TARGETS, found, result.example)
    return result


def _read(critic: Critic, assumed: Returns) -> Returns | None:
    """The discounts come from steps that paid nothing, which no scaling of rewards can change."""
    table = _table(critic, assumed)[critic.ordinary]
    table = table[np.lexsort((table.observation, critic.steps.env[table.observation]))]
    for names in [CONSTANT, "V(next)"], [CONSTANT, "V(next)", assumed.trace]:
        columns = np.stack([table.terms[name].values for name in names], 1)
        known = ~np.isnan(table.y + columns.sum(1))
        y, columns, rewards = table.y[known], columns[known], table.paid[known]
        factors, fits = consensus(y[rewards == 0], columns[rewards == 0], table.precision)
        shift, gamma, decay = [*factors, 0.0][:3]
        if share(fits) < 0.6 or fits.sum() < 10 or not 0.01 < gamma < 1 + PRECISION:
            continue
        shift = rounded(shift, 1e-3) if abs(shift) > table.precision else 0.0
        paid = y - columns @ factors
        scaling = read_rewards(paid, rewards[:, None], np.ones(1), shift, table.precision)
        if scaling and 0 <= (lam := rounded(decay / gamma)) <= 1:
            return assumed._replace(gamma=rounded(gamma), lam=lam, rewards=scaling)
    return None


def _unstandardized(critic: Critic) -> Array:
    """Undoes (return - mean) / deviation. Then, with a scale and a shift for each round,

    target = scale * r + decay * next target + (1 - decay) * shift + some V(next).
    """
    visits, target = critic.visits, critic.target
    reward, after = critic.steps.reward[visits.observation], critic.steps.next[visits.observation]
    next_value = np.nan_to_num(critic.value_of(after))
    columns = np.c_[reward, critic.target_of(after), np.ones(len(target)), next_value]
    known = critic.ordinary & ~np.isnan(target + columns.sum(1))
    returns = np.full(len(target), np.nan)
    for number in np.unique(visits.round):
        in_round = visits.round == number
        rows = in_round & known
        if rows.sum() >= 7 and np.count_nonzero(reward[rows]) >= 2:
            (scale, decay, offset, _), fits = consensus(target[rows], columns[rows])
            if share(fits) > 0.8 and scale > 0 and decay < 1 - 1e-4:
                returns[in_round] = (target[in_round] - offset / (1 - decay)) / scale
    return returns


def _table(critic: Critic, returns: Returns) -> Targets:
    gamma, lam, rewards, standardized, weights = returns
    target = _unstandardized(critic) if standardized else critic.target
    steps, here = critic.steps, critic.visits.observation
    after, before, start = steps.next[here], steps.previous[here], steps.start[here]

    def value(observations: Array) -> Array:
        """A plain sum of rewards needs no values, and there V and A add up to the next target."""
        values, is_trained = (
            critic.value_of(observations),
            ~np.isnan(critic.target_of(observations)),
        )
        return np.where(np.isnan(values) & is_trained, 0, values)

    def advantage(observations: Array) -> Array:
        return np.asarray(critic.target_of(observations, target) - value(observations))

    def reward(observations: Array) -> Array:
        return rewards.shaped(steps.reward[observations])

    carried = weights.c / weights.rho if weights else 1
    terms = {
        "r": Term(reward(here), rewards.scale),
        "V(next)": Term(value(after), gamma),
        returns.trace: Term(advantage(after) * carried, gamma * lam, faults.SUM_RUNS_ON),
        "V(t)": Term(value(here), gamma, faults.OWN_OBSERVATION),
        "V(start)": Term(value(start), gamma, faults.NEXT_EPISODE),
        returns.trace.replace("t+1", "start"): Term(
            advantage(start) * carried, gamma * lam, faults.SUM_RUNS_ON
        ),
        "A(t-1)": Term(advantage(before), gamma * lam, faults.SUM_RUNS_FORWARDS),
        "r(t+1)": Term(reward(steps.following[here]), rewards.scale, faults.SHIFTED_REWARD),
        "r(t-1)": Term(reward(before), rewards.scale, faults.SHIFTED_REWARD),
        CONSTANT: Term(np.ones(len(here)), rewards.shift),
    }
    precision = 1e-3 if standardized else PRECISION  # the shift is divided by 1 - decay
    site = critic.recording.site(critic.layers, *LOSSES)
    if not weights:
        return Targets(target, here, here, terms, precision, critic.recording, site)
    # Without its weight, V-trace's target is a lambda-return. A tiny weight leaves too few digits.
    inner = np.where(weights.rho > 0.1, value(here) + (target - value(here)) / weights.rho, np.nan)
    form = "V(t) + rho ({} - V(t))"
    return Targets(inner, here, here, terms, 10 * precision, critic.recording, site, form)

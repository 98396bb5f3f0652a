"""A critic's targets: the lambda-return, r + gamma V(next) + gamma lambda A(t+1).

A(t+1) is the next step's target minus its value. So each step is judged by its own formula, and a
fault at an ending does not spread to the steps before it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed
from minirl.audit.judges import targets as blames
from minirl.audit.judges.fitting import PRECISION, close, consensus, group_mean, rounded, share
from minirl.audit.judges.formulas import CONSTANT, Term
from minirl.audit.judges.rewards import Rewards, judge_rewards, read_rewards
from minirl.audit.judges.targets import (
    Targets,
    judge_situation,
    judge_untrained,
    judge_without_discount,
    usual_places,
)
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.audit.table.visits import groups

EXPECTED = "target = r + gamma V(next) + gamma lambda A(t+1)"
BACKWARDS = (
    "the sum runs the wrong way in time",
    "Go through the steps from the last to the first.",
)


class Returns(NamedTuple):
    """The settings that a critic's ordinary targets follow."""

    gamma: float
    lam: float
    rewards: Rewards
    standardized: bool = False


def read_returns(critic: Critic) -> Returns | None:
    if returns := _read(critic, critic.target):
        return returns
    returns = _read(critic, _unstandardized(critic))
    return returns and returns._replace(standardized=True)


def judge_critic(critic: Critic, returns: Returns | None) -> Iterator[Finding]:
    steps, observation = critic.steps, critic.visits.observation
    if returns is None:
        yield _judge_without_returns(critic)
        return
    gamma, lam, rewards, standardized = returns
    yield Setting("gamma", gamma)
    yield Setting("critic_lambda", lam, {0: "one-step targets", 1: "sums of rewards"}.get(lam, ""))
    yield Setting("return_normalization", "rollout" if standardized else None)
    table = _table(critic, _unstandardized(critic) if standardized else critic.target, returns)
    yield from judge_rewards(rewards, table.site)
    readable = steps.real[observation] & ~np.isnan(table.y + table.terms["r"].values)
    continued = readable & critic.ordinary & ~(np.isnan(table.terms["A(t+1)"].values) & (lam > 0))
    last = {"r": rewards.scale} | ({CONSTANT: rewards.shift} if rewards.shift else {})
    bootstrapped = last | {"V(next)": gamma}
    summed = bootstrapped | ({"A(t+1)": gamma * lam} if lam else {})
    yield judge_situation("ordinary_target", table[continued], summed)

    taken = steps.real & (steps.stepped_at < critic.visits.time[-1])
    endings = ("termination", steps.terminated, last), ("time_limit", steps.truncated, bootstrapped)
    for rule, ends_so, right in endings:
        if rule == "time_limit" and steps.played_on.any() and not ends_so.any():
            yield Setting("time_limits", "ignored", "the script plays on, so no episode is cut")
            yield judge_situation(rule, table[continued & steps.played_on[observation]], summed)
        elif (ends_so[observation] & critic.visits.trained).any():
            yield judge_situation(rule, table[readable & ends_so[observation]], right)
        else:
            yield judge_untrained(rule, np.count_nonzero(taken & ends_so), table.site)
    cut = critic.ends_rollout & ~steps.ended[observation]
    if not cut.any() and critic.visits.round[-1] >= 3:
        yield passed("rollout_end", "every rollout ends with an episode")
    else:
        yield judge_situation("rollout_end", table[readable & cut], bootstrapped)


def _judge_without_returns(critic: Critic) -> Result:
    table = _table(critic, critic.target, Returns(0.0, 0.0, Rewards()))
    errors = critic.errors[critic.errors.weight != 0]
    same = close(errors.target, group_mean(errors.target, groups(errors.time)), 1e-4)
    if share(same[errors.batch_size() > 1]) > 0.9:
        return blames.broadcast(errors.target[-1], EXPECTED, table.site)
    known = ~np.isnan(table.y + table.terms["A(t+1)"].values)
    result = judge_without_discount(table[critic.ordinary & known], EXPECTED)
    if result.verdict == "unread" and critic.targets_move and not critic.reevaluates:
        return replace(
            result,
            verdict="fail",
            observed="a step gets another target at each visit, though no value was computed anew",
            diagnosis="targets belong to other rows",
            fix="Index the targets with the same shuffle as the observations.",
            site=table.site,
        )
    return result


def _read(critic: Critic, target: Array) -> Returns | None:
    """The discounts come from steps that paid nothing, which no scaling of rewards can change."""
    steps, observation = critic.steps, critic.visits.observation
    terms = _table(critic, target, Returns(0.0, 0.0, Rewards())).terms
    reward = steps.reward[observation]
    for names in ["V(next)", CONSTANT], ["V(next)", CONSTANT, "A(t+1)"]:
        columns = np.stack([terms[name].values for name in names], 1)
        rows = critic.ordinary & ~np.isnan(target + columns.sum(1))
        factors, fits = consensus(target[rows & (reward == 0)], columns[rows & (reward == 0)])
        if share(fits) < 0.6 or fits.sum() < 10 or not 0.01 < factors[0] < 1 + PRECISION:
            continue
        gamma, lam = rounded(factors[0]), rounded(factors[2] / factors[0]) if len(names) > 2 else 0
        shift = rounded(factors[1], 1e-3) if abs(factors[1]) > PRECISION else 0.0
        order = np.flatnonzero(rows)[np.lexsort((observation[rows], steps.env[observation[rows]]))]
        paid = (target - columns @ factors)[order]
        rewards = read_rewards(paid, reward[order, None], np.ones(1), shift)
        if rewards and 0 <= lam <= 1:
            return Returns(gamma, lam, rewards)
    return None


def _unstandardized(critic: Critic) -> Array:
    """Undoes (return - mean) / deviation, which each round's ordinary steps give away."""
    visits, steps, target = critic.visits, critic.steps, critic.target
    following = steps.next[visits.observation]
    known = steps.reward[visits.observation], critic.target_of(following), np.ones(len(target))
    columns = np.stack([*known, np.nan_to_num(critic.value_of(following))], 1)
    ordinary = critic.ordinary & ~np.isnan(target + columns.sum(1))
    returns = np.full(len(target), np.nan)
    for number in np.unique(visits.round):
        rows = visits.round == number
        if np.count_nonzero(known[0][rows & ordinary]) < 2 or (rows & ordinary).sum() < 7:
            continue
        (scale, decay, offset, _), fits = consensus(
            target[rows & ordinary], columns[rows & ordinary]
        )
        if share(fits) > 0.8 and scale > 0 and decay < 1 - 1e-4:
            returns[rows] = (target[rows] - offset / (1 - decay)) / scale
    return returns


def _table(critic: Critic, target: Array, returns: Returns) -> Targets:
    steps, here, (gamma, lam, rewards, standardized) = (
        critic.steps,
        critic.visits.observation,
        returns,
    )
    after, before, start = steps.next[here], steps.previous[here], steps.start[here]

    def advantage(observations: Array) -> Array:
        return np.asarray(critic.target_of(observations, target) - value(observations))

    def value(observations: Array) -> Array:
        """A sum of rewards needs no values, and then any number can stand in for one."""
        values = critic.value_of(observations)
        return np.where(np.isnan(values) & is_trained(observations), 0, values)

    def is_trained(observations: Array) -> Array:
        return np.asarray(~np.isnan(critic.target_of(observations, target)))

    def reward(observations: Array) -> Array:
        return rewards.shaped(steps.reward[observations])

    terms = {
        "r": Term(reward(here), rewards.scale),
        "V(next)": Term(value(after), gamma),
        "A(t+1)": Term(advantage(after), gamma * lam, blames.SUM_RUNS_ON),
        "V(t)": Term(value(here), gamma, blames.OWN_OBSERVATION),
        "V(start)": Term(value(start), gamma, blames.NEXT_EPISODE),
        "A(start)": Term(advantage(start), gamma * lam, blames.SUM_RUNS_ON),
        "A(t-1)": Term(advantage(before), gamma * lam, BACKWARDS),
        "r(t+1)": Term(reward(steps.following[here]), rewards.scale, blames.SHIFTED_REWARD),
        "r(t-1)": Term(reward(before), rewards.scale, blames.SHIFTED_REWARD),
        CONSTANT: Term(np.ones(len(here)), rewards.shift),
    }
    places = usual_places(steps, here) | {"the last of a rollout": critic.ends_rollout}
    recording, precision = critic.recording, 1e-3 if standardized else PRECISION
    site = recording.site(critic.layers, *blames.LOSSES)
    return Targets(target, terms, here, places, steps, recording.names.exact, precision, site)

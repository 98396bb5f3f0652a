"""DQN's targets: n discounted rewards, and then the target network's value of the best action."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges.bellman import Bellman, Rescaling
from minirl.audit.judges.bootstraps import DOUBLE, PLAIN, judge_bootstrap, judge_bootstrap_mask
from minirl.audit.judges.fitting import close, share
from minirl.audit.judges.formulas import CONSTANT, Term, evaluate
from minirl.audit.judges.rewards import Rewards, judge_rewards
from minirl.audit.judges.targets import (
    LOSSES,
    Targets,
    judge_endings,
    judge_situation,
    judge_without_discount,
)
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed
from minirl.rules import faults


def judge_q_targets(replayed: Replayed, bellman: Bellman | None) -> Iterator[Finding]:
    if bellman is None or bellman.rewards is None:
        guesses = [bellman] if bellman else [Bellman(bootstrap=name) for name in (PLAIN, DOUBLE)]
        results = [_judge_free_coefficients(replayed, guess) for guess in guesses]
        yield min(results, key=lambda result: (result.verdict, len(result.observed)))  # simplest
        return
    steps, visits = replayed.steps, replayed.visits
    table = _table(replayed, bellman, _window_lengths(replayed, bellman))
    yield Setting("gamma", bellman.gamma)
    yield Setting("n_step", bellman.n)
    yield Setting("value_rescaling", bellman.rescaling != Rescaling())
    yield from judge_rewards(bellman.rewards, table.site)
    reached = replayed.window(bellman.n)[0][:, -1]
    yield from judge_bootstrap(replayed, bellman.bootstrap, reached)
    if steps.has_masks:
        yield judge_bootstrap_mask(replayed, bellman.bootstrap, bellman.mask, reached)

    ordinary, right = table[table.readable & ~steps.ended[table.last]], table.usual(table.bootstrap)
    result = judge_situation("ordinary_target", ordinary, right)
    yield _judge_rescaling(result, bellman.rescaling, table) if result.verdict == "pass" else result
    early = replayed.recording.playing & (steps.stepped_at < np.median(visits.time))
    chance = share(np.isin(np.flatnonzero(early), visits.observation))
    yield from judge_endings(table, right, ordinary, right, early * chance)


def td_errors(replayed: Replayed, bellman: Bellman | None) -> Array:
    """Also where a Huber loss hides the target. NaN where they cannot be known."""
    visits = replayed.visits
    if bellman is None or bellman.rewards is None or bellman.rescaling.outer:
        return np.asarray(visits.target - visits.value)
    right = _right_targets(replayed, bellman, _window_lengths(replayed, bellman))
    return np.asarray(np.where(np.isnan(visits.target), right, visits.target) - visits.value)


def bootstrapped(replayed: Replayed, bellman: Bellman) -> Array:
    """The observation that each visit's target takes a value from, or -1."""
    last = _table(replayed, bellman, _window_lengths(replayed, bellman)).last
    return np.where(replayed.steps.terminated[last], -1, replayed.steps.next[last])


def _window_lengths(replayed: Replayed, bellman: Bellman) -> Array:
    """Up to n or the episode's end. A shorter window is right too, as at a buffer's newest step."""
    lengths = np.count_nonzero(replayed.window(bellman.n)[0][:, 1:] >= 0, axis=1)
    for shorter in range(1, bellman.n):
        tried = np.minimum(lengths, shorter)
        right = _right_targets(replayed, bellman, tried)
        fits = close(bellman.targets(replayed), right, bellman.rescaling.precision)
        lengths = np.where(fits, tried, lengths)
    return np.asarray(lengths)


def _right_targets(replayed: Replayed, bellman: Bellman, lengths: Array) -> Array:
    table = _table(replayed, bellman, lengths)
    ending, going_on = (
        evaluate(table.usual(*more), table.terms) for more in ([], [table.bootstrap])
    )
    return np.where(replayed.steps.terminated[table.last], ending, going_on)


def _table(replayed: Replayed, bellman: Bellman, lengths: Array) -> Targets:
    steps, here, gamma, n = replayed.steps, replayed.visits.observation, bellman.gamma, bellman.n
    rewards = bellman.rewards or Rewards()
    ahead = [here]
    for _ in range(n):
        ahead.append(steps.following[ahead[-1]])
    stream = np.stack(ahead, 1)  # [visits, n + 1]: the env's steps, across the ends of episodes
    paid, last = rewards.shaped(steps.reward[stream]), stream[np.arange(len(here)), lengths - 1]
    inside = np.arange(n) < lengths[:, None]

    def total(values: Array, counted: Array) -> Array:
        return np.asarray(np.where(counted, values * gamma ** np.arange(n), 0).sum(1))

    def value(observations: Array) -> Array:
        return bellman.values(replayed, observations)

    # With one step the discount is a coefficient. With more it varies by row, and is in the term.
    reward, q, usual = ("r", "Q", gamma) if n == 1 else ("rewards(m steps)", "gamma^m Q", 1.0)
    discount = 1 if n == 1 else gamma**lengths
    terms = {
        reward: Term(total(paid[:, :n], inside), rewards.scale),
        f"{q}(next)": Term(discount * value(steps.next[last]), usual),
        f"{q}(t)": Term(discount * value(last), usual, faults.OWN_OBSERVATION),
        f"{q}(start)": Term(discount * value(steps.start[last]), usual, faults.NEXT_EPISODE),
        CONSTANT: Term(total(np.ones(n), inside), rewards.shift),
    }
    if n == 1:
        earlier = rewards.shaped(steps.reward[steps.previous[here]])
        terms["r(t+1)"] = Term(paid[:, 1], rewards.scale, faults.SHIFTED_REWARD)
        terms["r(t-1)"] = Term(earlier, rewards.scale, faults.SHIFTED_REWARD)
    else:
        later, beyond = total(paid[:, :n], ~inside), value(steps.next[stream[:, n - 1]])
        terms["rewards(past the end)"] = Term(later, rewards.scale, faults.SUM_RUNS_ON)
        terms["Q(past the end)"] = Term(beyond, gamma**n, faults.SUM_RUNS_ON)
        terms["Q(next)"] = Term(value(steps.next[last]), gamma**n, faults.LONG_DISCOUNT)
    recording, precision = replayed.recording, bellman.rescaling.precision
    site = recording.site(replayed.layers, *LOSSES)
    return Targets(bellman.targets(replayed), here, last, terms, precision, recording, site)


def _judge_free_coefficients(replayed: Replayed, guess: Bellman) -> Result:
    """Each reward of the window gets a coefficient of its own."""
    n, visits, (window, whole) = guess.n, replayed.visits, replayed.window(guess.n)
    table = _table(replayed, guess._replace(n=1, gamma=0.0), np.ones(len(visits), int))
    right = "target = r + gamma Q(next)"
    if n > 1:
        names = ["r", *(f"r(t+{k})" for k in range(1, n))]
        terms = {name: Term(replayed.steps.reward[window[:, k]], 0) for k, name in enumerate(names)}
        terms[f"Q(t+{n})"] = Term(guess.values(replayed, window[:, n]), 0)
        right = "target = r" + "".join(f" + gamma^{k} {name}" for k, name in enumerate(terms) if k)
        table = replace(table, terms=terms | {CONSTANT: table.terms[CONSTANT]})
    return judge_without_discount(table[whole & ~np.isnan(table.y)], visits, right)


def _judge_rescaling(passed: Result, rescaling: Rescaling, table: Targets) -> Result:
    check = Check(passed.rule, "target = h(rewards + gamma^n h^-1(Q(next)))", table.site)
    if rescaling.outer == rescaling.inner:
        return check.passed() if rescaling.outer else passed
    found = "h(rewards + gamma^n Q(next))" if rescaling.outer else "rewards + gamma^n h^-1(Q(next))"
    example = f"a Q-value of 1 stands for a return of {rescaling.inverse(np.ones(())):.4g}."
    return check.failed(faults.HALF_RESCALED, f"target = {found}", example)

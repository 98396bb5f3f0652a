"""DQN's targets: n discounted rewards, and then the target network's value of the best action."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed
from minirl.audit.judges import targets as blames
from minirl.audit.judges.bootstraps import BOOTSTRAPS, DOUBLE, PLAIN, judge_bootstrap
from minirl.audit.judges.fitting import PRECISION, close, consensus, group_mean, rounded, share
from minirl.audit.judges.formulas import CONSTANT, Term, evaluate
from minirl.audit.judges.rewards import Rewards, judge_rewards, read_rewards
from minirl.audit.judges.targets import (
    Targets,
    judge_situation,
    judge_untrained,
    judge_without_discount,
    usual_places,
)
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.visits import groups

MAX_N = 10
EXPECTED = "target = r + gamma Q(next)"
LONG_DISCOUNT = (
    "a short window is discounted as a whole one",
    "Where an episode ends after m < n steps, discount the bootstrap by gamma^m.",
)


class Rescaling(NamedTuple):
    """R2D2's target is h(r + gamma h^-1(Q)), where h grows like a square root."""

    outer: bool = False
    inner: bool = False
    epsilon: float = 1e-3

    def undo(self, y: Array, applies: bool) -> Array:
        if not applies:
            return y
        a = np.abs(y) + 1 + self.epsilon
        return np.asarray(np.sign(y) * ((2 * a / (1 + np.sqrt(1 + 4 * self.epsilon * a))) ** 2 - 1))

    @property
    def precision(self) -> float:
        return 1e-3 if self.outer or self.inner else PRECISION  # the usual h^-1 cancels in float32


RESCALINGS = [
    Rescaling(),
    *(Rescaling(True, True, epsilon) for epsilon in (1e-3, 1e-2)),
    Rescaling(outer=True),
    Rescaling(inner=True),
]


class Bellman(NamedTuple):
    """The settings that the ordinary targets follow."""

    gamma: float = 0.0
    n: int = 1
    bootstrap: str = PLAIN
    rescaling: Rescaling = Rescaling()
    rewards: Rewards | None = None  # None if they follow no scale


def read_bellman(replayed: Replayed) -> Bellman | None:
    """The discount comes from windows that paid nothing, which no scaling of rewards can change."""
    best, best_share, best_constant = None, 0.6, 0.0
    for rescaling, n in product(RESCALINGS, range(1, MAX_N + 1)):
        window, whole = replayed.window(n)
        quiet = whole & ~replayed.steps.reward[window[:, :n]].any(1)
        rows = np.flatnonzero(quiet & (replayed.visits.weight != 0))
        rows = rows[:: max(1, len(rows) // 500)]
        y = rescaling.undo(replayed.visits.target[rows], rescaling.outer)
        for name in BOOTSTRAPS if len(rows) >= 20 else ():
            candidate = Bellman(0.0, n, name, rescaling)
            values = _bootstrap(replayed[rows], candidate)(window[rows, n])
            columns = np.c_[np.nan_to_num(values, nan=1e3), np.ones(len(y))]
            (factor, constant), fits = consensus(y, columns, rescaling.precision)
            if share(fits) > best_share and 0.01 < factor < 1 + rescaling.precision:
                gamma = rounded(factor ** (1 / n), rescaling.precision / 5)
                best, best_share, best_constant = (
                    candidate._replace(gamma=gamma),
                    share(fits),
                    constant,
                )
        if best_share > 0.95:
            break
    return best and best._replace(rewards=_read_rewards(replayed, best, best_constant))


def judge_q_targets(replayed: Replayed, bellman: Bellman | None) -> Iterator[Finding]:
    steps, visits = replayed.steps, replayed.visits
    if bellman is None or bellman.rewards is None:
        guesses = [bellman] if bellman else [Bellman(bootstrap=name) for name in (PLAIN, DOUBLE)]
        results = [_judge_without_bellman(replayed, guess) for guess in guesses]
        yield min(
            results, key=lambda result: (result.verdict, len(result.observed))
        )  # the simplest
        return
    gamma, n, bootstrap, rescaling, rewards = bellman
    assert rewards is not None
    yield Setting("gamma", gamma)
    yield Setting("n_step", n)
    yield Setting("value_rescaling", rescaling.outer or rescaling.inner)
    yield from judge_bootstrap(replayed, bootstrap, replayed.window(n)[0][:, n])
    table, last = _table(replayed, bellman, _window_lengths(replayed, bellman))
    yield from judge_rewards(rewards, table.site)
    paid, future = list(table.terms)[:2]
    ending = {paid: rewards.scale} | ({CONSTANT: rewards.shift} if rewards.shift else {})
    bootstrapped = ending | {future: table.terms[future].usual}
    readable = ~np.isnan(table.y + table.terms[paid].values)
    ordinary = judge_situation(
        "ordinary_target", table[readable & ~steps.ended[last]], bootstrapped
    )
    yield _with_rescaling(ordinary, rescaling, table)

    before = steps.real & (steps.stepped_at < np.median(visits.time))
    drawn = share(np.isin(np.flatnonzero(before), visits.observation))
    for rule, ends_so, right in (
        ("termination", steps.terminated, ending),
        ("time_limit", steps.truncated, bootstrapped),
    ):
        if rule == "time_limit" and steps.played_on.any() and not ends_so.any():
            yield Setting("time_limits", "ignored", "the script plays on, so no episode is cut")
            yield judge_situation(rule, table[readable & steps.played_on[last]], right)
        elif ends_so[last].any():
            yield judge_situation(rule, table[readable & ends_so[last]], right)
        else:
            yield judge_untrained(rule, drawn * np.count_nonzero(before & ends_so), table.site)


def td_errors(replayed: Replayed, bellman: Bellman) -> Array:
    """Also where a Huber loss hides the target. NaN where they cannot be known."""
    visits, errors = replayed.visits, replayed.visits.target - replayed.visits.value
    if bellman.rewards is None or bellman.rescaling.outer:
        return np.asarray(errors)
    right = _right_targets(replayed, bellman, _window_lengths(replayed, bellman))
    return np.where(np.isnan(errors), right - visits.value, errors)


def _bootstrap(replayed: Replayed, bellman: Bellman) -> Callable[[Array], Array]:
    value, rescaling = BOOTSTRAPS[bellman.bootstrap].value, bellman.rescaling
    return lambda observations: rescaling.undo(value(replayed.at(observations)), rescaling.inner)


def _read_rewards(replayed: Replayed, bellman: Bellman, constant: float) -> Rewards | None:
    gamma, n, _, rescaling, _ = bellman
    window, whole = replayed.window(n)
    y = rescaling.undo(replayed.visits.target, rescaling.outer)
    paid = y - gamma**n * _bootstrap(replayed, bellman)(window[:, n]) - constant
    rows = np.flatnonzero(whole & ~np.isnan(paid))
    rows = rows[np.unique(window[rows, 0], return_index=True)[1]]
    discounts = gamma ** np.arange(n)
    shift = (
        rounded(constant / discounts.sum(), 1e-3) if abs(constant) > rescaling.precision else 0.0
    )
    return read_rewards(paid[rows], replayed.steps.reward[window[rows, :n]], discounts, shift)


def _window_lengths(replayed: Replayed, bellman: Bellman) -> Array:
    """Up to n or the episode's end. A shorter window is right too, as at a buffer's newest step."""
    window, _ = replayed.window(bellman.n)
    lengths = np.count_nonzero(window[:, 1:] >= 0, axis=1)
    y = bellman.rescaling.undo(replayed.visits.target, bellman.rescaling.outer)
    for shorter in range(1, bellman.n):
        tried = np.minimum(lengths, shorter)
        fits = close(y, _right_targets(replayed, bellman, tried), bellman.rescaling.precision)
        lengths = np.where(fits, tried, lengths)
    return lengths


def _right_targets(replayed: Replayed, bellman: Bellman, lengths: Array) -> Array:
    table, last = _table(replayed, bellman, lengths)
    paid, future = list(table.terms)[:2]
    rewards = evaluate({name: table.terms[name].usual for name in (paid, CONSTANT)}, table.terms)
    bootstrap = table.terms[future].usual * table.terms[future].values
    return np.asarray(rewards + np.where(replayed.steps.terminated[last], 0, bootstrap))


def _table(replayed: Replayed, bellman: Bellman, lengths: Array) -> tuple[Targets, Array]:
    """The targets with their terms, and the last step of each one's window."""
    steps, visits, (gamma, n, _, rescaling, rewards) = replayed.steps, replayed.visits, bellman
    rewards, value, here = rewards or Rewards(), _bootstrap(replayed, bellman), visits.observation
    stream = [here]  # the env's steps, across the ends of episodes
    for _ in range(n):
        stream.append(steps.following[stream[-1]])
    each = rewards.shaped(steps.reward[np.stack(stream, 1)])
    last = np.stack(stream, 1)[np.arange(len(here)), lengths - 1]
    discounts, inside = gamma ** np.arange(n), np.arange(n) < lengths[:, None]

    def total(values: Array, counted: Array = inside) -> Array:
        return np.asarray(np.where(counted, values * discounts, 0).sum(1))

    # With one step the discount is a coefficient. With more it varies by row, and is in the term.
    paid, prefix, usual = ("r", "", gamma) if n == 1 else ("rewards(m steps)", "gamma^m ", 1.0)
    discount = 1 if n == 1 else gamma**lengths
    terms = {
        paid: Term(total(each[:, :n]), rewards.scale),
        f"{prefix}Q(next)": Term(discount * value(steps.next[last]), usual),
        f"{prefix}Q(t)": Term(discount * value(last), usual, blames.OWN_OBSERVATION),
        f"{prefix}Q(start)": Term(discount * value(steps.start[last]), usual, blames.NEXT_EPISODE),
        CONSTANT: Term(total(np.ones(n)), rewards.shift),
    }
    if n == 1:
        earlier = rewards.shaped(steps.reward[steps.previous[here]])
        terms["r(t+1)"] = Term(each[:, 1], rewards.scale, blames.SHIFTED_REWARD)
        terms["r(t-1)"] = Term(earlier, rewards.scale, blames.SHIFTED_REWARD)
    else:
        beyond = value(steps.next[stream[n - 1]])
        terms["rewards(past the end)"] = Term(
            total(each[:, :n], ~inside), rewards.scale, blames.SUM_RUNS_ON
        )
        terms["Q(past the end)"] = Term(beyond, gamma**n, blames.SUM_RUNS_ON)
        terms["Q(next)"] = Term(value(steps.next[last]), gamma**n, LONG_DISCOUNT)
    y, recording = rescaling.undo(visits.target, rescaling.outer), replayed.recording
    site, exact = recording.site(replayed.layers, *blames.LOSSES), recording.names.exact
    places = usual_places(steps, here)
    return Targets(y, terms, here, places, steps, exact, rescaling.precision, site), last


def _judge_without_bellman(replayed: Replayed, bellman: Bellman) -> Result:
    """Each reward of the window gets a coefficient of its own."""
    n, visits, steps = bellman.n, replayed.visits, replayed.steps
    window, whole = replayed.window(n)
    table, _ = _table(replayed, bellman._replace(n=1, gamma=0.0), np.ones(len(visits), int))
    seen = visits[visits.weight != 0]
    if share(close(seen.target, group_mean(seen.target, groups(seen.time)), 1e-4)) > 0.9:
        return blames.broadcast(seen.target[-1], EXPECTED, table.site)
    if n == 1:
        return judge_without_discount(table[whole & ~np.isnan(table.y)], EXPECTED)
    names = ["r", *(f"r(t+{k})" for k in range(1, n))]
    terms = {name: Term(steps.reward[window[:, k]], 0.0) for k, name in enumerate(names)}
    terms[f"Q(t+{n})"] = Term(_bootstrap(replayed, bellman)(window[:, n]), 0.0)
    table = replace(table, terms=terms | {CONSTANT: table.terms[CONSTANT]})
    expected = " + ".join(f"gamma^{k} {name}" for k, name in enumerate(terms))
    expected = "target = " + expected.replace("gamma^0 ", "").replace("gamma^1 ", "gamma ")
    return judge_without_discount(table[whole & ~np.isnan(table.y)], expected)


def _with_rescaling(result: Result, rescaling: Rescaling, table: Targets) -> Result:
    if result.verdict != "pass" or not (rescaling.outer or rescaling.inner):
        return result
    expected = "target = h(rewards + gamma^n h^-1(Q(next)))"
    if rescaling.outer and rescaling.inner:
        return passed(result.rule, expected, expected)
    found = "h(rewards + gamma^n Q(next))" if rescaling.outer else "rewards + gamma^n h^-1(Q(next))"
    return Result(
        result.rule,
        "fail",
        expected,
        f"target = {found}",
        "values are rescaled one way only",
        f"a bootstrap of 1 stands for a return of {rescaling.undo(np.ones(()), True):.4g}",
        "Undo h on the bootstrap, add the rewards, and apply h to the sum.",
        table.site,
    )

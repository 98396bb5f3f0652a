"""How often a DQN draws each step or sequence, and with what weight."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import NOT_READ, Check, Finding, Setting
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.statistics import SIGMAS, group_mean, rounded, share
from minirl.audit.table.visits import groups
from minirl.rules import faults

SMALLEST_LOG_ERROR = np.log(0.02)  # below it, a priority is mostly the constant that scripts add
ALPHAS = np.linspace(-2, 2, 17)
MIXES = np.linspace(1, 0, 101)
CONSTANTS = np.append(0, np.geomspace(0.001, 1, 61))  # that a script may add to each priority
MISFIT = 0.005  # in a log weight; half a step of MIXES moves one by less
OTHER_FORM = 0.02  # a misfit far beyond what lies between the mixes and constants that are tried


class Draws:
    """Each attribute is [draws], in the order of time. An *item* is what the buffer draws from."""

    def __init__(self, replayed: Replayed, errors: Array, weight: Array) -> None:
        visits, sizes = replayed.visits, np.abs(errors)
        _, first, draw = np.unique(replayed.draw, return_index=True, return_inverse=True)
        self.time, counts = visits.time[first], np.bincount(draw)
        self.item, self.length = groups(visits.observation[first], counts), counts
        self.stepped_at = replayed.steps.stepped_at[visits.observation[first]]
        self.mean, self.max = np.bincount(draw, sizes) / counts, np.zeros(len(first))
        np.maximum.at(self.max, draw, sizes)
        self.is_sequence = bool(counts.mean() > 1.5)
        curved = weight > 0
        weights = group_mean(weight, draw, curved)
        self.weight = weights[first]  # 0 where a Huber loss hides it
        self.varies_within = share(np.abs(weight / weights - 1)[curved] > 1e-2) > 0.5

        self.previous, latest = np.full(len(first), -1), np.full(self.item.max() + 1, -1)
        self.updates = np.split(np.arange(len(first)), np.flatnonzero(np.diff(self.time)) + 1)
        for rows in self.updates:
            self.previous[rows] = latest[self.item[rows]]
            latest[self.item[rows]] = rows

    def log_priorities(self, mix: float, constant: float) -> Array:
        """That each draw left its item with (R2D2's mix of the largest error and the mean one)."""
        return np.asarray(np.log(mix * self.max + (1 - mix) * self.mean + constant + 1e-9))

    def before(self, column: Array) -> Array:
        """What each item had from its last draw, or NaN."""
        return np.where(self.previous >= 0, column[self.previous], np.nan)


class Weighting(NamedTuple):
    misfit: float  # of the best line through log weight and log priority
    mix: float
    constant: float
    exponent: float  # weight ~ priority^-exponent; 0 if they are unrelated
    differ: bool  # whether weights differ within an update at all


def judge_priorities(replayed: Replayed, errors: Array, weights: Array) -> Iterator[Finding]:
    """Each visit's TD error, and its weight. An item's last errors make its priority."""
    site = replayed.recording.site(replayed.layers, *LOSSES)
    draws = Draws(replayed, errors, weights)
    has_memory = replayed.recording.world.has_memory
    item, size = ("sequence", "priority") if has_memory else ("step", "|last TD error|")
    drawing = Check("prioritized_sampling", f"P({item}) ~ {size}^alpha, alpha >= 0", site)
    rule = "sequence_weights" if has_memory else "importance_weights"
    weighing = Check(rule, f"weight ~ P({item})^-beta", site)

    misfit, mix, constant, exponent, weighted = _fit_priority(draws)
    log_priorities = draws.log_priorities(mix if exponent else 0.9, constant)
    alpha, deviation = _read_sampling(draws, log_priorities)
    prioritized = abs(alpha) > SIGMAS * deviation
    if deviation > 0.05:
        yield from (
            check.too_few(f"{item}s that were drawn twice") for check in (drawing, weighing)
        )
        return
    yield Setting("prioritized", prioritized)
    margin = 4 * deviation + 0.05
    sizes = []
    if prioritized:
        note, bounds = f"from how often {item}s are drawn", (alpha - margin, alpha + margin)
        sizes.append(Setting("priority_alpha", round(alpha, 2), note, bounds))
    if exponent:
        value = rounded(exponent, 0.01)
        sizes.append(Setting("importance_exponent", value, "alpha times beta", precision=0.03))
    if exponent > 0 and alpha > margin:
        value, bounds = exponent / alpha, (exponent / (alpha + margin), exponent / (alpha - margin))
        sizes.append(Setting("priority_beta", round(value, 2), "as uncertain as alpha", bounds))
    if exponent and draws.is_sequence:
        note = "priority = mix x the largest error + (1 - mix) x the mean one"
        sizes.append(Setting("priority_mix", round(float(mix), 2), note, precision=0.01))
        if misfit > MISFIT:  # all of these were read with R2D2's form
            note = "the priority is no mix of the largest and the mean error"
            sizes = [Setting(setting.name, NOT_READ, note) for setting in sizes]
        if misfit > OTHER_FORM:
            sizes[-1] = Setting("priority_mix", "other", note)
    yield from sizes

    found = f"P({item}) ~ {size}^{alpha:.2f}"
    example = f"a {item} with twice the error was drawn {2**alpha:.2f} times as often"
    example += f", and weighed {2**-exponent:.2f} times as much."
    if prioritized and alpha < 0:
        yield drawing.failed(faults.INVERTED_PRIORITIES, found, example)
    elif exponent and not prioritized:
        yield drawing.failed(faults.IGNORED_PRIORITIES, found, example)
    elif weighted and not prioritized:
        yield drawing.failed(faults.STRAY_PRIORITIES, f"{found}, with unequal weights", example)
    else:
        yield drawing.passed(found if prioritized else f"{item}s are drawn evenly")

    found = f"weight ~ {size}^{-exponent:.2f}" if exponent else "weight ~ 1, at any error"
    if prioritized and draws.varies_within and not exponent:
        yield weighing.failed(faults.IDLE_WEIGHTS, "weights differ within a sequence", example)
    elif prioritized and not exponent:
        yield weighing.failed(faults.IDLE_WEIGHTS, found, example)
    elif prioritized and exponent * alpha < 0:
        yield weighing.failed(faults.INVERTED_WEIGHTS, found, example)
    elif prioritized and exponent > alpha + SIGMAS * deviation + 0.05 > 0:
        yield weighing.failed(faults.OVERWEIGHTED, found, example)
    else:
        yield weighing.passed(found)


def judge_loss_weights(replayed: Replayed, losses: Array, weights: Array) -> Iterator[Finding]:
    """Rainbow's priority is the loss, which varies too little here to show in the draws."""
    check = Check(
        "importance_weights", "weight ~ last loss^-(alpha beta)", replayed.recording.site(())
    )
    found = _read_weights(Draws(replayed, losses, weights), mix=1.0, constant=0.0)
    if found.exponent and found.misfit < MISFIT:
        yield Setting("prioritized", True)
        yield Setting("importance_exponent", rounded(found.exponent, 0.01), precision=0.03)
    if found.exponent >= 0:
        yield check.passed("" if found.exponent else "weights do not follow the losses")
    else:
        example = f"a step with twice the loss weighed {2**-found.exponent:.2f} times as much."
        yield check.failed(
            faults.INVERTED_WEIGHTS, f"weight ~ last loss^{-found.exponent:.2f}", example
        )


def _read_sampling(draws: Draws, log_priorities: Array) -> tuple[float, float]:
    """Alpha and its deviation, by maximum likelihood among the items whose priority is known.

    At the most likely alpha, the drawn items' mean log priority equals the expected one. Only items
    of one length are compared, since a sampler may favour short ones whatever their errors.
    """
    latest, stepped_at, lengths = np.full((3, draws.item.max() + 1), np.nan)
    stepped_at[draws.item], lengths[draws.item] = draws.stepped_at, draws.length
    excess, variance = np.zeros(len(ALPHAS)), np.zeros(len(ALPHAS))
    oldest = (draws.time - draws.stepped_at).max()
    for rows in draws.updates:
        here = draws.item[rows]
        known = (draws.time[rows[0]] - stepped_at <= oldest) & (latest > SMALLEST_LOG_ERROR)
        for length in np.unique(lengths[here[known[here]]]):
            alike = known & (lengths == length)
            pool, drawn = latest[alike], latest[here[alike[here]]]
            chances = np.exp(ALPHAS[:, None] * pool)  # [alphas, pool]
            chances /= chances.sum(1, keepdims=True)
            expected = chances @ pool
            excess += drawn.sum() - len(drawn) * expected
            variance += len(drawn) * (chances @ pool**2 - expected**2)
        latest[here] = log_priorities[rows]
    alpha = float(np.interp(0, -excess, ALPHAS))
    return alpha, float(np.interp(alpha, ALPHAS, variance) + 1e-9) ** -0.5


def _fit_priority(draws: Draws) -> Weighting:
    """The mix and the constant that explain the weights best. A constant counts only if it fits."""
    mixes, by_misfit = MIXES if draws.is_sequence else [1.0], attrgetter("misfit")
    plain = min((_read_weights(draws, mix, 0.0) for mix in mixes), key=by_misfit)
    best = min((_read_weights(draws, plain.mix, each) for each in CONSTANTS), key=by_misfit)
    best = min((_read_weights(draws, mix, best.constant) for mix in mixes), key=by_misfit)
    return best if best.misfit < MISFIT else plain


def _read_weights(draws: Draws, mix: float, constant: float) -> Weighting:
    last = draws.before(draws.log_priorities(mix, constant))
    rows = (draws.weight > 0) & (last > SMALLEST_LOG_ERROR)
    if not rows.any():
        return Weighting(0.0, mix, constant, 0.0, False)
    update = np.unique(draws.time[rows], return_inverse=True)[1]
    sizes, weights = last[rows], np.log(draws.weight[rows])
    sizes, weights = sizes - group_mean(sizes, update), weights - group_mean(weights, update)
    differ = share(np.abs(weights) > 1e-3) > 0.2
    if not differ or abs(np.corrcoef(sizes, weights)[0, 1]) < 0.25:
        return Weighting(1.0, mix, constant, 0.0, differ)
    slope = float(np.median(weights[sizes != 0] / sizes[sizes != 0]))
    misfit = float(np.median(np.abs(weights - slope * sizes)))
    return Weighting(misfit, mix, constant, -slope, True)

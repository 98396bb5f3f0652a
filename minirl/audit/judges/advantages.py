"""Finds what multiplies each row's ratio, and which old policy that ratio is taken against.

A row's gradient is -weight * advantage * ratio. Normalisation is a line, so the right advantage and
the right ratio are those that put each update's rows on one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minirl.audit.judges.estimates import Estimate, from_targets
from minirl.audit.judges.fitting import fit_groups, group_mean, share
from minirl.audit.judges.played import MIN_BATCH, Played
from minirl.audit.judges.surrogate import ENOUGH, Surrogate
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.audit.table.visits import groups

RIGHT_RATIO = "exp(log p(now) - log p(when it acted))"
TOGETHER = "together"
TOLERANCE = 2e-3
Estimator = Callable[[Array, Array], Iterable[Estimate]]  # given what was used, and its groups


class Ratio(NamedTuple):
    formula: str
    values: Array  # [rows]
    is_right: bool = False
    limit: float | None = None  # of behaviour / target, in IMPACT's ratio


@dataclass(frozen=True)
class Advantages:
    estimate: Estimate
    ratio: Ratio
    axis: str  # which rows are normalised together
    scale: Array  # [rows]: weight * advantage = scale * estimate + shift
    shift: Array  # [rows]
    share: float  # of the rows that can tell, those that fit

    @property
    def ratios(self) -> Array:
        return self.ratio.values

    @property
    def weighted(self) -> Array:
        """Also where the clip hides it."""
        return np.asarray(self.scale * self.estimate.values + self.shift)

    @property
    def is_read(self) -> bool:
        """A flat line fits any estimate."""
        return self.share >= ENOUGH and share(np.abs(self.scale) > 1e-3 * np.abs(self.shift)) > 0.1


def read_advantages(
    played: Played, surrogate: Surrogate, estimates: Estimator, target_ratios: Sequence[Ratio] = ()
) -> Advantages:
    """The combination that fits best. Likely ones are tried first, and `target_ratios` all are."""
    all_ratios = [*target_ratios, *_ratios(played, surrogate)]
    together, *other_axes = _axes(played)
    forms = [(ratio, together) for ratio in all_ratios]
    forms += [(all_ratios[0], axis) for axis in other_axes]
    found = []
    for index, (ratio, (axis, group)) in enumerate(forms):
        used = shown_advantages(surrogate, ratio.values)
        for estimate in estimates(used, group):
            found.append(Advantages(estimate, ratio, axis, *_lines(used, estimate, group)))
            if found[-1].share > (0.9999 if played.recording.names.exact else ENOUGH):
                return found[-1]
        if index >= len(target_ratios) and any(advantages.is_read for advantages in found):
            break
    return max(found, key=lambda advantages: advantages.share)


def shown_advantages(surrogate: Surrogate, ratios: Array) -> Array:
    """Weight times advantage, as each row's gradient shows it. NaN where the row is clipped."""
    power, gradient = surrogate.power, surrogate.log_prob_gradient
    shown = -gradient / (power * ratios**power) if power else -gradient
    return np.where(surrogate.fits & (gradient != 0), shown, np.nan)


def find_swapped_actions(played: Played, surrogate: Surrogate, critic: Critic) -> Array | None:
    """The rows that score the wrong one of two actions, if some do.

    One's probability is 1 minus the other's, so the wrong ratio shows only as a flipped advantage.
    Then the squares of the advantages still fit: they are a parabola of the estimate.
    """
    if played.recording.actions.sizes != (2,) or not surrogate.power:
        return None
    used, group = shown_advantages(surrogate, np.exp(played.log_ratios())), played.group
    estimate = next(from_targets(played.scores, critic, True)).values
    rows = ~np.isnan(used + estimate) & (np.bincount(group)[group] > 2 * MIN_BATCH)
    if not rows.any():
        return None
    squares, powers = used[rows] ** 2, estimate[rows, None, None] ** np.arange(3)
    tolerance = TOLERANCE * group_mean(squares, group[rows])
    parabola, fits = fit_groups(squares[:, None], powers, group[rows], tolerance)
    centre = -parabola[:, 1] / (2 * parabola[:, 2])
    swapped = np.zeros(len(used), bool)
    swapped[rows] = used[rows] * (estimate[rows] - centre) < 0
    return swapped if share(fits) > ENOUGH and 0.02 < share(swapped[rows]) < 0.98 else None


def _ratios(played: Played, surrogate: Surrogate) -> Iterator[Ratio]:
    scores, log_prob, here = played.scores, played.family.log_prob, played.scores.observation
    now, policy = log_prob(scores.parameters, surrogate.actions), played.policy

    def against_actor_of(observations: Array) -> Array:
        old = log_prob(policy.acted(observations), played.drawn(observations))
        return np.asarray(np.exp(now - old))

    acted = log_prob(played.acted, surrogate.actions)
    yield Ratio(RIGHT_RATIO, np.exp(now - acted), True)
    if not surrogate.power:
        return
    before_round = policy.masked(policy.acting, here, scores.round_began)
    yield Ratio(RIGHT_RATIO, np.exp(now - log_prob(before_round, surrogate.actions)), True)
    # If another action is scored, that is the fault.
    yield Ratio(RIGHT_RATIO, against_actor_of(here), True)
    yield Ratio("exp(log p(now) - log p(now)), which is always 1", np.ones(len(now)))
    yield Ratio("exp(log p(now) - p(when it acted))", np.exp(now - np.exp(acted)))
    yield Ratio("p(now)", np.exp(now))
    for name, other in ("before", played.steps.previous), ("after", played.steps.following):
        yield Ratio(f"exp(log p(now) - log p(the step {name}))", against_actor_of(other[here]))


def _axes(played: Played) -> Iterator[tuple[str, Array]]:
    scores, steps, here = played.scores, played.steps, played.scores.observation
    yield TOGETHER, played.group
    if len(np.unique(steps.env[here])) > 1:
        acted = played.policy.acting.time_of_latest(here, steps.stepped_at[here])
        for name, column in ("env", steps.env[here]), ("time step", acted):
            yield f"for each {name} alone", groups(scores.round, scores.batch_size(), column)


def _lines(used: Array, estimate: Estimate, group: Array) -> tuple[Array, Array, float]:
    """Each row's scale and shift, which are its group's, and the share of rows on their line."""
    rows = ~np.isnan(used + estimate.values)
    rows &= np.bincount(group, rows)[group] >= MIN_BATCH
    lines, fitting = np.full((group.max() + 1, 2), np.nan), 0.0
    if rows.sum() > 0.2 * np.count_nonzero(~np.isnan(used)):
        columns = np.c_[estimate.values, np.ones(len(used))][rows, None]
        tolerance = TOLERANCE * np.sqrt(group_mean(used[rows] ** 2, group[rows]))
        lines[group[rows]], fits = fit_groups(used[rows, None], columns, group[rows], tolerance)
        fitting = share(fits)
    return lines[group, 0], lines[group, 1], fitting

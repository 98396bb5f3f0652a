"""A paper's thresholds, such as PPO's clip, from which rows they stopped."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.settings import Threshold
from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges.differences import statement
from minirl.audit.table import Array
from minirl.audit.table.statistics import bracket, roundest
from minirl.rules import faults

SIDES = {"clip_above": "above 1", "clip_below": "below 1"}
FAR = 0.7  # no clip is this wide
DRIFT = 0.01  # by which a clip on a schedule may have shrunk without a row showing it


class Limit(NamedTuple):
    """Of the rows that a threshold could stop."""

    reach: Array  # the largest threshold that stops each row
    free: Array
    stopped: Array
    bounds: tuple[float, float]  # between the furthest free row and the nearest stopped one


def judge_thresholds(fit: Fit) -> Iterator[Finding]:
    limits = {name: _limit(fit, name, one) for name, one in fit.model.of_kind(Threshold).items()}
    for name, limit in limits.items():
        if name in SIDES:
            yield _judge_side(fit, name, limit)
        elif (beyond := _passed_over(fit, limit)).any():
            site, found = fit.part.heads.recording.site(()), f"no one {name} sorts the rows"
            check = Check("policy_loss", statement(fit, "policy_loss"), site)
            yield check.failed(faults.OTHER_LOSS, found, _tell(fit, limit, beyond))
        elif limit.bounds[1] < math.inf:
            yield Setting(name, roundest(*limit.bounds), bounds=limit.bounds)
    if SIDES.keys() <= limits.keys():
        yield from _read_widths(*(limits[name].bounds for name in SIDES))


def _limit(fit: Fit, name: str, threshold: Threshold) -> Limit:
    """Each row's reach is found by bisection, all at once."""

    def loss(value: Array | float) -> Array:
        terms = fit.model.terms({**fit.numbers, name: value}).values()
        return np.sum([term.detach().numpy() for term in terms], 0)

    loose, time = loss(math.inf), fit.part.visits.time
    low, high = np.full((2, len(loose)), [[max(threshold.least, 1e-4)], [1e3]])
    reaches = np.abs(loss(low) - loose) > 0
    for _ in range(18 * reaches.any()):
        middle = np.sqrt(low * high)
        low, high = np.where(loss(middle) != loose, [middle, high], [low, middle])
    fits = fit.solution.misses <= fit.rows.tolerance  # in each form
    as_stopped, as_free = (side.any(0) for side in np.split(fits, 2))
    free, stopped = reaches & as_free & ~as_stopped, reaches & as_stopped & ~as_free
    return Limit(low, free, stopped, bracket(low[free], low[stopped], (time[free], time[stopped])))


def _passed_over(fit: Fit, limit: Limit) -> Array:
    """Free rows beyond a stopped one. Each update is taken alone, since there may be a schedule."""
    time = fit.part.visits.time
    nearest = np.full(time.max() + 1, np.inf)
    np.minimum.at(nearest, time[limit.stopped], limit.reach[limit.stopped])
    beyond = limit.free & (limit.reach > nearest[time] + 1e-3)
    allowed = fit.part.heads.recording.names.doubt * limit.free.sum()
    return np.asarray(beyond & (beyond.sum() > allowed))


def _tell(fit: Fit, limit: Limit, rows: Array) -> str:
    row = int(np.argmax(limit.reach * rows))
    step = fit.part.heads.steps.describe(fit.part.visits.observation[row])
    return (
        f"{step} was still pushed, though a limit of {limit.reach[row]:.4g} would have stopped it."
    )


def _judge_side(fit: Fit, name: str, limit: Limit) -> Result:
    heads, side = fit.part.heads, SIDES[name]
    site = heads.recording.site(heads.policy.layers, "clamp", "clip", "mul")
    check = Check(name, statement(fit, "objective"), site)
    if not limit.stopped.any() and (limit.reach[limit.free] > FAR).any():
        if fit.paper.penalty:
            return check.passed("there is no clip, and a KL penalty in its place")
        found = f"ratio x A, however far {side}"
        return check.failed(faults.NO_CLIP, found, _tell(fit, limit, limit.free))
    if not (limit.stopped.any() and limit.free.any()):
        return check.too_few(f"ratios far {side}")
    if (beyond := _passed_over(fit, limit)).any():
        found = "rows are stopped by something other than their ratio"
        return check.failed(faults.OTHER_CLIP, found, _tell(fit, limit, beyond))
    low, high = limit.bounds
    return check.passed(f"gains are free up to {low:.4f} {side}, and stopped from {high:.4f}")


def _read_widths(above: tuple[float, float], below: tuple[float, float]) -> Iterator[Setting]:
    low, high = max(above[0], below[0]), min(above[1], below[1])
    if low <= (1 + 2 * DRIFT) * high < math.inf:
        yield _width("clip", min(low, high), max(low, high))
    elif max(above[1], below[1]) < math.inf:
        yield _width("clip", *below)
        yield _width("clip_above", *above)
    elif min(above[0], below[0]) > FAR:
        yield Setting("clip", None, hidden=(max(above[0], below[0]), math.inf))


def _width(name: str, low: float, high: float) -> Setting:
    is_rough, bounds = high - low > 0.02 * high, (low, (1 + DRIFT) * high)
    return Setting(name, roundest(*bounds), bounds=bounds, wants_more=is_rough)

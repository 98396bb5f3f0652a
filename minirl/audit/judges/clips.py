"""PPO's clip, from which rows got a gradient on each side of a ratio of 1."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.advantages import Advantages
from minirl.audit.judges.fitting import bracket, roundest, share
from minirl.audit.judges.played import Played
from minirl.audit.judges.surrogate import Surrogate
from minirl.audit.table import Array
from minirl.rules import faults

OBJECTIVE = "min(ratio x A, clamp(ratio, 1 - clip, 1 + clip) x A)"
FAR = 0.7  # no clip is this wide
DRIFT = 0.01  # by which a clip on a schedule may have shrunk without a row showing it
DUAL_CLIP = 2.0  # from this ratio on, a loss may be stopped too (Ye et al., 2020)


class Side(NamedTuple):
    """The rows on one side of 1. A row *gains* if its advantage pushes it further out."""

    rule: str
    name: str
    distance: Array  # of each row's ratio from 1, towards this side
    free_gains: Array
    stopped_gains: Array
    stopped_losses: Array
    width: tuple[float, float]  # between the furthest free gain and the nearest stopped one


def judge_clip(played: Played, surrogate: Surrogate, advantages: Advantages) -> Iterator[Finding]:
    weighted, ratios, time = advantages.weighted, advantages.ratios, played.scores.time
    clear = surrogate.fits & (np.abs(weighted) > 0.05 * np.nanmedian(np.abs(weighted)))
    clear &= np.abs(weighted * ratios) > 2 * surrogate.resolution  # a large KL term hides others
    stopped = clear & (np.abs(surrogate.log_prob_gradient) < 0.02 * np.abs(weighted * ratios))
    gains = weighted * (ratios - 1) > 0
    if np.nanmedian(advantages.scale) < 0 and share(gains[stopped]) < 0.5:
        gains = ~gains  # the sign was flipped after the min, and that is reported as its own fault

    losses = clear & ~gains & (ratios > 1)
    if (stopped & losses).any() and ratios[stopped & losses].min() > DUAL_CLIP:
        bounds = ratios[losses & ~stopped].max(initial=1), ratios[stopped & losses].min()
        yield Setting("dual_clip", roundest(*bounds), bounds=bounds)
        clear &= ~losses

    def side(rule: str, name: str, distance: Array) -> Side:
        here = clear & (distance > 1e-4)
        free, held = here & gains & ~stopped, here & gains & stopped
        width = bracket(distance[free], distance[held], (time[free], time[held]))
        return Side(rule, name, distance, free, held, here & ~gains & stopped, width)

    sides = side("clip_above", "above 1", ratios - 1), side("clip_below", "below 1", 1 - ratios)
    for one in sides:
        yield _judge_side(played, advantages, one, has_penalty=bool(surrogate.penalty))
    yield from _read_widths(*(one.width for one in sides))


def _judge_side(played: Played, advantages: Advantages, side: Side, has_penalty: bool) -> Result:
    check = Check(side.rule, OBJECTIVE, played.site("clamp", "clip", "mul"))
    _, name, distance, free, stopped, stopped_losses, (low, high) = side
    # A stopped row's advantage is inferred, and is wrong about as often as the others' are.
    doubt = 2 * (1 - advantages.share) + (0 if played.recording.names.exact else 0.02)
    misread = doubt and 2 + doubt * (free | stopped).sum()

    def furthest(rows: Array) -> str:
        row = int(np.argmax(distance * rows))
        sign = "positive" if advantages.weighted[row] > 0 else "negative"
        return f"{played.describe(row)} had a ratio of {advantages.ratios[row]:.4g} and a {sign} A"

    if stopped_losses.sum() > misread:
        found = "clamp(ratio) x A" if stopped.any() else "max(ratio x A, clamp(ratio) x A)"
        example = f"{furthest(stopped_losses)}. It got no gradient, so it cannot come back."
        return check.failed(faults.CLIPPED_LOSSES, found, example)
    if stopped.sum() <= misread and (distance[free] > FAR).sum() > misread:
        if has_penalty:
            return check.passed("there is no clip, and a KL penalty in its place")
        example = f"{furthest(free)}, and was still pushed."
        return check.failed(faults.NO_CLIP, f"ratio x A, however far {name}", example)
    if np.abs(distance).max() < 1e-3 and played.scores.round[-1] > 3:
        return check.unread(obstacles.ONE_UPDATE)
    if stopped.sum() <= misread or not free.any():
        return check.too_few(f"ratios far {name}")

    time = played.scores.time  # the clip may be on a schedule, so each update is taken alone
    nearest_stopped = np.full(time.max() + 1, np.inf)
    np.minimum.at(nearest_stopped, time[stopped], distance[stopped])
    beyond = free & (distance > nearest_stopped[time] + 1e-3)
    if beyond.sum() > misread:
        found = "rows are stopped by something other than their ratio"
        example = f"{furthest(beyond)}. Nearer ones were stopped, and it was not."
        return check.failed(faults.OTHER_CLIP, found, example)
    return check.passed(f"gains are free up to {low:.4f} {name}, and stopped from {high:.4f}")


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

"""TD3's noise on the target's action: what the critic read, less what the target policy said."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.differences import numbers
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.proposals import Proposals
from minirl.audit.table.statistics import SIGMAS, rounded, roundest, share
from minirl.rules import faults

RIGHT = "action = clip(target policy(next) + clip(noise, -c, c), low, high), with each row's noise"
WIDEST_CLIP = 0.55  # of half the range. The paper's is 0.5.


def outside(actions: Array, bounds: Array) -> Array:
    margin = 1e-3 * np.ptp(bounds, axis=0)
    return np.asarray(((actions < bounds[0] - margin) | (actions > bounds[1] + margin)).any(1))


def judge_smoothing(proposals: Proposals, ahead: list[Answer], bounds: Array) -> Iterator[Finding]:
    """`ahead` are one target critic's answers, and `bounds` [2, dimensions] are in its units."""
    check, seen = Check("smoothing", RIGHT, ahead[0].output.site), proposals.of(ahead)
    plain, half = proposals.line[0] * seen.squashed + proposals.line[1], np.ptp(bounds, axis=0) / 2
    noise = (seen.action - plain) / half  # [N, dimensions]
    if not np.isfinite(noise + half).all():
        yield check.unread(obstacles.UNKNOWN_SQUASH)
        return
    if np.abs(noise).max() < 1e-4:
        yield Setting("target_noise", 0.0)
        yield check.passed("there is no noise")
        return
    # Near a bound, only the noise that points inwards shows whole.
    room = np.where(noise > 0, bounds[1] - plain, plain - bounds[0]) / half
    sizes = np.where(room > WIDEST_CLIP + 0.05, np.abs(noise), np.nan)
    if (count := (~np.isnan(sizes)).sum(0).min()) < 500:
        yield check.too_few("smoothed actions")
        return
    top, deviations = np.nanmax(sizes, 0), np.nanmedian(sizes, 0) / 0.6745  # as of a Gaussian
    is_clipped, error = (sizes > top - 1e-4).sum(0) >= 3, 1.2 * deviations.mean() / np.sqrt(count)
    last = sizes[-len(ahead[-1].observations) :, 0]
    last, upwards = last[~np.isnan(last)], share(noise[np.abs(noise) > 1e-4] > 0)
    at_limit = (seen.action == seen.action.min(0)) | (seen.action == seen.action.max(0))

    if outside(seen.action, bounds).any():
        wrong = faults.SMOOTHED_BOUNDS, "the noisy action leaves the bounds"
    elif (at_limit & (room > np.abs(noise) + 1e-3)).mean(0).max() > 0.01:
        wrong = faults.SMOOTHED_BOUNDS, "it is clipped to narrower bounds than the env's"
    elif len(last) > 8 and np.ptp(last) < 1e-4:
        wrong = faults.SHARED_NOISE, "all rows of an update get the same amount"
    elif abs(upwards - 0.5) > 0.2:
        wrong = faults.LOPSIDED_NOISE, f"{upwards:.0%} of the noise points up"
    elif np.ptp(deviations) > 2 * SIGMAS * error:
        wrong = faults.UNSCALED_NOISE, "it is not in proportion to each dimension's range"
    elif (~is_clipped & (top > WIDEST_CLIP)).any():
        wrong = faults.UNCLIPPED_NOISE, "it is not clipped"
    else:
        yield from _read(deviations.mean(), 4 * error, float(top.max()), bool(is_clipped.all()))
        yield check.passed()
        return
    said, read = (numbers(one[np.abs(noise).max(1).argmax()]) for one in (plain, seen.action))
    yield check.failed(*wrong, f"the target policy said {said}, and the critic read {read}.")


def _read(deviation: float, margin: float, top: float, is_clipped: bool) -> Iterator[Setting]:
    note, bounds = "of half the action's range", (deviation - margin, deviation + margin)
    if bounds[1] < top:  # or else most of it is clipped
        yield Setting("target_noise", roundest(*bounds), note, bounds)
    if is_clipped:
        yield Setting("target_noise_clip", rounded(top, 1e-3), note, precision=2e-3)
    else:
        yield Setting("target_noise_clip", None, "no noise reached one", hidden=(top, np.inf))

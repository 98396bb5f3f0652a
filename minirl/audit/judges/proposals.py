"""The actions that a critic reads: their units, and where the one in its target comes from."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.heads import Heads
from minirl.audit.table.statistics import SIGMAS, close, consensus, rounded, roundest, share
from minirl.rules import faults

ONLY_OF_A_BOX = "critic_action", "next_action", "squashing", "reparameterization"
MIN_STEPS = 30  # that the policy played
WIDEST_CLIP = 0.55  # of half the range. The paper's is 0.5.
SMOOTHING = (
    "action = clip(target policy(next) + clip(noise, -c, c), low, high), with noise for each row"
)


def judge_proposals(heads: Heads) -> Iterator[Finding]:
    critiques, copies = heads.roles.critiques, heads.replayed.copies
    stored = [
        a for a in critiques if not a.output.source and a.output.layers in heads.roles.critics
    ]
    result, line = _judge_stored(heads, stored)
    actions = heads.recording.actions
    bounds = np.sort(line[0] * [actions.low, actions.high] + line[1], 0)  # in the critic's units
    yield (
        units := _judge_units(heads, result, line, bounds) if result.verdict == "pass" else result
    )

    ahead = [answer for answer in critiques if answer.output.layers in copies]
    if not ahead:  # which is a fault of another rule
        ahead = [a for a in heads.proposals.climbed if a.output.slope is None]
    yield (fresh := _judge_next(heads, ahead) if ahead else Check("next_action").too_few("targets"))
    if not heads.policy.family and fresh.verdict == "pass" and units.verdict != "fail":
        is_read = not np.isnan(heads.proposals.line).any() and np.isfinite(bounds).all()
        own = [answer for answer in ahead if answer.output.layers == ahead[0].output.layers]
        yield from (
            _judge_smoothing(heads, own, bounds)
            if is_read
            else [Check("smoothing").unread(obstacles.UNKNOWN_SQUASH)]
        )


def _judge_stored(heads: Heads, stored: list[Answer]) -> tuple[Result, Array]:
    """-> also [2, dimensions]: what the critic read = line[0] * what the env got + line[1]."""
    check = Check(
        "critic_action",
        "the critic reads one fixed scale and shift of the env's action",
        stored[0].output.site,
    )
    here, read = np.concatenate([a.observations for a in stored]), heads.proposals.of(stored).action
    here, read = here[heads.steps.real[here]], read[heads.steps.real[here]].astype(float)
    sent = heads.steps.action[here]
    found = [
        consensus(y, np.c_[x, np.ones(len(x))], 1e-4) for x, y in zip(sent.T, read.T, strict=True)
    ]
    line, fits = np.stack([one for one, _ in found], 1), np.all([rows for _, rows in found], 0)
    if share(~fits) <= heads.recording.names.doubt:
        return check.passed(), line
    row = int(np.argmax(~fits))
    shown = f"{heads.steps.describe(here[row])} sent {_numbers(sent[row])} to the env, and the critic read {_numbers(read[row])}."
    text = f"{(~fits).sum()} of {len(fits)} stored actions are not on the line of the others"
    return check.failed(faults.STORED_ACTION, text, shown), line


def _judge_units(heads: Heads, passed: Result, line: Array, bounds: Array) -> Result:
    """The policy's actions must reach the critic as they would by way of the env and the buffer."""
    proposals, policy, steps = heads.proposals, heads.policy, heads.steps
    if not proposals.climbed:
        return passed
    check = Check(
        passed.rule,
        "the policy's actions and the stored ones are in the same units",
        proposals.climbed[0].output.site,
    )
    proposed = proposals.of(proposals.climbed).action
    if (outside := _outside(proposed, bounds)).any():
        shown = f"it read {_numbers(proposed[outside.argmax()])}, and the env's bounds are {_numbers(bounds[0])} to {_numbers(bounds[1])} in those units."
        return check.failed(
            faults.ACTION_UNITS,
            "the policy gives the critic actions that the env never gets",
            shown,
        )
    here = np.flatnonzero(heads.recording.playing & (steps.shown_at > heads.errors.time[0]))
    made = (
        np.tanh(policy.draws.latest(here, steps.stepped_at[here]))
        if policy.family
        else policy.acted(here)
    )
    known = ~np.isnan(made).any(1)
    if known.sum() < MIN_STEPS or not np.isin(here[known], heads.errors.observation).any():
        return check.too_few("steps that the policy played")
    proposed, stored = (
        one[0] * x[known] + one[1]
        for one, x in ((proposals.line, made), (line, steps.action[here]))
    )
    for column, (x, y) in enumerate(zip(proposed.T, stored.T, strict=True)):
        if np.isnan(x).any() or not np.ptp(x):
            continue
        (slope, offset), variances = np.polyfit(x, y, 1, cov=True)
        # Noise that is clipped flattens the line a little, and may have a mean for a while.
        margin = (1e-3 if policy.family else 0.35) + SIGMAS / 2 * np.sqrt(variances[0, 0])
        shift = abs(slope * x.mean() + offset - x.mean()) / np.ptp(bounds[:, column])
        if abs(slope - 1) > margin or shift > 0.6 * margin:
            found = f"stored action = {slope:.2g} x the policy's + {offset:.2g}"
            shown = f"{steps.describe(here[known][0])}: the critic would read {x[0]:.4g} from the policy, and {y[0]:.4g} from the buffer."
            return check.failed(faults.ACTION_UNITS, found, shown)
    return passed


def _judge_next(heads: Heads, ahead: list[Answer]) -> Result:
    drawn = "a new sample of the policy" if heads.policy.family else "the target policy's"
    check = Check(
        "next_action",
        f"the target's action is {drawn} at the same observation",
        ahead[0].output.site,
    )
    ahead = [answer for answer in ahead if answer.time > heads.errors.time[0]] or ahead
    here, seen = (
        np.concatenate([answer.observations for answer in ahead]),
        heads.proposals.of(ahead),
    )
    line = heads.proposals.line
    moved = ~close(seen.action, line[0] * seen.squashed + line[1], 1e-3) & ~np.isnan(line[0])
    problems = {
        "it does not come from the policy": np.isnan(seen.observation[:, 0]),
        "it is the policy's at another observation": (seen.observation[:, 0] != here) & (here >= 0),
        "it is not sampled": np.isnan(seen.squashed).any(1),
        "it is not tanh of the sample, scaled as in the actor's loss": moved.any(1)
        & bool(heads.policy.family),
    }
    for found, rows in problems.items():
        if share(rows) > heads.recording.names.doubt:
            shown = f"a target critic was asked about {_numbers(seen.action[rows.argmax()])} after {heads.steps.describe(heads.steps.previous[here[rows.argmax()]])}."
            return check.failed(faults.OTHER_NEXT_ACTION, found, shown)
    return check.passed()


def _judge_smoothing(heads: Heads, ahead: list[Answer], bounds: Array) -> Iterator[Finding]:
    check, line = Check("smoothing", SMOOTHING, ahead[0].output.site), heads.proposals.line
    seen, half = heads.proposals.of(ahead), np.ptp(bounds, axis=0) / 2
    plain = line[0] * seen.squashed + line[1]
    noise = (seen.action - plain) / half  # [N, dimensions], as is all below
    if np.abs(noise).max() < 1e-4:
        yield Setting("target_noise", 0.0)
        yield check.passed("there is no noise")
        return
    # Near a bound, only the noise that points inwards shows whole.
    room = np.where(noise > 0, bounds[1] - plain, plain - bounds[0]) / half
    sizes = np.where(room > WIDEST_CLIP + 0.05, np.abs(noise), np.nan)
    counts, deviations = (~np.isnan(sizes)).sum(0), np.nanmedian(sizes, 0) / 0.6745
    if counts.min() < 500:
        yield check.too_few("smoothed actions")
        return
    top = np.nanmax(sizes, 0)
    is_clipped, error = (
        (sizes > top - 1e-4).sum(0) >= 3,
        1.2 * deviations.mean() / np.sqrt(counts.min()),
    )
    last = sizes[-len(ahead[-1].observations) :, 0]
    last, upwards = last[~np.isnan(last)], share(noise[np.abs(noise) > 1e-4] > 0)
    at_limit = np.any([seen.action == one for one in (seen.action.min(0), seen.action.max(0))], 0)
    is_cut_short = ((at_limit & (room > np.abs(noise) + 1e-3)).sum(0) > 0.01 * len(noise)).any()
    problems = [
        (
            _outside(seen.action, bounds).any(),
            faults.SMOOTHED_BOUNDS,
            "the noisy action leaves the bounds",
        ),
        (
            is_cut_short,
            faults.SMOOTHED_BOUNDS,
            "the noisy action is clipped to narrower bounds than the env's",
        ),
        (
            len(last) > 8 and np.ptp(last) < 1e-4,
            faults.SHARED_NOISE,
            "all rows of an update get the same amount",
        ),
        (abs(upwards - 0.5) > 0.2, faults.LOPSIDED_NOISE, f"{upwards:.0%} of the noise points up"),
        (
            np.ptp(deviations) > 2 * SIGMAS * error,
            faults.UNSCALED_NOISE,
            "it is not in proportion to each dimension's range",
        ),
        ((~is_clipped & (top > WIDEST_CLIP)).any(), faults.UNCLIPPED_NOISE, "it is not clipped"),
    ]
    row = np.abs(noise).max(1).argmax()
    shown = f"the target policy said {_numbers(plain[row])}, and the critic read {_numbers(seen.action[row])}."
    if wrong := [(fault, found) for is_there, fault, found in problems if is_there]:
        yield check.failed(*wrong[0], shown)
        return
    low, high = deviations.mean() - 4 * error, deviations.mean() + 4 * error
    note, limit = "of half the action's range", float(top.max())
    if high < limit:  # or else most of it is clipped
        yield Setting("target_noise", roundest(low, high), note, (low, high))
    if is_clipped.all():
        yield Setting("target_noise_clip", rounded(limit, 1e-3), note, precision=2e-3)
    else:
        yield Setting("target_noise_clip", None, "no noise reached one", hidden=(limit, np.inf))
    yield check.passed()


def _outside(actions: Array, bounds: Array) -> Array:
    margin = 1e-3 * np.ptp(bounds, axis=0)
    return np.asarray(((actions < bounds[0] - margin) | (actions > bounds[1] + margin)).any(1))


def _numbers(action: Array) -> str:
    return f"[{', '.join(f'{number:.4g}' for number in action.round(9) + 0)}]"

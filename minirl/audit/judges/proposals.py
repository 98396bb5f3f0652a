"""The actions that a critic reads: their units, and where the one in its target comes from."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Result
from minirl.audit.judges.differences import numbers
from minirl.audit.judges.smoothing import judge_smoothing, outside
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.heads import Heads
from minirl.audit.table.statistics import SIGMAS, close, consensus, share
from minirl.rules import faults

ONLY_OF_A_BOX = "critic_action", "next_action", "squashing", "reparameterization"
MIN_STEPS = 30  # that the policy played
SAME_UNITS = "the critic reads one fixed scale and shift of the env's action"


def judge_proposals(heads: Heads) -> Iterator[Finding]:
    roles, actions = heads.roles, heads.recording.actions
    own = [answer for answer in roles.critiques if answer.output.layers in roles.critics]
    units, line = _judge_stored(heads, [answer for answer in own if not answer.output.source])
    bounds = np.sort(line[0] * [actions.low, actions.high] + line[1], 0)  # in the critic's units
    if units.verdict == "pass" and heads.proposals.climbed:
        units = _judge_proposed(heads, line, bounds)
    yield units

    ahead = [answer for answer in roles.critiques if answer.output.layers in heads.replayed.copies]
    # To have no target network is a fault of another rule.
    ahead = ahead or [answer for answer in heads.proposals.climbed if answer.output.slope is None]
    yield (fresh := _judge_next(heads, ahead) if ahead else Check("next_action").too_few("targets"))
    if not heads.policy.family and fresh.verdict == "pass" and units.verdict != "fail":
        first = [answer for answer in ahead if answer.output.layers == ahead[0].output.layers]
        # A target actor that is made of plain tensors is known only from its second use on.
        yield from judge_smoothing(heads.proposals, [a for a in first if a.output.source], bounds)


def _judge_stored(heads: Heads, stored: list[Answer]) -> tuple[Result, Array]:
    """-> also [2, dimensions]: what the critic read = line[0] * what the env got + line[1]."""
    check, steps = Check("critic_action", SAME_UNITS, stored[0].output.site), heads.steps
    here, read = np.concatenate([a.observations for a in stored]), heads.proposals.of(stored).action
    here, read = here[steps.real[here]], read[steps.real[here]].astype(float)
    sent, ones = steps.action[here], np.ones(len(here))
    found = [consensus(y, np.c_[x, ones], 1e-4) for x, y in zip(sent.T, read.T, strict=True)]
    line, fits = np.stack([one for one, _ in found], 1), np.all([rows for _, rows in found], 0)
    if share(~fits) <= heads.recording.names.doubt:
        return check.passed(), line
    row = int(np.argmax(~fits))
    shown = f"{steps.describe(here[row])} sent {numbers(sent[row])} to the env"
    shown += f", and the critic read {numbers(read[row])}."
    text = f"{(~fits).sum()} of {len(fits)} stored actions are not on the line of the others"
    return check.failed(faults.STORED_ACTION, text, shown), line


def _judge_proposed(heads: Heads, line: Array, bounds: Array) -> Result:
    """The policy's actions must reach the critic as they would by way of the env and the buffer."""
    proposals, policy, steps = heads.proposals, heads.policy, heads.steps
    check = Check("critic_action", SAME_UNITS, proposals.climbed[0].output.site)
    read = proposals.of(proposals.climbed).action
    if (beyond := outside(read, bounds)).any():
        found = "the policy gives the critic actions that the env never gets"
        shown = f"it read {numbers(read[beyond.argmax()])}, and in those units the env's bounds"
        shown += f" are {numbers(bounds[0])} and {numbers(bounds[1])}."
        return check.failed(faults.ACTION_UNITS, found, shown)
    chosen = heads.recording.playing & heads.recording.shown_for_acting(policy.acting_answers)
    here = np.flatnonzero(chosen & (steps.shown_at > heads.errors.time[0]))
    draws = policy.draws.latest(here, steps.stepped_at[here])
    made = np.tanh(draws) if policy.family else policy.acted(here)
    here, made = here[known := ~np.isnan(made).any(1)], made[known]
    if len(here) < MIN_STEPS or not np.isin(here, heads.errors.observation).any():
        return check.too_few("steps that the policy played")
    proposed = proposals.line[0] * made + proposals.line[1]
    stored = line[0] * steps.action[here] + line[1]
    for x, y, width in zip(proposed.T, stored.T, np.ptp(bounds, axis=0), strict=True):
        if np.ptp(x) > 0:
            (slope, offset), variances = np.polyfit(x, y, 1, cov=True)
            # Noise that is clipped flattens the line a little, and may have a mean for a while.
            margin = (1e-3 if policy.family else 0.35) + SIGMAS / 2 * np.sqrt(variances[0, 0])
            if abs(slope - 1) > margin or abs(np.mean(y - x)) > 0.6 * margin * width:
                found = f"stored action = {slope:.2g} x the policy's + {offset:.2g}"
                shown = f"{steps.describe(here[0])}: the critic would read {x[0]:.4g} from the "
                shown += f"policy, and {y[0]:.4g} from the buffer."
                return check.failed(faults.ACTION_UNITS, found, shown)
    return check.passed()


def _judge_next(heads: Heads, ahead: list[Answer]) -> Result:
    is_drawn, line, steps = bool(heads.policy.family), heads.proposals.line, heads.steps
    right = "a new sample of the policy" if is_drawn else "the target policy's"
    right = f"the target's action is {right} at the next observation"
    check = Check("next_action", right, ahead[0].output.site)
    ahead = [answer for answer in ahead if answer.time > heads.errors.time[0]] or ahead
    here, seen = np.concatenate([a.observations for a in ahead]), heads.proposals.of(ahead)
    moved = ~close(seen.action, line[0] * seen.squashed + line[1], 1e-3) & ~np.isnan(line[0])
    for found, rows in {
        "it does not come from the policy": np.isnan(seen.observation[:, 0]),
        "it is the policy's at another observation": (seen.observation[:, 0] != here) & (here >= 0),
        "it is not sampled": np.isnan(seen.squashed).any(1),
        "it is not tanh of the sample, scaled as in the actor's loss": moved.any(1) & is_drawn,
    }.items():
        if share(rows) > heads.recording.names.doubt:
            shown = f"after {steps.describe(steps.previous[here[rows.argmax()]])}, a target critic"
            shown += f" was asked about {numbers(seen.action[rows.argmax()])}."
            return check.failed(faults.OTHER_NEXT_ACTION, found, shown)
    return check.passed()

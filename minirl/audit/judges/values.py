"""The loss on a value or a Q-value: whether its target is detached, its shape, and its clip."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import ANYTHING, Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table.errors import Errors
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.audit.table.statistics import bracket, group_mean, rounded, roundest, share
from minirl.audit.table.visits import groups
from minirl.rules import faults

CLIPPED_ERROR = "((V - target)^2, (old + clamp(V - old) - target)^2)"
HUBER_OPERATIONS = {
    "huber_loss",
    "smooth_l1_loss",
    "abs",
}  # without one of these, no loss is Huber's


def judge_detached(roles: Roles, errors: Errors) -> Result:
    """With detached targets, a loss is a sum of terms that each hold one output."""
    recording, layers = roles.recording, roles.value_layers
    coupled = [
        {
            answer.kind
            for answer, derivative in update.derivatives
            if derivative.coupled and recording.is_optimized(answer)
        }
        for update in recording.updates
        # Twins are both coupled to a target network that is harmlessly left in the graph.
        if not roles.has_twins or all(recording.is_optimized(a) for a, _ in update.derivatives)
    ]
    pairs = [kinds for kinds in coupled if len(kinds) > 1]
    if any(kinds & roles.policy_kinds for kinds in pairs):
        right = "loss = -advantage.detach() x ..."
        check = Check("detached_targets", right, recording.site(layers, "mul"))
        found = "loss = -advantage x ..., with the value in the advantage's graph"
        example = (
            f"in {len(pairs)} of {len(coupled)} updates, the policy's loss trained the critic."
        )
        return check.failed(faults.ATTACHED_ADVANTAGE, found, example)
    right = "loss = (value - target.detach())^2"
    check = Check("detached_targets", right, recording.site(layers, *LOSSES))
    if pairs or share((errors.tangled & (errors.columns < 2))[errors.trained]) > 0.05:
        row = int(np.argmax(np.abs(errors.gradient) * (errors.tangled | bool(pairs))))
        found = "loss = (value - target)^2, with a value in the target's graph"
        example = (
            f"{recording.steps.describe(errors.observation[row])}: its gradient, "
            f"{errors.gradient[row]:.4g}, changes with the value of another row."
        )
        return check.failed(faults.ATTACHED_TARGET, found, example)
    return check.passed()


def judge_value_loss(roles: Roles, errors: Errors) -> Iterator[Finding]:
    recording, curved = roles.recording, errors.weight != 0
    sizes = np.abs(errors.target - errors.value)
    straight = ~curved & (errors.gradient != 0)
    uses = {operation.name for operation in recording.operations_on(roles.value_layers)}
    hidden = (
        ANYTHING if uses & HUBER_OPERATIONS and not straight.any() else None
    )  # no error got that large
    yield Setting("loss", "huber" if straight.any() else "squared", hidden=hidden)
    if straight.any():
        # Beyond delta, the gradient is weight * delta. Importance weights hide the weight there.
        typical_weight = group_mean(errors.weight, groups(errors.time), curved)
        deltas = np.abs(errors.gradient / typical_weight)[straight & (typical_weight != 0)]
        is_exact = len(deltas) and np.ptp(deltas) < 0.01 * deltas.max()
        delta = deltas[0] if is_exact else 1.01 * np.nanmax(sizes)
        yield Setting("huber_delta", rounded(delta, 0.011))

    site = recording.site(roles.value_layers, *LOSSES)
    check = Check("value_loss", "loss = + (value - target)^2", site)
    if share(errors.weight[curved] > 0) > 0.5:
        yield check.passed()
        return
    row = int(np.nanargmax(sizes))
    example = (
        f"{recording.steps.describe(errors.observation[row])}: its value, {errors.value[row]:.4g}, "
        f"is pushed away from its target, {errors.target[row]:.4g}."
    )
    yield check.failed(faults.MAXIMIZED_ERROR, "loss = - (value - target)^2", example)


def judge_value_clipping(heads: Heads, units_move: bool, lags: bool) -> Iterator[Finding]:
    critic = heads.critic
    site = critic.recording.site(heads.roles.value_layers, "clamp", "clip")
    check = Check("value_clipping", f"max{CLIPPED_ERROR}", site)
    errors, steps = critic.errors, critic.steps
    here = errors.observation
    # A batch may also hold a row only for its value: one to come, or one of another learner's.
    is_theirs = critic.recording.seen_elsewhere[here] & (critic.first_trained[here] < 0)
    errors = errors[steps.real[here] & (steps.stepped_at[here] < errors.time) & ~is_theirs]
    old = critic.value_before_round(errors.observation, errors)[:, 0]
    if lags:  # the old values may be the actor's. Rows are stopped only far from theirs.
        both = old, critic.value_when_played(errors.observation)[:, 0]
        old = max(
            both, key=lambda x: np.nanmin(np.abs(errors.value - x)[~errors.trained], initial=9)
        )
    move, wanted = errors.value - old, critic.target_of(errors.observation, errors) - old
    distance, stopped = np.abs(move), ~errors.trained & ~np.isnan(move)
    if stopped.sum() <= (0 if critic.recording.names.exact else 0.01 * len(errors)):
        if (distance > 0.5).any() or not (distance > 0).any():
            yield Setting("value_clip", None, hidden=(np.nanmax(distance, initial=0), np.inf))
            yield check.passed("values are not clipped")
        else:
            yield check.too_few("values far from their old ones")
        return

    if units_move:
        yield check.unread(obstacles.MOVING_UNITS)
        return

    # Every form stops a value that has gone far towards its target, and none stops a near one.
    towards = (move * wanted > 0) & (distance < np.abs(wanted))
    free, time = towards & ~stopped, errors.time
    low, high = bracket(distance[free], distance[stopped], (time[free], time[stopped]))
    wrong = (free & (distance > 1.5 * high + 1e-3)) | (stopped & (distance < 0.2 * low + 1e-6))
    if wrong.sum() <= 0.01 * stopped.sum() and high < np.inf:
        stops_both_ways = (stopped & (move * wanted < 0)).any()
        yield Setting("value_clip", roundest(low, high), bounds=(low, high))
        yield Setting("value_clipping", "plain" if stops_both_ways else "pessimistic")
        yield check.passed(f"a value is stopped from {high:.4f} away from its old one")
        return
    row = int(np.argmax(wrong * (distance + 1)))
    other = "values are stopped by something other than their distance from the old ones"
    found = other if (stopped & towards).any() else f"min{CLIPPED_ERROR}"
    example = (
        f"{critic.steps.describe(errors.observation[row])}: its value went from {old[row]:.4g} to "
        f"{errors.value[row]:.4g}, and it got {'no' if stopped[row] else 'a'} gradient."
    )
    yield check.failed(faults.WRONG_VALUE_CLIP, found, example)

"""The loss on a value or a Q-value: whether its target is detached, its shape, and its clip."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.fitting import bracket, group_mean, rounded, roundest, share
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table.critic import Critic
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Roles
from minirl.audit.table.visits import groups


def judge_detached(roles: Roles, errors: Errors) -> Result:
    """A loss of detached targets is a sum of terms, each of which has one output in it."""
    recording, rule = roles.recording, "detached_targets"
    assert roles.value is not None
    layers = roles.value.output.layers
    coupled = [
        [
            answer
            for answer, slope in update.slopes
            if slope.coupled and recording.is_optimized(answer)
        ]
        for update in recording.updates
    ]
    pairs = [answers for answers in coupled if len({answer.kind for answer in answers}) > 1]
    expected = "the gradient of a row's value depends on that value alone"
    if any(answer.kind in roles.policy_kinds for answers in pairs for answer in answers):
        return Result(
            rule,
            "fail",
            "loss = -advantage.detach() x ...",
            "loss = -advantage x ..., with the value in the advantage's graph",
            "the advantage carries a gradient",
            f"in {len(pairs)} of {len(coupled)} updates, the policy's loss also trained the critic",
            "Detach the advantage, or compute it under `torch.no_grad()`.",
            recording.site(layers, "mul"),
        )
    if pairs or share(errors.tangled[errors.trained]) > 0.05:
        row = int(np.argmax(np.abs(errors.gradient) * (errors.tangled | bool(pairs))))
        return Result(
            rule,
            "fail",
            "loss = (value - target.detach())^2",
            "loss = (value - target)^2, with a value in the target's graph",
            "the target carries a gradient",
            f"{recording.steps.describe(errors.observation[row])}: its gradient, "
            f"{errors.gradient[row]:.4g}, changes with the value of another row.",
            "Compute targets under `torch.no_grad()`. As it is, the future is pulled to the past too.",
            recording.site(layers, *LOSSES),
        )
    if not errors.weight.any():
        obstacle = "the value loss has no second derivative, so it shows no target"
        return unread(rule, obstacle, "Use a squared or a Huber loss for the audit.")
    return passed(rule, expected, expected)


def judge_value_loss(roles: Roles, errors: Errors) -> Iterator[Finding]:
    assert roles.value is not None
    curved, update = errors.weight != 0, groups(errors.time)
    straight = ~curved & (errors.gradient != 0)
    yield Setting("loss", "huber" if straight.any() else "squared")
    if straight.any():
        largest = np.abs(errors.target - errors.value)[curved].max()
        typical = np.abs(errors.gradient / (group_mean(errors.weight, update, curved) + 1e-30))
        bend = float(np.median(typical[straight]))
        weighted = not np.allclose(typical[straight], bend, 0.5) or bend < largest * 0.999
        yield Setting(
            "huber_delta", rounded(largest * 1.01, 0.011) if weighted else rounded(bend, 0.02)
        )
    if share(errors.weight[curved] > 0) > 0.5:
        yield passed("value_loss", "loss = + (value - target)^2")
        return
    row = int(np.nanargmax(np.abs(errors.target - errors.value)))
    yield Result(
        "value_loss",
        "fail",
        "loss = + (value - target)^2",
        "loss = - (value - target)^2",
        "the value loss is maximised",
        f"{roles.recording.steps.describe(errors.observation[row])}: its value, "
        f"{errors.value[row]:.4g}, is pushed away from its target, {errors.target[row]:.4g}.",
        "Add the value loss to what you minimise. The paper's objective is one to maximise.",
        roles.recording.site(roles.value.output.layers, *LOSSES),
    )


def judge_value_clipping(critic: Critic) -> Iterator[Finding]:
    rule, errors = "value_clipping", critic.errors
    errors = errors[critic.steps.real[errors.observation]]
    old = critic.values.latest(errors.observation, errors.round_began)[:, 0]
    move, wanted = errors.value - old, critic.target_at(errors) - old
    distance, stopped = np.abs(move), ~errors.trained & ~np.isnan(move)
    if stopped.sum() <= (0 if critic.recording.names.exact else 0.01 * len(errors)):
        if np.nanmax(distance) < 0.5:
            yield too_few(rule, "values far from their old ones")
            return
        yield Setting("value_clip", None)
        yield passed(rule, "values are not clipped")
        return
    # Every form stops a value that has gone far towards its target, and none stops a near one.
    towards = (move * wanted > 0) & (distance < np.abs(wanted))
    free, held = towards & ~stopped, stopped
    low, high = bracket(distance[free], distance[held], (errors.time[free], errors.time[held]))
    wrong = (free & (distance > 1.5 * high + 1e-3)) | (stopped & (distance < 0.2 * low + 1e-6))
    if wrong.sum() <= 0.01 * stopped.sum() and high < np.inf:
        kind = "plain" if (stopped & (move * wanted < 0)).any() else "pessimistic"
        yield Setting("value_clip", roundest(low, high), bounds=(low, high))
        yield Setting("value_clipping", kind)
        yield passed(rule, f"a value is stopped from {high:.4f} away from its old one")
        return
    row = int(np.argmax(wrong * (distance + 1)))
    optimistic = not (stopped & towards).any()
    yield Result(
        rule,
        "fail",
        "max((V - target)^2, (old + clamp(V - old) - target)^2)",
        "min((V - target)^2, (old + clamp(V - old) - target)^2)"
        if optimistic
        else "values are stopped by something other than their distance from the old ones",
        "the value clip stops the wrong rows",
        f"{critic.steps.describe(errors.observation[row])}: its value went from {old[row]:.4g} to "
        f"{errors.value[row]:.4g}, and it got {'no' if stopped[row] else 'a'} gradient.",
        "Clamp the change from the old value, and take the larger of the two errors.",
        critic.recording.site(critic.layers, "clamp", "clip"),
    )

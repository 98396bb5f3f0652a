"""Faults in a policy's loss: its action, advantage, ratio and clip. p is a paper, s a step."""

from typing import Any

import numpy as np
import torch

from minirl.audit.engine.fit import Fit, evaluate, refit
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array
from minirl.audit.table.statistics import consensus, share
from minirl.audit.table.visits import groups
from minirl.audit.variants import ADVANTAGE, faults_of
from minirl.rules import faults

FAULTS: list[Variant] = []


def _unstretched(step: Step, drawn: Any) -> Any:
    """The env's actions on the policy's scale, for a script that clips and may then stretch."""
    columns = []
    for own, sent in zip(drawn.numpy().T, step.steps.action[step.here].T, strict=True):
        inside = (sent > sent.min()) & (sent < sent.max())
        line, _ = consensus(own[inside], np.c_[sent, np.ones(len(sent))][inside])
        columns.append(np.polyval(line, sent))
    return tensor(np.stack(columns, 1))


def _of_action(step: Step, other: Step) -> Any:
    return torch.where(other.exists, step.policy.log_prob(other.action), torch.nan)


def _of_new_draw(_: Any, step: Step, __: Any) -> Any:
    return step.policy.log_prob(tensor(step.heads.policy.draws.latest(step.here, step.visits.time)))


add = faults_of(FAULTS, "scored_action", "log_prob", "centre")
for found, log_prob in {
    "the most likely action": lambda p, s, _: s.policy.log_prob(s.policy.mode.detach()),
    "the action of the step before": lambda p, s, _: _of_action(s, s.previous),
    "the action of the step after": lambda p, s, _: _of_action(s, s.following),
}.items():
    add(faults.OTHER_ACTION, f"log p({found})", log_prob)
add = faults_of(FAULTS, "scored_action", "log_prob", "centre", "box")
add(faults.OTHER_ACTION, "log p(an action that is drawn anew)", _of_new_draw)
add = faults_of(FAULTS, "scored_action", "step.action", "centre", "box")
add(faults.CLIPPED_ACTION, "log p(the action after clipping)", _unstretched)


def _near(paper: Any, step: Step, advantage: Any, _: Any) -> Any:
    """The objective of rows that no clip has reached, where a fault hides which it would stop."""
    if not hasattr(paper, "ratio"):
        return advantage * paper.log_prob(step)
    ratio = paper.ratio(step)
    return (advantage * ratio).masked_fill(ratio.log().abs() > 0.08, torch.nan)


def _per_env(step: Step) -> Array:
    return groups(step.visits.round, step.visits.size, step.steps.env[step.here])


def _per_time_step(step: Step) -> Array:
    acted = step.heads.policy.acting.time_of_latest(step.here, step.steps.stepped_at[step.here])
    return groups(step.visits.round, step.visits.size, acted)


def _needs_its_axis(fit: Fit) -> bool:
    """The same rows must not fit with one mean for each update."""
    if not fit.is_clean or fit.fits.sum() < 90:
        return False
    together = {k: v for k, v in fit.variants.items() if v.fault != faults.ONE_AXIS}
    together["near"] = Variant("near", {"objective": _near})
    return refit(evaluate(fit.part, together, {})).share_wrong > 0.5


add = faults_of(FAULTS, ADVANTAGE, "advantage", "critic")
add(faults.NO_BASELINE, "target", lambda p, s, _: s.seen_target)
add(faults.NO_BASELINE, "target - V(next)", lambda p, s, _: s.seen_target - s.next.value)
add(faults.NO_BASELINE, "target + V(t)", lambda p, s, _: s.seen_target + s.value)
add(faults.SHIFTED_ADVANTAGE, "A(t+1)", lambda p, s, _: s.following.seen_target - s.following.value)
add(faults.SHIFTED_ADVANTAGE, "A(t-1)", lambda p, s, _: s.previous.seen_target - s.previous.value)
faults_of(FAULTS, ADVANTAGE, "advantage")(
    faults.BROADCAST_ADVANTAGES,
    "the same for all rows of an update",
    lambda p, s, right: torch.ones_like(right),
    {"centre": 0.0, "objective": _near},
)
add = faults_of(FAULTS, ADVANTAGE, "advantage_rho")
add(faults.PARTIAL_VTRACE, "r + gamma target(t+1) - V(t)", lambda p, s, rho: torch.ones_like(rho))
add = faults_of(FAULTS, "advantage_axis", "weights_per", "centre")
for axis, rows in {"env": _per_env, "time step": _per_time_step}.items():
    found = f"a mean and a deviation for each {axis} alone"
    add(faults.ONE_AXIS, found, rows, {"objective": _near}, _needs_its_axis)

add = faults_of(FAULTS, "ratio", "ratio", "divides")
add(faults.OTHER_POLICY, "p(now) / p(now), which is always 1", lambda p, s, x: x / x.detach())
add = faults_of(FAULTS, "ratio", "ratio")
add(faults.INVERTED_RATIO, "exp(log p(when it acted) - log p(now))", lambda p, s, x: 1 / x)
add(faults.NO_RATIO, "log p(now)", lambda p, s, x: x / x.detach())
add(faults.NO_RATIO, "1 + log p(now) - log p(when it acted)", lambda p, s, x: 1 + x.log())
add(faults.NO_RATIO, "log p(now) - log p(when it acted)", lambda p, s, x: x.log())
found = "exp(mean over the action's dimensions of the log ratio)"
add(faults.ROOT_OF_RATIO, found, lambda p, s, x: x ** (1 / s.steps.action.shape[1]))
for found, old in {
    "exp(log p(now) - p(when it acted))": lambda p, s, right: right.exp(),
    "p(now)": lambda p, s, right: 0 * right,
    "exp(log p(now) - log p(the step before))": lambda p, s, _: s.previous.old_log_prob,
    "exp(log p(now) - log p(the step after))": lambda p, s, _: s.following.old_log_prob,
}.items():
    faults_of(FAULTS, "ratio", "old_log_prob")(faults.OTHER_POLICY, found, old)
faults_of(FAULTS, "ratio", "old_log_prob", "target policy")(
    faults.OTHER_POLICY,
    "p(learner) / min(p(target), p(behaviour) / 2)",
    lambda p, s, _: s.target_log_prob.minimum(s.old_log_prob - np.log(2)),
)


def _clipped(paper: Any, step: Step, advantage: Any, _: Any) -> Any:
    return paper.clipped(paper.ratio(step)) * advantage


def _larger(paper: Any, step: Step, advantage: Any, _: Any) -> Any:
    return torch.max(paper.ratio(step) * advantage, _clipped(paper, step, advantage, _))


def _of_pushed_action(paper: Any, step: Step, _: Any) -> Any:
    """The gradient itself shows which Discrete action it scores, unless it is small."""
    gradients = tensor(step.visits.gradients)
    pushed = (gradients * (paper.centre - paper.advantage(step)).sign()[:, None]).argmax(1)
    sizes = gradients.norm(dim=1)
    return step.policy.log_prob(pushed).masked_fill(sizes < sizes.median(), torch.nan)


def _pushes_others(fit: Fit) -> bool:
    is_other = fit.paper.log_prob(fit.model.step) != fit.model.step.log_prob
    return fit.is_clean and share(is_other.numpy()[fit.fits]) > 0.2


add = faults_of(FAULTS, "clip_above clip_below", "objective", "clipped")
add(faults.CLIPPED_LOSSES, "max(ratio x A, clamp(ratio) x A)", _larger)
add(faults.CLIPPED_LOSSES, "clamp(ratio) x A", _clipped)
add = faults_of(FAULTS, "loss_terms", "entropy", "centre")
found = "entropy = -p log p of the action that was taken"
add(faults.PARTIAL_ENTROPY, found, lambda p, s, _: -s.log_prob.exp() * s.log_prob)
add = faults_of(FAULTS, "reparameterization", "step.rsample", "correction")
add(faults.NOT_REPARAMETERIZED, "x = sample()", lambda s, x: x.detach())
add = faults_of(FAULTS, "policy_loss", "climbed")
add(faults.NOT_THE_LEAST, "loss = ... - max of the critics", lambda p, q, _: q.amax(1))
# This one is last, since with two actions a flipped sign looks like it too.
add = faults_of(FAULTS, "scored_action", "log_prob", "centre", "discrete")
add(faults.OTHER_ACTION, "log p(another action)", _of_pushed_action, holds=_pushes_others)

"""Faults in a policy's loss: its action, its advantage, its ratio and its clip, and SAC's log p."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minirl.audit.engine.fit import Fit, evaluate, refit
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array
from minirl.audit.table.answers import Lookup
from minirl.audit.table.statistics import consensus
from minirl.audit.table.visits import groups
from minirl.audit.variants import fault
from minirl.rules import faults

ADVANTAGE, CLIPS = "advantage", "clip_above clip_below"  # the first is another in each paper


def _before(step: Step) -> Step:
    return step.at(step.steps.previous[step.here])


def _after(step: Step) -> Step:
    return step.at(step.steps.following[step.here])


def _known(other: Step, values: Any) -> Any:
    return torch.where(other.exists, values, torch.nan)


def _redrawn(step: Step) -> Any:
    return tensor(step.heads.policy.draws.latest(step.here, step.visits.time))


def _of_pushed_action(paper: Any, step: Step, _: Any) -> Any:
    """The gradient itself shows which Discrete action it scores, unless it is small."""
    gradients = tensor(step.visits.gradients)
    pushed = (gradients * (paper.centre - paper.advantage(step)).sign()[:, None]).argmax(1)
    sizes = gradients.norm(dim=1)
    return step.policy.log_prob(pushed).masked_fill(sizes < sizes.median(), torch.nan)


def _unstretched(step: Step, drawn: Any) -> Any:
    """The env's actions on the policy's scale, for a script that clips and may then stretch."""
    columns = []
    for own, sent in zip(drawn.numpy().T, step.steps.action[step.here].T, strict=True):
        inside = (sent > sent.min()) & (sent < sent.max())
        line, _ = consensus(own[inside], np.c_[sent, np.ones(len(sent))][inside])
        columns.append(np.polyval(line, sent))
    return tensor(np.stack(columns, 1))


def _near(paper: Any, step: Step, advantage: Any, _: Any) -> Any:
    """The objective of rows that no clip has reached, where a fault hides which it would stop."""
    if not hasattr(paper, "ratio"):
        return advantage * paper.log_prob(step)
    ratio = paper.ratio(step)
    return (advantage * ratio).masked_fill(ratio.log().abs() > 0.08, torch.nan)


def _is_clear(fit: Fit) -> bool:
    """The same rows must not fit with one mean for each update."""
    if fit.wrong.any() or fit.fits.sum() < 90:
        return False
    together = {**fit.variants, "weights_per": Variant("weights_per", {"objective": _near})}
    return refit(evaluate(fit.part, together, {})).share_wrong > 0.5


def _per_env(step: Step) -> Array:
    return groups(step.visits.round, step.visits.size, step.steps.env[step.here])


def _per_time_step(step: Step) -> Array:
    acted = step.heads.policy.acting.time_of_latest(step.here, step.steps.stepped_at[step.here])
    return groups(step.visits.round, step.visits.size, acted)


def _of_rounded_action(paper: Any, step: Step, _: Any) -> Any:
    x = step.rsample.float().tanh().clamp(-1 + 1e-6, 1 - 1e-6).atanh().double()
    x = torch.where(step.rsample.abs() < 7, step.rsample, x)
    return step.policy.log_prob(x) - paper.correction(step, step.rsample).sum(1)


def _log_prob_of(sample: str, observations: Callable[[Step], Array]) -> Variant:
    """In SAC's target, in place of the one whose tanh the critics read."""

    def latest(step: Step, lookup: Lookup) -> Any:
        return step.computed(
            lookup.latest(observations(step), step.visits.time, step.visits.position)
        )

    def policy(step: Step, right: Any) -> Any:
        return (
            right
            if step.trains_policy
            else step.distribution(latest(step, step.heads.policy.online))
        )

    def draw(step: Step, right: Any) -> Any:
        return right if step.trains_policy else latest(step, step.heads.policy.draws)

    found, also = f"log p of {sample}", {"step.policy": policy}
    return fault(
        "next_action",
        faults.OTHER_LOG_PROB,
        found,
        "step.rsample",
        draw,
        "temperature",
        "box",
        also=also,
    )


_ACTIONS = {
    "the most likely action": lambda _, s, __: s.policy.log_prob(s.policy.mode.detach()),
    "the action of the step before": lambda _, s, __: _known(
        _before(s), s.policy.log_prob(_before(s).action)
    ),
    "the action of the step after": lambda _, s, __: s.policy.log_prob(_after(s).action),
}
_ADVANTAGES = {
    "target": (faults.NO_BASELINE, lambda _, s, __: s.seen_target),
    "target - V(next)": (faults.NO_BASELINE, lambda _, s, __: s.seen_target - s.next.value),
    "target + V(t)": (faults.NO_BASELINE, lambda _, s, __: s.seen_target + s.value),
    "A(t+1)": (faults.SHIFTED_ADVANTAGE, lambda _, s, __: _after(s).seen_target - _after(s).value),
    "A(t-1)": (
        faults.SHIFTED_ADVANTAGE,
        lambda _, s, __: _before(s).seen_target - _before(s).value,
    ),
}
_OLD = {
    "exp(log p(now) - p(when it acted))": lambda _, s, old: old.exp(),
    "p(now)": lambda _, __, old: 0 * old,
    "exp(log p(now) - log p(the step before))": lambda _, s, __: _before(s).old_log_prob,
    "exp(log p(now) - log p(the step after))": lambda _, s, __: _after(s).old_log_prob,
}
_CORRECTIONS = {
    "0": (faults.NO_CORRECTION, lambda *given: 0 * given[-1]),
    "minus log(1 - tanh(x)^2)": (faults.WRONG_CORRECTION, lambda *given: -given[-1]),
    "the mean over the dimensions": (faults.WRONG_CORRECTION, lambda *g: g[-1] / g[-1].shape[1]),
    "the same for all dimensions' sum": (
        faults.WRONG_CORRECTION,
        lambda *g: g[-1] * g[-1].shape[1],
    ),
}

SQUASHING_FAULTS = [
    _log_prob_of("another sample at the next observation", lambda step: step.here),
    _log_prob_of("the sample at this step's own observation", lambda step: step.visits.observation),
    *(
        fault("squashing", kind, f"correction = {text}", "correction", one)
        for text, (kind, one) in _CORRECTIONS.items()
    ),
    fault(
        "squashing",
        faults.SATURATED_LOG_PROB,
        "log p = log N(atanh(clamp(action))) - ...",
        "log_prob",
        _of_rounded_action,
        "correction",
    ),
]

POLICY_FAULTS = [
    *(
        fault("scored_action", faults.OTHER_ACTION, f"log p({text})", "log_prob", one, "centre")
        for text, one in _ACTIONS.items()
    ),
    fault(
        "scored_action",
        faults.OTHER_ACTION,
        "log p(an action that is drawn anew)",
        "log_prob",
        lambda _, s, __: s.policy.log_prob(_redrawn(s)),
        "centre",
        "box",
    ),
    fault(
        "scored_action",
        faults.CLIPPED_ACTION,
        "log p(the action after clipping)",
        "step.action",
        _unstretched,
        "centre",
        "box",
    ),
    *(
        fault(ADVANTAGE, kind, f"advantage = {text}", "advantage", one, "critic")
        for text, (kind, one) in _ADVANTAGES.items()
    ),
    fault(
        ADVANTAGE,
        faults.BROADCAST_ADVANTAGES,
        "advantage = the same for all rows of an update",
        "advantage",
        lambda *given: torch.ones_like(given[-1]),
        also={"centre": 0.0, "objective": _near},
    ),
    fault(
        ADVANTAGE,
        faults.PARTIAL_VTRACE,
        "advantage = r + gamma target(t+1) - V(t)",
        "advantage_rho",
        lambda _, __, rho: torch.ones_like(rho),
    ),
    *(
        Variant(
            "weights_per",
            {"weights_per": rows, "objective": _near},
            faults.ONE_AXIS,
            f"a mean and a deviation for each {name} alone",
            "advantage_axis",
            ("centre",),
            _is_clear,
        )
        for name, rows in {"env": _per_env, "time step": _per_time_step}.items()
    ),
    fault(
        "ratio",
        faults.INVERTED_RATIO,
        "ratio = exp(log p(when it acted) - log p(now))",
        "ratio",
        lambda _, __, ratio: 1 / ratio,
    ),
    fault(
        "ratio",
        faults.OTHER_POLICY,
        "ratio = exp(log p(now) - log p(now)), which is always 1",
        "ratio",
        lambda _, __, ratio: ratio / ratio.detach(),
        "divides",
    ),
    fault(
        "ratio",
        faults.NO_RATIO,
        "ratio = log p(now)",
        "ratio",
        lambda _, __, ratio: ratio / ratio.detach(),
    ),
    fault(
        "ratio",
        faults.NO_RATIO,
        "ratio = 1 + log p(now) - log p(when it acted)",
        "ratio",
        lambda _, __, ratio: 1 + ratio.log(),
    ),
    fault(
        "ratio",
        faults.NO_RATIO,
        "ratio = log p(now) - log p(when it acted)",
        "ratio",
        lambda _, __, ratio: ratio.log(),
    ),
    fault(
        "ratio",
        faults.ROOT_OF_RATIO,
        "ratio = exp(mean over the action's dimensions of the log ratio)",
        "ratio",
        lambda _, s, ratio: ratio ** (1 / s.steps.action.shape[1]),
    ),
    *(
        fault("ratio", faults.OTHER_POLICY, f"ratio = {text}", "old_log_prob", one)
        for text, one in _OLD.items()
    ),
    fault(
        "ratio",
        faults.OTHER_POLICY,
        "ratio = p(learner) / min(p(target), p(behaviour) / 2)",
        "old_log_prob",
        lambda _, s, __: s.target_log_prob.minimum(s.old_log_prob - np.log(2)),
        "target policy",
    ),
    fault(
        CLIPS,
        faults.CLIPPED_LOSSES,
        "max(ratio x A, clamp(ratio) x A)",
        "objective",
        lambda p, s, a, _: torch.max(p.ratio(s) * a, p.clipped(p.ratio(s)) * a),
        "clipped",
    ),
    fault(
        CLIPS,
        faults.CLIPPED_LOSSES,
        "clamp(ratio) x A",
        "objective",
        lambda p, s, a, _: p.clipped(p.ratio(s)) * a,
        "clipped",
    ),
    fault(
        "reparameterization",
        faults.NOT_REPARAMETERIZED,
        "x = sample()",
        "step.rsample",
        lambda _, x: x.detach(),
        "correction",
    ),
    fault(
        "policy_loss",
        faults.NOT_THE_LEAST,
        "loss = ... - max of the critics",
        "climbed",
        lambda _, q, __: q.amax(1),
    ),
    # Last, since with two actions a flipped sign looks like this too.
    Variant(
        "pushed",
        {"log_prob": _of_pushed_action},
        faults.OTHER_ACTION,
        "log p(another action)",
        "scored_action",
        ("centre", "discrete"),
        lambda fit: fit.fits.any() and not fit.wrong.any(),
    ),
]

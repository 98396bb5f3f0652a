"""Faults in what a critic bootstraps from, and in how that is weighed. p is a paper, s a step."""

from typing import Any

import torch

from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step
from minirl.audit.variants import ORDINARY, faults_of
from minirl.rules import faults

FAULTS: list[Variant] = []

add = faults_of(FAULTS, "bootstrap", "step.target_q", "replay")
add(faults.NO_TARGET_NETWORK, "the online network's", lambda s, _: s.q)
swapped = {"step.q": lambda s, _: s.replayed("target")}
swapped |= {"step.target_q": lambda s, _: s.replayed("online")}
add = faults_of(FAULTS, "bootstrap", "double_q")
add(faults.SWAPPED_NETWORKS, "online(next)[argmax of target(next)]", True, swapped)
for found, action in {
    "min of target(next)": lambda p, s, _: p.action_values(s.target_q).argmin(1),
    "target(next)[argmin of online(next)]": lambda p, s, _: p.action_values(s.q).argmin(1),
    "target(next)[the step's own action]": lambda p, s, _: s.trained.action,
    "target(next)[the action played there]": lambda p, s, _: s.action,
}.items():
    faults_of(FAULTS, "bootstrap", "next_action")(faults.NOT_THE_BEST, found, action)
add = faults_of(FAULTS, "bootstrap", "next_value", "next_action")
add(faults.NOT_THE_BEST, "mean of target(next)", lambda p, s, _: s.target_q.mean(1))
add(faults.NOT_THE_BEST, "sum of target(next)", lambda p, s, _: s.target_q.sum(1))
add = faults_of(FAULTS, "bootstrap", "next_value", "rollouts")
add(faults.NOT_THE_BEST, "mean of Q(next)", lambda p, s, _: s.q.mean(1))
add = faults_of(FAULTS, "bootstrap", "least")
add(faults.NOT_THE_LEAST, "max of the target critics", lambda p, q, _: q.amax(1))
add(faults.NOT_THE_LEAST, "mean of the target critics", lambda p, q, _: q.mean(1))
add(faults.NOT_THE_LEAST, "the first target critic", lambda p, q, _: q[:, 0])
add(faults.NOT_THE_LEAST, "the second target critic", lambda p, q, _: q[:, -1])


def _anything(_: Step, legal: Any) -> Any:
    return torch.ones_like(legal)


def _mask_of(observations: Any, step: Step) -> Any:
    return torch.from_numpy(step.steps.legal[observations])


zeroed = dict.fromkeys(["step.q", "step.target_q"], lambda s, q: q * _mask_of(s.here, s))
add = faults_of(FAULTS, "bootstrap_mask", "step.legal", "masks")
add(faults.BOOTSTRAP_MASK, "the best of all actions", _anything)
add(faults.BOOTSTRAP_MASK, "the best at this step's mask", lambda s, _: _mask_of(s.trained.here, s))
add(faults.BOOTSTRAP_MASK, "the best, with 0 for each forbidden action", _anything, zeroed)


def _loses_mass(paper: Any, atoms: Any, chances: Any, _: Any) -> Any:
    """An atom that lands on the support has floor = ceiling, and is at no distance from either."""
    z = paper.support(atoms.shape[1])
    place = (atoms.clamp(z[0], z[-1]) - z[0]) / (z[1] - z[0])
    kept = chances * ((place - place.round()).abs() > 1e-6)
    return type(paper).__mro__[1].projected(paper, atoms, kept)  # type: ignore[attr-defined]


add = faults_of(FAULTS, "time_limit", "discount")
add(faults.LONG_DISCOUNT, "{r} + gamma^n Q(next)", lambda p, s, x: 0 * x + p.gamma**p.n_step)
for name, found in {
    "h_inverse": "h({r} + {next}(next))",
    "h": "{r} + {next}(next) by h^-1",
}.items():
    add = faults_of(FAULTS, ORDINARY, name)
    add(faults.HALF_RESCALED, found, lambda p, x, _: x, {"value_rescaling": True})
faults_of(FAULTS, ORDINARY, "target", "later_errors")(
    faults.CRITIC_LEARNS_ADVANTAGE,
    "{r} + {next}(next) - V(t) ...",
    lambda p, s, target: target - s.value,
    {"later_errors": lambda p, s, _: torch.where(s.goes_on, s.after.seen_target, 0)},
)
add = faults_of(FAULTS, ORDINARY, "projected")
add(faults.LOST_MASS, "a projection without the atoms that land on the support", _loses_mass)
add = faults_of(FAULTS, ORDINARY, "fractions")
add(faults.MIRRORED_QUANTILES, "quantiles at 1 - tau", lambda p, _, tau: 1 - tau)


def _next_c(paper: Any, step: Step, c: Any) -> Any:
    return torch.where(step.goes_on, paper.w(step.after).clamp(max=paper.c_max), c)


def _at_least_one(paper: Any, step: Step, _: Any) -> Any:
    return paper.w(step).clamp(min=1)


def _learner_over_target(_: Any, step: Step, __: Any) -> Any:
    return (step.log_prob.detach() - step.target_log_prob).exp()


add = faults_of(FAULTS, "vtrace_weights", "w")
add(faults.INVERTED_VTRACE, "w = p(behaviour) / p(learner or target)", lambda p, s, w: 1 / w)
add(faults.OTHER_WEIGHTS, "w = p(learner) / p(target)", _learner_over_target)
add(faults.NO_VTRACE, "rho = 1, c = 1", lambda p, s, w: torch.ones_like(w))
add = faults_of(FAULTS, "vtrace_weights", "c")
add(faults.PARTIAL_VTRACE, "c = 1", lambda p, s, c: torch.ones_like(c))
add(faults.SHIFTED_TRACE, "c = min(c_max, w(t+1))", _next_c)
add = faults_of(FAULTS, "vtrace_weights", "rho")
add(faults.PARTIAL_VTRACE, "rho = 1", lambda p, s, rho: torch.ones_like(rho))
add(faults.UNCLIPPED_VTRACE, "rho = max(1, w), c = max(1, w)", _at_least_one, {"c": _at_least_one})

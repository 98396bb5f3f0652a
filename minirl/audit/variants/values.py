"""Faults in what a critic bootstraps from, and in how that is weighed."""

from typing import Any

import torch

from minirl.audit.engine.step import Step
from minirl.audit.variants import fault
from minirl.audit.variants.steps import ORDINARY
from minirl.rules import faults


def _online(step: Step, _: Any) -> Any:
    return step.q


def _own(step: Step) -> Step:
    """The one that is trained."""
    return step.at(step.visits.observation)


def _zeroed(step: Step, q: Any) -> Any:
    return q * torch.from_numpy(step.steps.legal[step.here])


def _log_w(step: Step, top: str, bottom: str) -> Any:
    logs = {
        "behaviour": lambda: step.old_log_prob,
        "learner": lambda: step.log_prob,
        "target": lambda: step.target_log_prob,
    }
    return (logs[top]() - logs[bottom]()).detach()


def _loses_mass(paper: Any, atoms: Any, chances: Any, _: Any) -> Any:
    """An atom that lands on the support has floor = ceiling, and is at no distance from either."""
    z = paper.support(atoms.shape[1])
    place = (atoms.clamp(z[0], z[-1]) - z[0]) / (z[1] - z[0])
    kept = chances * ((place - place.round()).abs() > 1e-6)
    return type(paper).__base__.projected(paper, atoms, kept)


_EVERYTHING = {"step.legal": lambda _, legal: torch.ones_like(legal)}
_ACTIONS = {
    "min of target(next)": lambda p, s, _: p.action_values(s.target_q).argmin(1),
    "target(next)[argmin of online(next)]": lambda p, s, _: p.action_values(s.q).argmin(1),
    "target(next)[the step's own action]": lambda _, s, __: _own(s).action,
    "target(next)[the action played there]": lambda _, s, __: s.action,
}
_VALUES = {
    "mean of target(next)": lambda _, s, __: s.target_q.mean(1),
    "sum of target(next)": lambda _, s, __: s.target_q.sum(1),
}
_TWINS = {
    "max of the target critics": lambda _, q, __: q.amax(1),
    "mean of the target critics": lambda _, q, __: q.mean(1),
    "the first target critic": lambda _, q, __: q[:, 0],
    "the second target critic": lambda _, q, __: q[:, -1],
}
_SWAP = {
    "step.q": lambda s, _: s.replayed("target"),
    "step.target_q": lambda s, _: s.replayed("online"),
}
_PAIRS = {
    ("behaviour", "learner"): faults.INVERTED_VTRACE,
    ("behaviour", "target"): faults.INVERTED_VTRACE,
    ("learner", "target"): faults.OTHER_WEIGHTS,
}
_NO_LIMIT = {"c": lambda p, s, _: p.w(s)}
_AT_LEAST = {"c": lambda p, s, _: p.w(s).clamp(min=1)}
MASK, WEIGHTS = "bootstrap_mask", "vtrace_weights"

VALUE_FAULTS = [
    fault(
        "bootstrap",
        faults.NO_TARGET_NETWORK,
        "Q(next) = the online network's",
        "step.target_q",
        _online,
        "replay",
    ),
    fault(
        "bootstrap",
        faults.SWAPPED_NETWORKS,
        "Q(next) = online(next)[argmax of target(next)]",
        "double_q",
        True,
        also=_SWAP,
    ),
    *(
        fault("bootstrap", faults.NOT_THE_BEST, f"Q(next) = {text}", "next_action", one)
        for text, one in _ACTIONS.items()
    ),
    *(
        fault(
            "bootstrap", faults.NOT_THE_BEST, f"Q(next) = {text}", "next_value", one, "next_action"
        )
        for text, one in _VALUES.items()
    ),
    fault(
        "bootstrap",
        faults.NOT_THE_BEST,
        "Q(next) = mean of Q(next)",
        "next_value",
        lambda _, s, __: s.q.mean(1),
        "rollouts",
    ),
    *(
        fault("bootstrap", faults.NOT_THE_LEAST, f"Q(next) = {text}", "least", one)
        for text, one in _TWINS.items()
    ),
    fault(
        MASK,
        faults.BOOTSTRAP_MASK,
        "Q(next) over all actions",
        "step.legal",
        _EVERYTHING["step.legal"],
        "masks",
    ),
    fault(
        MASK,
        faults.BOOTSTRAP_MASK,
        "Q(next) over the actions that are legal at this step",
        "step.legal",
        lambda s, _: torch.from_numpy(s.steps.legal[s.visits.observation]),
        "masks",
    ),
    fault(
        MASK,
        faults.BOOTSTRAP_MASK,
        "Q(next) with 0 for each forbidden action",
        "step.legal",
        _EVERYTHING["step.legal"],
        "masks",
        "h",
        also={"step.q": _zeroed, "step.target_q": _zeroed},
    ),
    fault(
        "time_limit",
        faults.LONG_DISCOUNT,
        "{r} + gamma^n Q(next)",
        "discount",
        lambda p, _, right: right * 0 + p.gamma**p.n_step,
    ),
    fault(
        ORDINARY,
        faults.HALF_RESCALED,
        "h(rewards + gamma^n Q(next))",
        "h_inverse",
        lambda _, x, __: x,
        also={"value_rescaling": True},
    ),
    fault(
        ORDINARY,
        faults.HALF_RESCALED,
        "rewards + gamma^n h^-1(Q(next))",
        "h",
        lambda _, x, __: x,
        also={"value_rescaling": True},
    ),
    fault(
        ORDINARY,
        faults.CRITIC_LEARNS_ADVANTAGE,
        "{r} + {next}(next) - V(t) + {later}(t+1)",
        "target",
        lambda p, s, right: right - s.value,
        "later_errors",
        also={"later_errors": lambda _, s, __: torch.where(s.goes_on, s.after.seen_target, 0)},
    ),
    fault(
        ORDINARY,
        faults.LOST_MASS,
        "a projection that drops each atom which lands on the support",
        "projected",
        _loses_mass,
    ),
    fault(
        ORDINARY,
        faults.MIRRORED_QUANTILES,
        "a loss with 1 - tau in place of tau",
        "fractions",
        lambda _, __, tau: 1 - tau,
    ),
    *(
        fault(
            WEIGHTS,
            kind,
            f"w = p({top}) / p({bottom})",
            "w",
            lambda _, s, __, pair=(top, bottom): _log_w(s, *pair).exp(),
        )
        for (top, bottom), kind in _PAIRS.items()
    ),
    fault(WEIGHTS, faults.NO_VTRACE, "rho = 1, c = 1", "w", lambda _, __, w: torch.ones_like(w)),
    fault(WEIGHTS, faults.PARTIAL_VTRACE, "c = 1", "c", lambda _, __, c: torch.ones_like(c)),
    fault(
        WEIGHTS, faults.PARTIAL_VTRACE, "rho = 1", "rho", lambda _, __, rho: torch.ones_like(rho)
    ),
    fault(
        WEIGHTS,
        faults.SHIFTED_TRACE,
        "c = min(c_max, w(t+1))",
        "c",
        lambda p, s, c: torch.where(s.goes_on, p.w(s.after).clamp(max=p.c_max), c),
    ),
    fault(WEIGHTS, faults.UNCLIPPED_VTRACE, "c = w", "c", _NO_LIMIT["c"]),
    fault(
        WEIGHTS,
        faults.UNCLIPPED_VTRACE,
        "rho = max(1, w), c = max(1, w)",
        "rho",
        _AT_LEAST["c"],
        also=_AT_LEAST,
    ),
]

"""V-trace's targets (IMPALA, eq. 1), and which two policies their weights compare.

    target = V(t) + rho (r + gamma V(next) - V(t)) + gamma lambda c A(t+1)
    rho = min(rho_max, w),  c = min(c_max, w),  w = p(learner or target) / p(behaviour)

Once the weights are known, each kind of step is judged as a lambda-return's is.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.judges.critic import Returns, Weights, fragment_ends, read_returns, share_fitting
from minirl.audit.judges.fitting import share
from minirl.audit.judges.played import Played
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.critic import UpdateCritic
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Roles
from minirl.rules import Fault, faults

LEVELS = 1.0, math.inf, 0.9, 0.95, 1.05, 1.1, 1.2, 1.25, 1.3, 1.4, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0
WEIGHTS = Check(
    "vtrace_weights",
    "rho = min(rho_max, w), c = min(c_max, w), w = p(learner or target) / p(behaviour)",
)


class Form(NamedTuple):
    """A way to make weights of w. They are NaN wherever the form would show as no weights do."""

    formula: str
    weights: Weights
    fault: Fault | None = None


class VTrace(NamedTuple):
    critic: UpdateCritic
    returns: Returns | None
    formula: str
    fault: Fault | None = None
    w: Array = np.ones(1)  # [the critic's visits]
    policy: str = "learner"  # that the weights correct towards
    levels: tuple[float, float] = 1.0, 1.0  # rho_max and c_max


def read_vtrace(roles: Roles, errors: Errors, played: Played) -> VTrace | None:
    """None if the targets follow no importance weights."""
    for critic in _critics(roles, errors):
        for (top, bottom), w in _ratios(critic, played).items():
            for form in _forms(critic, w):
                returns = read_returns(critic, form.weights)
                if returns is None or (form.formula.startswith("rho = 1") and not returns.lam):
                    continue  # one-step targets have no trace for c to show in
                critic.cut(fragment_ends(critic, returns))
                fault = form.fault if bottom == "behaviour" else faults.OTHER_WEIGHTS
                fault = faults.INVERTED_VTRACE if top == "behaviour" else fault
                formula = f"{form.formula}, w = p({top}) / p({bottom})"
                found = VTrace(critic, returns, formula, fault, w, top)
                return found if form.fault else _with_levels(found, returns, bottom)
    return None


def unweighted(roles: Roles, errors: Errors) -> VTrace:
    """For a script that should have weights, and shows none."""
    critics = list(_critics(roles, errors))
    for critic in critics:
        if returns := read_returns(critic):
            critic.cut(fragment_ends(critic, returns))
        if returns and share_fitting(critic, returns) > 0.95:
            return VTrace(critic, returns, "rho = 1, c = 1", faults.NO_VTRACE)
    return VTrace(critics[0], None, "")


def is_lagging(played: Played) -> bool:
    """Whether a round of updates usually comes between a step and its own first update."""
    scores = played.scores[np.unique(played.scores.observation, return_index=True)[1]]
    began = np.unique([update.round_began for update in played.recording.updates])
    next_round = began[
        np.searchsorted(began, played.steps.stepped_at[scores.observation]).clip(max=len(began) - 1)
    ]
    return share(scores.round_began > next_round) > 0.5


def judge_weights(found: VTrace, played: Played) -> Iterator[Finding]:
    critic, returns = found.critic, found.returns
    check = WEIGHTS._replace(site=critic.recording.site(critic.layers, *LOSSES))
    yield from _read_lag(played)
    if returns is None:
        return
    if found.fault is None:
        yield Setting("vtrace_policy", found.policy)
        for name, level in zip(("rho_max", "c_max"), found.levels, strict=True):
            largest = float(np.nanmax(found.w))
            hidden = (largest, math.inf) if level >= largest else None
            yield Setting(name, None if level == math.inf else level, hidden=hidden)
        yield check.passed(found.formula)
        return
    w = _ratios(critic, played)["learner", "behaviour"]
    weights = returns.weights or Weights(np.ones(len(w)), np.ones(len(w)))
    miss = np.abs(weights.rho - w.clip(max=1)) + np.abs(weights.c - w.clip(max=1))
    row = int(np.argmax(np.nan_to_num(miss).clip(max=1) * critic.ordinary))
    example = (
        f"{critic.steps.describe(critic.visits.observation[row])}: the learner found its action "
        f"{w[row]:.4g} times as likely as the actor had. It got rho = {weights.rho[row]:.4g} and "
        f"c = {weights.c[row]:.4g}."
    )
    yield check.failed(found.fault, found.formula, example)


def _critics(roles: Roles, errors: Errors) -> Iterator[UpdateCritic]:
    """The values may be the learner's, a target network's, or those that the actor stored."""
    by_layers: dict[object, list[Answer]] = {roles.value_layers: []}
    for answer in roles.values():
        by_layers.setdefault(answer.remote or answer.output.layers, []).append(answer)
    return (UpdateCritic(roles, errors, answers) for answers in by_layers.values())


def _ratios(critic: UpdateCritic, played: Played) -> dict[tuple[str, str], Array]:
    """Of each two policies, for the action of each of the critic's visits. Right ones first."""
    policy, here, time = played.policy, critic.visits.observation, critic.visits.time
    parameters = {
        "behaviour": policy.acted(here),
        "learner": policy.masked(policy.online, here, time),
        "target": policy.masked(policy.target, here, time),
    }
    logs = {
        name: played.family.log_prob(one, played.drawn(here)) for name, one in parameters.items()
    }
    pairs = [("learner", "behaviour"), ("behaviour", "learner")]
    if policy.target_layers:
        pairs = [("target", "behaviour"), *pairs, ("behaviour", "target"), ("learner", "target")]
    return {(top, bottom): np.exp(logs[top] - logs[bottom]) for top, bottom in pairs}


def _forms(critic: UpdateCritic, w: Array) -> Iterator[Form]:
    small, large = np.where(w < 0.9, w, np.nan), np.where(w > 1.1, w, np.nan)
    ones, later = small / small, critic.target_of(critic.steps.next[critic.visits.observation], w)
    yield Form("rho = min(1, w), c = min(1, w)", Weights(small, small))
    yield Form("rho = min(1, w), c = 1", Weights(small, ones), faults.PARTIAL_VTRACE)
    yield Form("rho = 1, c = min(1, w)", Weights(ones, small), faults.PARTIAL_VTRACE)
    shifted = Weights(small, np.where(np.isnan(later), 1, later.clip(max=1)))
    yield Form("rho = min(1, w), c = min(1, w(t+1))", shifted, faults.SHIFTED_TRACE)
    yield Form("rho = max(1, w), c = max(1, w)", Weights(large, large), faults.UNCLIPPED_VTRACE)


def _with_levels(found: VTrace, returns: Returns, bottom: str) -> VTrace:
    """Small weights are never clipped, and gave the rest. The large ones give the two levels."""

    def at(levels: tuple[float, float]) -> Returns:
        return returns._replace(weights=Weights(*(found.w.clip(max=level) for level in levels)))

    # Every pair is tried, since a row with a large weight fits only if both levels are right.
    shares = {}
    for levels in product(LEVELS, LEVELS):
        shares[levels] = share_fitting(found.critic, at(levels))
        if shares[levels] == 1:
            break
    best = max(shares, key=shares.__getitem__)
    rho, c = ("w" if level == math.inf else f"min({level:g}, w)" for level in best)
    formula = f"rho = {rho}, c = {c}, w = p({found.policy}) / p({bottom})"
    fault = found.fault or (faults.UNCLIPPED_VTRACE if best[1] == math.inf else None)
    return found._replace(returns=at(best), formula=formula, fault=fault, levels=best)


def _read_lag(played: Played) -> Iterator[Setting]:
    """From the checksum of the weights that each step was played with."""
    held_at = {
        answer.output.version: index
        for index, update in enumerate(played.recording.updates)
        for answer, _ in update.derivatives
        if answer.kind in played.policy.roles.policy_kinds
    }
    ages = [
        answer.with_values(np.full((len(answer.observations), 1), held_at[answer.output.version]))
        for answer in played.policy.acting_answers
        if answer.output.version in held_at
    ]
    first = played.scores[np.unique(played.scores.observation, return_index=True)[1]]
    played_with = Lookup(ages, 1).latest(
        first.observation, played.steps.stepped_at[first.observation]
    )
    lags = np.searchsorted(played.recording.update_times, first.time) - played_with[:, 0]
    if len(lags := lags[~np.isnan(lags)]):
        note = "updates between a step's weights and its first use"
        bounds = (lags.min(), lags.max()) if np.ptp(lags) else None
        yield Setting("policy_lag", int(np.median(lags)), note, bounds)

"""What APPO's and IMPALA's policies may be trained on: the advantages, and APPO's ratios."""

import math
from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check
from minirl.audit.judges.advantages import Ratio
from minirl.audit.judges.critic import Returns, Weights
from minirl.audit.judges.estimates import Estimate
from minirl.audit.judges.played import Played
from minirl.audit.judges.surrogate import Surrogate
from minirl.audit.judges.vtrace import VTrace
from minirl.audit.table import Array
from minirl.rules import faults

STEP = "r + gamma target(t+1) - V(t)"
ADVANTAGE = Check("vtrace_advantage", f"advantage = rho ({STEP})")
RATIO_LIMITS = 2.0, 1.0, 1.5, 3.0, 4.0, 5.0, 10.0, math.inf


def vtrace_estimates(
    played: Played, found: VTrace, returns: Returns, has_ratio: bool
) -> list[Estimate]:
    """Each step's TD error is taken from its target, so a fault there does not show here too."""
    critic, steps, here = found.critic, played.steps, found.critic.visits.observation
    rho, c = returns.weights or Weights(np.ones(len(here)), np.ones(len(here)))
    gamma, own = returns.gamma, critic.target - critic.value_of(here)
    stops = steps.ended[here] | critic.ends_rollout
    later = np.where(stops, 0, critic.target_of(steps.next[here], own))
    error = (own - gamma * returns.lam * c * later) / rho
    step, future = error + gamma * later, gamma * critic.value_of(steps.next[here])
    beyond = gamma * critic.target_of(steps.start[here])

    def at(rows: Array, change: Array) -> Array:
        return np.asarray(rho * (step + np.where(rows, change, 0)))

    right = f"rho ({STEP})"
    estimates = [Estimate(right, rho * step), Estimate("target - V(t)", own)]
    estimates += [
        Estimate(f"min({level:g}, w) ({STEP})", found.w.clip(max=level) * step)
        for level in (1, 1.5, 2, 5)
    ]
    estimates += [
        Estimate("rho (r + gamma V(next) - V(t))", rho * error),
        # APPO's ratio is itself a correction.
        Estimate(STEP, step, None if has_ratio else faults.PARTIAL_VTRACE),
        Estimate(f"w ({STEP})", found.w * step),
        Estimate(
            f"{right}, with V(next) after a termination",
            at(steps.terminated[here], future),
            faults.PAST_TERMINATION,
        ),
        Estimate(
            f"{right}, with no V(next) at a time limit",
            at(steps.truncated[here], -future),
            faults.TRUNCATION_AS_TERMINATION,
        ),
        Estimate(
            f"{right}, with the next episode's target at a time limit",
            at(steps.truncated[here], beyond - future),
            faults.NEXT_EPISODE,
        ),
    ]
    return [one._replace(values=critic.target_at(played.scores, one.values)) for one in estimates]


def target_ratios(played: Played, surrogate: Surrogate) -> Iterator[Ratio]:
    """IMPACT's ratio is to the target policy, unless that has all but dropped the action."""
    if not (played.policy.target_layers and surrogate.power):
        return
    now, target, behaviour = (
        played.family.log_prob(parameters, surrogate.actions)
        for parameters in (played.scores.parameters, played.targeted, played.acted)
    )
    for limit in RATIO_LIMITS:
        old = "p(target)" if limit == math.inf else f"max(p(target), p(behaviour) / {limit:g})"
        values = np.exp(now - np.maximum(target, behaviour - math.log(limit)))
        yield Ratio(f"p(learner) / {old}", values, True, limit)
    values = np.exp(now - np.minimum(target, behaviour - math.log(2)))
    yield Ratio("p(learner) / min(p(target), p(behaviour) / 2)", values)

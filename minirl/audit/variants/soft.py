"""Faults in SAC's log-probability, which is in both of its losses."""

from collections.abc import Callable
from typing import Any

import torch

from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step
from minirl.audit.variants import faults_of
from minirl.rules import faults

FAULTS: list[Variant] = []


def _of_rounded_action(paper: Any, step: Step, _: Any) -> Any:
    x = step.rsample.float().tanh().clamp(-1 + 1e-6, 1 - 1e-6).atanh().double()
    x = torch.where(step.rsample.abs() < 7, step.rsample, x)
    return step.policy.log_prob(x) - paper.correction(step, step.rsample).sum(1)


def _log_prob_of(sample: str, at: Callable[[Step], Step]) -> None:
    """In the target, in place of that of the sample which the critics read."""

    def latest(step: Step, lookup: Any) -> Any:
        return step.computed(lookup.latest(at(step).here, step.visits.time, step.visits.position))

    def policy(s: Step, right: Any) -> Any:
        return right if s.trains_policy else s.distribution(latest(s, s.heads.policy.online))

    def draw(s: Step, right: Any) -> Any:
        return right if s.trains_policy else latest(s, s.heads.policy.draws)

    add = faults_of(FAULTS, "next_action", "step.rsample", "temperature", "box")
    add(faults.OTHER_LOG_PROB, f"log p of {sample}", draw, {"step.policy": policy})


_log_prob_of("another sample at the next observation", lambda step: step)
_log_prob_of("the sample at this step's own observation", lambda step: step.trained)
add = faults_of(FAULTS, "squashing", "correction")
add(faults.NO_CORRECTION, "correction = 0", lambda p, s, x, right: 0 * right)
for found, wrong in {
    "minus log(1 - tanh(x)^2)": lambda p, s, x, right: -right,
    "the mean over the dimensions": lambda p, s, x, right: right / x.shape[1],
    "the sum over the dimensions, in each": lambda p, s, x, right: right * x.shape[1],
}.items():
    add(faults.WRONG_CORRECTION, f"correction = {found}", wrong)
add = faults_of(FAULTS, "squashing", "log_prob", "correction")
add(faults.SATURATED_LOG_PROB, "log p = log N(atanh(clamp(action))) - ...", _of_rounded_action)

"""SAC (Haarnoja et al., 2018, "Algorithms and Applications"), eq. 3, 5, 9 and 26, and its form
for discrete actions (Christodoulou, 2019), eq. 10 and 12."""

import math

import torch.nn.functional as F
from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.td3 import TD3


class SAC(TD3):
    algorithm = "sac"
    optional_terms = ()
    actor_critic = choice("min", "mean", "first", "last")
    temperature = number(0.2, -20, 20, per="update")
    scaled_correction = choice(False, True)  # whether it includes the stretch to the env's bounds
    correction_epsilon = choice(1e-6, 0.0, 2**-23, 1e-7, 1e-8, 1e-5, 1e-4, 1e-3)

    def correction(self, step: Step, x: Tensor) -> Tensor:
        """[N, dimensions]: log of the slope of tanh."""
        scale = step.action_scale if self.scaled_correction else step.action_scale**0
        if not self.correction_epsilon:
            return 2 * (math.log(2) - x - F.softplus(-2 * x)) + scale.log()
        slope = 1 - x.float().tanh() ** 2  # as scripts round it, which matters where tanh saturates
        return (scale * (slope.double() + self.rounding) + self.correction_epsilon).log()

    def log_prob(self, step: Step) -> Tensor:
        """log p = log N(x) - sum of log(1 - tanh(x)^2), where the action is tanh(x)"""
        return step.policy.log_prob(step.rsample) - self.correction(step, step.rsample).sum(1)

    def next_value(self, step: Step) -> Tensor:
        """Q(next) = min of the target critics - alpha log p"""
        return self.least(step.target_q) - self.temperature * self.log_prob(step)

    def policy_loss(self, step: Step) -> dict[str, Tensor]:
        """loss = alpha log p - min of the critics, at a reparameterised action"""
        value = self.climbed(step.critics(step.rsample.tanh()))
        return {"value": -value, "entropy": self.log_prob(step)}


class DiscreteSAC(SAC):
    """Expectations over the actions take the place of a sample."""

    def log_prob(self, step: Step) -> Tensor:
        return -step.policy.entropy()

    def next_value(self, step: Step) -> Tensor:
        """Q(next) = sum over the actions of p (min of the target critics - alpha log p)"""
        value = (step.policy.probs * self.least(step.target_q)).sum(1)
        return value - self.temperature * self.log_prob(step)

    def policy_loss(self, step: Step) -> dict[str, Tensor]:
        """loss = sum over the actions of p (alpha log p - min of the critics)"""
        value = (step.policy.probs * self.climbed(step.q)).sum(1)
        return {"value": -value, "entropy": self.log_prob(step)}

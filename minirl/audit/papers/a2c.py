"""A2C (Mnih et al., 2016), with GAE (Schulman et al., 2016)."""

import torch
from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.paper import LambdaReturn
from minirl.audit.papers.reinforce import PolicyGradient


class A2C(LambdaReturn, PolicyGradient):
    algorithm = "a2c"
    gae_lambda = choice(None, number(0.95, 0, 1))  # None if one sum gives the target too

    def advantage(self, step: Step) -> Tensor:
        """advantage = target - V(t), or a sum of (gamma lambda)^k TD error(t+k)"""
        if self.gae_lambda is None:
            return step.seen_target - step.value
        errors = (torch.where(later.exists, self.td_error(later), 0) for later in step.onwards())
        decay = self.gamma * self.gae_lambda
        return torch.stack([decay**k * error for k, error in enumerate(errors)]).sum(0)

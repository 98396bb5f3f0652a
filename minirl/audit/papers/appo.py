"""APPO: PPO's loss on V-trace's advantages, with IMPACT's target network (Luo et al., 2020)."""

import math

import torch
from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.impala import IMPALA
from minirl.audit.papers.ppo import PPO


class APPO(IMPALA, PPO):
    algorithm = "appo"
    vtrace_policy = choice("target", "learner")
    weighs_advantage = choice(True, False)  # the ratio is itself a correction
    target_ratio_max = choice(2.0, None, math.inf, number(2.0, 1))  # None centres it on the actor

    def old_log_prob(self, step: Step) -> Tensor:
        """The target network's, unless that has all but dropped the action. Section 3.1."""
        if self.target_ratio_max is None:
            return step.old_log_prob
        floor = step.old_log_prob - math.log(self.target_ratio_max)
        return torch.maximum(step.target_log_prob, floor)

    def advantage_rho(self, step: Step) -> Tensor:
        return super().advantage_rho(step) if self.weighs_advantage else torch.ones(())

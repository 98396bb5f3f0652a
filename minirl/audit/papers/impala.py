"""IMPALA (Espeholt et al., 2018): V-trace, eq. 1 and remark 2, and the gradient of section 4.2."""

import math

from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.a2c import A2C


class IMPALA(A2C):
    algorithm, data = "impala", "fragments"
    vtrace_policy = choice("learner", "target")
    rho_max = choice(1.0, math.inf, number(1.0, 0.5))
    c_max = choice(1.0, math.inf, number(1.0, 0.5))
    advantage_rho_max = choice(None, 1.0, math.inf, number(1.0, 0.5))  # None is rho_max
    lookahead = choice("next target", "own target", "next value")

    def w(self, step: Step) -> Tensor:
        """rho = min(rho_max, w), c = min(c_max, w), w = p(learner or target) / p(behaviour)"""
        log_prob = step.target_log_prob if self.vtrace_policy == "target" else step.log_prob
        return (log_prob.detach() - step.old_log_prob).exp()

    def rho(self, step: Step) -> Tensor:
        return self.w(step).clamp(max=self.rho_max)

    def c(self, step: Step) -> Tensor:
        return self.w(step).clamp(max=self.c_max)

    def target(self, step: Step) -> Tensor:
        """target = V(t) + rho (r + gamma V(next) - V(t)) + gamma lambda c A(t+1)"""
        trace = self.gamma * self.critic_lambda * self.c(step) * self.later_errors(step)
        return step.value + self.rho(step) * self.td_error(step) + trace

    def advantage_rho(self, step: Step) -> Tensor:
        limit = self.advantage_rho_max
        return self.rho(step) if limit is None else self.w(step).clamp(max=limit)

    def advantage(self, step: Step) -> Tensor:
        """advantage = rho (r + gamma target(t+1) - V(t))"""
        if self.lookahead == "own target":
            return step.seen_target - step.value
        later = self.later_errors(step) if self.lookahead == "next target" else 0
        return self.advantage_rho(step) * (self.td_error(step) + self.gamma * later)

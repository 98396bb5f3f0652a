"""DQN (Mnih et al., 2015), with double Q (van Hasselt et al., 2016), and with the rescaling of
R2D2 (Kapturowski et al., 2019)."""

import torch
from torch import Tensor

from minirl.audit.engine.settings import choice
from minirl.audit.engine.step import Step
from minirl.audit.papers.paper import NStepReturn


class DQN(NStepReturn):
    algorithm = "dqn"
    double_q = choice(False, True)
    value_rescaling = choice(False, True)
    rescaling_epsilon = choice(1e-3, 1e-2)

    def action_values(self, q: Tensor) -> Tensor:
        return q

    def next_action(self, step: Step) -> Tensor:
        values = self.action_values(step.q if self.double_q else step.target_q)
        return values.masked_fill(~step.legal, -torch.inf).argmax(1)

    def next_value(self, step: Step) -> Tensor:
        """Q(next) = max of target(next), or target(next)[argmax of online(next)]"""
        return step.target_q[torch.arange(len(step.target_q)), self.next_action(step)]

    def target(self, step: Step) -> Tensor:
        """target = rewards(n steps) + gamma^n Q(next)"""
        future = self.h_inverse(self.bootstrap(step.last(self.n_step)))
        return self.h(self.rewards(step) + self.discount(step) * future)

    def h(self, x: Tensor) -> Tensor:
        if not self.value_rescaling:
            return x
        return x.sign() * ((x.abs() + 1).sqrt() - 1) + self.rescaling_epsilon * x

    def h_inverse(self, x: Tensor) -> Tensor:
        if not self.value_rescaling:
            return x
        epsilon = self.rescaling_epsilon
        root = (1 + 4 * epsilon * (x.abs() + 1 + epsilon)).sqrt() + self.rounding
        return x.sign() * (((root - 1) / (2 * epsilon)) ** 2 - 1)

"""QR-DQN (Dabney et al., 2018), algorithm 1."""

import torch
from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.dqn import DQN


class QRDQN(DQN):
    algorithm = "qrdqn"
    weights_per = "row"  # as importance weights are
    huber_delta = choice(1.0, 0.0, number(1.0, 1e-3))  # kappa

    def action_values(self, q: Tensor) -> Tensor:
        return q.mean(2)

    def fractions(self, count: int) -> Tensor:
        """The midpoints, tau hat."""
        return (torch.arange(count, dtype=torch.float64) + 0.5) / count

    def quantile_loss(self, errors: Tensor) -> Tensor:
        """[N, own quantile, target's quantile]. Eq. 10."""
        size = errors.abs()
        near = size.clamp(max=self.huber_delta)
        huber = near * (size - near / 2) if self.huber_delta else size
        tau = self.fractions(errors.shape[1])[:, None]
        return torch.where(errors < 0, 1 - tau, tau) * huber

    def value_loss(self, step: Step) -> Tensor:
        """loss = quantile Huber loss against rewards(n steps) + gamma^n Z(next)"""
        last = step.last(self.n_step)
        future = self.next_value(last.next).masked_fill(last.terminated[:, None], 0)
        targets = self.rewards(step)[:, None] + self.discount(step)[:, None] * future
        return self.quantile_loss(targets[:, None] - step.prediction[..., None]).mean(2).sum(1)

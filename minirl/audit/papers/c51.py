"""C51 (Bellemare et al., 2017), algorithm 1. With DQN's choices it is Rainbow's loss."""

import torch
from torch import Tensor

from minirl.audit.engine.settings import number
from minirl.audit.engine.step import Step
from minirl.audit.papers.dqn import DQN


class C51(DQN):
    algorithm = "c51"
    weights_per = "row"  # as importance weights are
    # A scale or a shift of the rewards cannot be told from one of the support.
    reward_scale, reward_shift = 1.0, 0.0
    v_min, v_max = number(-10.0), number(10.0)

    def support(self, atoms: int) -> Tensor:
        return self.v_min + (self.v_max - self.v_min) * torch.linspace(
            0, 1, atoms, dtype=torch.float64
        )

    def action_values(self, q: Tensor) -> Tensor:
        return q.softmax(2) @ self.support(q.shape[2])

    def projected(self, atoms: Tensor, chances: Tensor) -> Tensor:
        """Each of [N, atoms] gives its chance to its two neighbours on the support."""
        z = self.support(atoms.shape[1])
        place = (atoms.clamp(z[0], z[-1]) - z[0]) / (z[1] - z[0])
        below = place.nan_to_num().floor().clamp(0, len(z) - 2).long()
        lower = torch.zeros_like(chances).scatter_add(1, below, chances * (below + 1 - place))
        return lower.scatter_add(1, below + 1, chances * (place - below))

    def value_loss(self, step: Step) -> Tensor:
        """loss = cross entropy with the projection of rewards(n steps) + gamma^n Z(next)"""
        last, z = step.last(self.n_step), self.support(step.prediction.shape[1])
        chances = self.next_value(last.next).masked_fill(last.terminated[:, None], 0).softmax(1)
        atoms = self.rewards(step)[:, None] + (self.discount(step) * ~last.terminated)[:, None] * z
        return -(self.projected(atoms, chances) * step.prediction.log_softmax(1)).sum(1)

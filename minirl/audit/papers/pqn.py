"""PQN (Gallici et al., 2025): Peng's Q(lambda) on rollouts, with no target network."""

import torch
from torch import Tensor

from minirl.audit.engine.step import Step
from minirl.audit.papers.paper import LambdaReturn


class PQN(LambdaReturn):
    algorithm = "pqn"

    def next_value(self, step: Step) -> Tensor:
        """V(next) = max of Q(next)"""
        return step.q.masked_fill(~step.legal, -torch.inf).amax(1)

"""Sampling actions step by step, with as much as possible done once for all the steps.

On a few rows, an operation costs the same whatever it computes. So a categorical policy's noise is
sampled beforehand, and the log-probabilities are looked up afterwards, in the distributions that
acted. There is no second forward pass.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from minirl.core.distributions import Categorical, Distribution
from minirl.core.transfers import send
from minirl.masking import gumbel_noise


class ActionSampler:
    """The actions of at most `steps` steps, each [B, ...]."""

    def __init__(self, steps: int, greedy: bool, keeps_log_probs: bool) -> None:
        self.steps, self.greedy, self.keeps_log_probs = steps, greedy, keeps_log_probs
        # [steps, B, actions], used from its end: a step's noise, and then its log-probabilities.
        # Keeping a small tensor for each step instead would fragment the heap.
        self.table: Tensor | None = None
        self.unused: list[Tensor] = []  # its rows
        self.known_log_probs: list[Tensor] = []  # under any other kind of policy

    def sample(self, policy: Distribution) -> Tensor:
        if type(policy) is not Categorical or self.greedy:  # a subclass may have its own way
            action = policy.mode() if self.greedy else policy.sample()
            if self.keeps_log_probs:
                self.known_log_probs.append(policy.log_prob(action))
            return action
        if self.table is None:
            self.table = gumbel_noise(policy.log_probs.expand(self.steps, -1, -1))
            self.unused = list(self.table)
        row = self.unused.pop()
        action = (policy.log_probs + row).argmax(-1)
        row.copy_(policy.log_probs)
        return action

    def log_probs(self, actions: NDArray[Any]) -> Tensor:
        """Of all the actions that were sampled, [steps so far, B]."""
        if self.table is None:
            return torch.stack(self.known_log_probs)
        used = self.table[len(self.unused) :].flip(0)
        return used.gather(-1, send(actions, used.device)[..., None])[..., 0]

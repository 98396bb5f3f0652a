"""Drawing actions step by step, with as much as possible done once for all the steps.

On a few rows, an operation costs the same whatever it computes. So a categorical policy's noise is
drawn beforehand, and the log-probabilities are looked up afterwards, in the distributions that
acted. There is no second forward pass.
"""

import torch
from torch import Tensor

from minirl.core.distributions import Categorical, Distribution
from minirl.masking import gumbel_noise


class Draws:
    """The actions of at most `steps` steps, each [B, ...]."""

    def __init__(self, steps: int, greedy: bool, keeps_log_probs: bool) -> None:
        self.steps, self.greedy, self.keeps_log_probs = steps, greedy, keeps_log_probs
        self.noise: list[Tensor] = []  # for the steps to come, each [B, actions]
        self.actions: list[Tensor] = []
        self.tables: list[Tensor] = []  # the log-probabilities of categorical policies
        self.known_log_probs: list[Tensor] = []  # under any other

    def draw(self, policy: Distribution) -> Tensor:
        if type(policy) is Categorical and not self.greedy:  # a subclass may draw in its own way
            if not self.noise:
                self.noise = list(gumbel_noise(policy.log_probs.expand(self.steps, -1, -1)))
            action = (policy.log_probs + self.noise.pop()).argmax(-1)
            self.tables.append(policy.log_probs)
        else:
            action = policy.mode() if self.greedy else policy.sample()
            if self.keeps_log_probs:
                self.known_log_probs.append(policy.log_prob(action))
        self.actions.append(action)
        return action

    def log_probs(self) -> Tensor:
        """Of the actions so far, [steps, B]."""
        if self.known_log_probs:
            return torch.stack(self.known_log_probs)
        return torch.stack(self.tables).gather(-1, torch.stack(self.actions)[..., None])[..., 0]

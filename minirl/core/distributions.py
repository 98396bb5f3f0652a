"""Action distributions over [T, B], in plain tensor operations: `torch.distributions` is slow."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from minirl.masking import hide_illegal, masked_argmax, masked_expectation, masked_sample


class Distribution(Protocol):
    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor:
        """KL(self || other), for another distribution of the same kind."""


class Categorical:
    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self.log_probs = hide_illegal(logits, mask).log_softmax(-1)  # [T, B, actions]
        self.mask = mask

    def sample(self) -> Tensor:
        return masked_sample(self.log_probs, self.mask)

    def mode(self) -> Tensor:
        return masked_argmax(self.log_probs, self.mask)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -masked_expectation(self.log_probs, self.log_probs, self.mask)

    def kl(self, other: "Categorical") -> Tensor:
        return masked_expectation(self.log_probs, self.log_probs - other.log_probs, self.mask)


class MultiCategorical:
    """Independent choices, one for each part of a MultiDiscrete action."""

    def __init__(self, logits: Tensor, mask: Tensor | None, sizes: tuple[int, ...]) -> None:
        masks = [None] * len(sizes) if mask is None else mask.split(sizes, -1)
        self.parts = list(map(Categorical, logits.split(sizes, -1), masks))

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.stack(list(map(Categorical.log_prob, self.parts, action.unbind(-1)))).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def kl(self, other: "MultiCategorical") -> Tensor:
        return torch.stack(list(map(Categorical.kl, self.parts, other.parts))).sum(0)


class Gaussian:
    """Independent normal distributions, one for each dimension of a Box action."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)  # [T, B, dimensions]
        self.std = self.log_std.exp()

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.std
        return (-0.5 * z.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        spread = (self.std.square() + (self.mean - other.mean).square()) / other.std.square()
        return (other.log_std - self.log_std + 0.5 * (spread - 1)).sum(-1)

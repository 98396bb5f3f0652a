"""Action masking: what a legal action is, and how every choice is kept among the legal ones.

A mask is a bool array with one entry for each action, true where it is legal. The parts of a
MultiDiscrete action lie side by side in it. An env without masks has `None`, at no cost.

The mask is stored with the observation, so the loss sees the same distribution as the actor did.
Masking only while sampling would give a wrong gradient (Huang and Ontañón, 2020, "A Closer Look
at Invalid Action Masking in Policy Gradient Algorithms").
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minirl.errors import EnvError

# Reading masks from an environment


def mask_key(observation: Any, actions: int) -> str | None:
    """The entry of a dict observation that holds the mask, if there is one."""
    if not isinstance(observation, Mapping):
        return None
    if "action_mask" in observation:
        return "action_mask"
    # Tianshou's name, which may also mean something else, such as a segmentation mask.
    return "mask" if np.shape(observation.get("mask", 0))[-1:] == (actions,) else None


def find_mask(
    observation: Any, key: str | None, info: Mapping[str, Any], method: Callable[[], Any] | None
) -> Any:
    """The env's mask as it gave it: in the observation, in the info or from `action_masks()`."""
    if key is not None:
        return observation.get(key)
    if "action_mask" in info:
        return info["action_mask"]
    return method() if method else None


def read_mask(given: Any, actions: int) -> NDArray[np.bool_]:
    """Any spelling of one mask as bool [actions]. A missing or empty one is all false."""
    if type(given) is np.ndarray and given.dtype == bool and given.shape == (actions,):
        return given.copy()
    if isinstance(given, tuple | list) and given and np.ndim(given[0]) == 1:
        given = np.concatenate(given)  # one mask for each part of a MultiDiscrete action
    mask = np.ravel([] if given is None else given)
    if mask.size == 0:
        return np.zeros(actions, bool)
    if mask.size != actions:
        raise EnvError(f"the action mask has {mask.size} entries, but there are {actions} actions")
    legal = mask.astype(bool)
    if mask.dtype != bool and (legal != mask).any():
        raise EnvError(f"the action mask must hold 1 for legal and 0 for illegal, not {mask}")
    return legal


def has_legal_action(mask: NDArray[np.bool_], sizes: tuple[int, ...]) -> NDArray[np.bool_]:
    """[..., actions] -> [...]: whether every part of the action has something to choose."""
    if len(sizes) == 1:
        return np.asarray(mask.any(-1))
    part_starts = np.cumsum((0, *sizes[:-1]))
    return np.asarray(np.logical_or.reduceat(mask, part_starts, axis=-1).all(-1))


# Applying them. Scores and masks are [..., actions].


def hide_illegal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or Q-values that no softmax or argmax can take an illegal action from.

    The lowest finite number does that in any dtype: -1e9 overflows float16, and -inf turns
    differences of log-probabilities into NaN. `where` also gives illegal scores zero gradient.
    """
    return scores if mask is None else torch.where(mask, scores, torch.finfo(scores.dtype).min)


def masked_argmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    return hide_illegal(scores, mask).argmax(-1)


def gumbel_noise(like: Tensor) -> Tensor:
    """argmax(logits + noise) samples from their softmax. The noise is finite, so it neither lifts
    a hidden action nor sinks the only legal one."""
    uniform = torch.rand_like(like, memory_format=torch.contiguous_format)
    return uniform.clamp_(min=torch.finfo(like.dtype).tiny).log_().neg_().log_().neg_()


def masked_sample(log_probs: Tensor, mask: Tensor | None) -> Tensor:
    return masked_argmax(log_probs + gumbel_noise(log_probs), mask)


def masked_expectation(log_probs: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The sum of p * value over the legal actions, as in an entropy or a KL divergence.

    An illegal action's value is huge. Its zero probability hides that in the sum, but not in the
    gradient, which overflows to NaN. So the value goes before the product is taken.
    """
    if mask is None:
        return (log_probs.exp() * values).sum(-1)
    # The softmax equals `exp` here, which is six times slower where it underflows.
    return (log_probs.softmax(-1) * torch.where(mask, values, 0)).sum(-1)


def masked_mean(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores.mean(-1)
    return torch.where(mask, scores, 0).sum(-1) / mask.sum(-1).clamp(min=1)

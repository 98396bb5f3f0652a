"""The one layout of experience: time-major rows, [T, B].

A row holds an observation, the action taken on it and what that action earned. An episode's final
observation is a row of its own, with `valid` false:

    obs         s0  s1  s2  s0' s1'
    first       1   0   0   1   0
    valid       1   1   0   1   1
    truncated   0   1   0   0   0

So a step always leads to the next row, and a truncated step bootstraps from it like any other, with
the right mask and recurrent state. In return, every mean and count must skip the invalid rows.
A rollout ends with one extra row that has only been observed, for its last step to bootstrap from.

Envs, replay and shared memory hold rows as one numpy record array. Learners get them as a `Batch`.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minirl.core.spaces import Spec
from minirl.core.transfers import send_fields

Rows = NDArray[Any]  # records of `row_dtype`


def row_dtype(spec: Spec, state_size: int = 0) -> np.dtype[np.void]:
    fields: list[Any] = [(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.leaves]
    fields += [("mask", bool, (sum(spec.action_sizes),))] if spec.masked else []
    fields += [("action", np.int64 if spec.action_sizes else np.float32, spec.action_shape)]
    fields += [("state", np.float32, (state_size,))]
    fields += [(name, np.float32) for name in ("log_prob", "reward")]
    fields += [(name, bool) for name in ("first", "valid", "terminated", "truncated")]
    fields += [("info", np.float64, (len(spec.info_keys),))] if spec.info_keys else []
    return np.dtype(fields, align=True)


@dataclass(slots=True)
class Inputs:
    """What a network reads. Index it like one of its tensors."""

    obs: dict[str, Tensor]  # [T, B, ...] for each leaf of the observation
    mask: Tensor | None  # [T, B, actions]
    first: Tensor  # [T, B], true on an episode's first row

    @classmethod
    def from_rows(cls, rows: Rows, device: torch.device) -> Self:
        names = rows.dtype.names or ()
        leaves = [name for name in names if name.startswith("obs")]
        others = [name for name in cls.__match_args__[1:] if name in names]
        fields = send_fields(rows, leaves + others, device)
        obs = {name: fields.pop(name) for name in leaves}
        return cls(obs, fields.pop("mask", None), **fields)

    def __getitem__(self, index: Any) -> Self:
        obs = {name: leaf[index] for name, leaf in self.obs.items()}
        others = (getattr(self, name)[index] for name in self.__match_args__[2:])
        return type(self)(obs, self.mask_at(index), *others)

    def mask_at(self, index: Any) -> Tensor | None:
        return None if self.mask is None else self.mask[index]

    @property
    def last_mask(self) -> Tensor | None:
        return self.mask_at(-1)


@dataclass(slots=True)
class Batch(Inputs):
    """What a learner reads."""

    valid: Tensor  # [T, B], true where the env really took the action
    action: Tensor  # [T, B, ...] as sampled: counted from zero, or unscaled and unclipped
    log_prob: Tensor  # [T, B] of that action, under the policy that sampled it
    reward: Tensor  # [T, B]
    terminated: Tensor  # [T, B]: nothing follows this step, so there is nothing to bootstrap from
    truncated: Tensor  # [T, B]: the episode was cut after this step, but its future has a value
    state: Tensor  # [T, B, state size], the actor's recurrent state before the row

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.obs, self.mask, self.first)


def check_shapes(*tensors: Tensor) -> None:
    """Tensors that should match must not broadcast: [T] against [T, 1] would give [T, T]."""
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ValueError(f"expected tensors of one shape, [T] or [T, B], but got {shapes}")

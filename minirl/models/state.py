"""A model's memory, of any shape, as the one [B, state_size] tensor that minirl stores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from minirl.errors import ModelShapeError


class StateLayout:
    """The state's tensors lie side by side, followed by a one.

    So a stored state of all zeros, which minirl starts from, stands for the model's own initial
    state, whatever that is.
    """

    def __init__(self, initial_state: Callable[[int], Any]) -> None:
        two, three = pytree.tree_leaves(initial_state(2)), initial_state(3)
        self.nesting = pytree.tree_map(lambda _: 0, three)  # torch warns when a TreeSpec is copied
        if not two or not all(isinstance(x, Tensor) and x.dtype == torch.float32 for x in two):
            raise ModelShapeError(
                "the model's initial_state(n) must return float32 tensors, alone or in tuples, "
                f"lists or dicts, but returned {describe(three)}"
            )
        self.batch_axes = list(map(_batch_axis, two, pytree.tree_leaves(three)))
        self.shapes = [
            x.select(axis, 0).shape for x, axis in zip(two, self.batch_axes, strict=True)
        ]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.size = sum(self.sizes) + 1

    def flatten(self, state: Any) -> Tensor:
        tensors, parts = self._structure().flatten_up_to(state), []
        for x, shape, axis in zip(tensors, self.shapes, self.batch_axes, strict=True):
            # In an export, torch 2.11 gives an nn.LSTM's state one axis too many.
            x = x.reshape(*shape[:axis], -1, *shape[axis:])
            parts.append(x.movedim(axis, 0).reshape(-1, shape.numel()))
        return torch.cat([*parts, parts[0].new_ones(len(parts[0]), 1)], 1)

    def unflatten(self, flat: Tensor) -> Any:
        """The tensors are new ones, so the model may change them in place."""
        parts = zip(flat[:, :-1].split(self.sizes, 1), self.shapes, self.batch_axes, strict=True)
        tensors = [x.reshape(-1, *shape).movedim(0, axis) for x, shape, axis in parts]
        copies = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        return pytree.tree_unflatten(copies, self._structure())

    def _structure(self) -> pytree.TreeSpec:
        return pytree.tree_structure(self.nesting)


def _batch_axis(two: Tensor, three: Tensor) -> int:
    """It is 0 for a cell's state, and 1 for an nn.LSTM's."""
    pairs = enumerate(zip(two.shape, three.shape, strict=False))
    changed = {axis: sizes for axis, sizes in pairs if sizes[0] != sizes[1]}
    if list(changed.values()) != [(2, 3)]:
        raise ModelShapeError(
            "each tensor from the model's initial_state(n) must have one axis of length n, but one "
            f"has shape {list(two.shape)} for n = 2 and {list(three.shape)} for n = 3"
        )
    return next(iter(changed))


def describe(nested: Any) -> str:
    """Its structure, with the shape in place of each tensor."""

    def shape(x: Any) -> str:
        if not isinstance(x, Tensor):
            return type(x).__name__
        return str(list(x.shape)) + ("" if x.dtype == torch.float32 else f" of {x.dtype}")

    return str(pytree.tree_map(shape, nested)).replace("'", "")

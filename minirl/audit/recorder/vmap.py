"""Runs `torch.vmap` as a loop, since the tensors within it have no numbers that can be read."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _loop(*given: Any, **kwargs: Any) -> Any:
    func, size, in_axes, args, structure, out_axes, _randomness = given
    columns = [[a] * size if axis is None else a.unbind(axis) for a, axis in zip(args, in_axes)]
    results = [func(*pytree.tree_unflatten(row, structure), **kwargs) for row in zip(*columns)]
    flat = [pytree.tree_flatten(one, is_leaf=lambda x: hasattr(x, "unbind")) for one in results]
    leaves, layout = zip(*(leaves for leaves, _ in flat)), flat[0][1]
    is_shared = isinstance(out_axes, int)
    axes = [out_axes] * layout.num_leaves if is_shared else pytree.tree_leaves(out_axes)
    stacked = [x[0] if axis is None else torch.stack(x, axis) for x, axis in zip(leaves, axes)]
    return pytree.tree_unflatten(stacked, layout)


def install() -> None:
    vars(import_module("torch._functorch.vmap"))["_flat_vmap"] = _loop

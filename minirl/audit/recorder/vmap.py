"""Runs `torch.vmap` as a loop, since the tensors within it have no numbers that can be read."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _loop(
    func: Any, size: int, in_dims: Any, args: Any, structure: Any, out_dims: Any, _: Any, **kwargs: Any
) -> Any:
    columns = [[arg] * size if axis is None else arg.unbind(axis) for arg, axis in zip(args, in_dims)]
    results = [func(*pytree.tree_unflatten(row, structure), **kwargs) for row in zip(*columns)]
    flat = [pytree.tree_flatten(one, is_leaf=lambda x: hasattr(x, "unbind")) for one in results]
    leaves, layout = zip(*(leaves for leaves, _ in flat)), flat[0][1]
    axes = [out_dims] * layout.num_leaves if isinstance(out_dims, int) else pytree.tree_leaves(out_dims)
    stacked = [some[0] if axis is None else torch.stack(some, axis) for some, axis in zip(leaves, axes)]
    return pytree.tree_unflatten(stacked, layout)


def install() -> None:
    vars(import_module("torch._functorch.vmap"))["_flat_vmap"] = _loop

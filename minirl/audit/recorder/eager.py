"""Undoes what would hide the script's operations: TorchScript, `torch.vmap` and CUDA graphs."""

from __future__ import annotations

import copy
import sys
from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import journal


def _loop(*given: Any, **kwargs: Any) -> Any:
    """In place of `vmap`, within which a tensor has no numbers that can be read."""
    func, size, in_axes, args, structure, out_axes, _randomness = given
    columns = [_copies(a, size) if i is None else a.unbind(i) for a, i in zip(args, in_axes)]
    results = [func(*pytree.tree_unflatten(row, structure), **kwargs) for row in zip(*columns)]
    flat = [pytree.tree_flatten(one, is_leaf=lambda x: hasattr(x, "unbind")) for one in results]
    leaves, layout = zip(*(leaves for leaves, _ in flat)), flat[0][1]
    is_shared = isinstance(out_axes, int)
    axes = [out_axes] * layout.num_leaves if is_shared else pytree.tree_leaves(out_axes)
    stacked = [x[0] if axis is None else torch.stack(x, axis) for x, axis in zip(leaves, axes)]
    return pytree.tree_unflatten(stacked, layout)


def _copies(argument: Any, count: int) -> list[Any]:
    """A module writes its results into the TensorDict that it is given."""
    is_container = hasattr(argument, "unbind") and not isinstance(argument, torch.Tensor)
    return [copy.copy(argument) if is_container else argument for _ in range(count)]


def _compile_only_to_save(name: str) -> None:
    """`script` and `trace` give the Python code back. torch's own calls get the real thing."""
    real = getattr(torch.jit, name)

    def postponed(obj: Any, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            return real(obj, *args, **kwargs)
        if not isinstance(obj, torch.nn.Module):
            return obj

        def compiled() -> Any:
            with torch._C.DisableTorchFunction():
                return real(obj, *args, **kwargs)

        twin: Any = copy.copy(obj)  # with the same parameters
        twin.save = lambda *where, **options: compiled().save(*where, **options)
        twin.save_to_buffer = lambda **options: compiled().save_to_buffer(**options)
        return twin

    setattr(torch.jit, name, postponed)


def _refuse_graphs(cls: Any, *args: Any, **kwargs: Any) -> None:
    text = "it uses CUDA graphs, whose operations cannot be watched"
    journal.refuse(text, "Switch them off for the audit.")


def install() -> None:
    _compile_only_to_save("script")
    _compile_only_to_save("trace")
    jit: Any = torch.jit
    jit.script_method = jit.freeze = jit.optimize_for_inference = lambda obj, *_, **__: obj
    jit.ScriptModule._disable_script_meta = True  # which would compile the script's subclasses
    torch.cuda.CUDAGraph.__new__ = _refuse_graphs  # type: ignore[assignment, method-assign]
    vars(import_module("torch._functorch.vmap"))["_flat_vmap"] = _loop

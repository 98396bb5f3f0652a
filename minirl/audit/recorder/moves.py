"""Follows rows through an operation that rearranges them, by making the same move on numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .traces import Trace, tensors_in, trace_of

JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
# These may change which rows a tensor holds, or their order. Any other operation keeps both.
MOVES = {"__getitem__", "index_select", "gather", "narrow", "select", "masked_select", *JOINS}
MOVES |= {"split", "split_with_sizes", "chunk", "unbind", "tensor_split", "flip", "roll"}
MOVES |= {"repeat", "repeat_interleave", "tile", "expand", "expand_as"}
MOVES |= {"transpose", "swapaxes", "permute", "movedim", "t", "T", "mT"}
MOVES |= {"pad_sequence", "pack_padded_sequence", "pad_packed_sequence"}
# These write their last tensor into their first.
WRITES = {"setitem", "masked_scatter", "index_put", "index_copy"}


class Numbering:
    """Rows are numbered from 1. A 0 stands for anything that came from elsewhere."""

    def __init__(self) -> None:
        self.known: list[NDArray[Any]] = [np.zeros((1, 2), np.uint64)]
        self.width = 0

    def of(self, tensor: Tensor, like: Trace | None = None) -> Tensor:
        """A tensor that holds other features of the rows of `like` shares their numbers."""
        trace = trace_of(tensor)
        if trace is None or trace.rows is None or tensor.numel() % len(trace.rows):
            return torch.zeros_like(tensor, dtype=torch.int32)
        first, rows = sum(map(len, self.known)), trace.rows
        if like and like.rows is not None and len(like.rows) == len(rows):
            first, rows = 1, like.rows
        self.known.append(rows)
        self.width = tensor.numel() // len(rows)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=tensor.device) + first
        return numbers.repeat_interleave(self.width).view(tensor.shape)

    def rows(self, moved: Tensor) -> NDArray[Any] | None:
        numbers = moved.cpu().numpy().ravel().clip(0)
        if not numbers.any() or numbers.max() >= sum(map(len, self.known)):
            return None
        if moved.shape[-1:] != (self.width,):  # features from elsewhere leave the row what it is
            numbers = numbers[numbers > 0]
        width = np.gcd.reduce(np.append(np.flatnonzero(np.diff(numbers)) + 1, len(numbers)))
        return np.asarray(np.concatenate(self.known)[numbers[::width]])


def rows_after_move(
    func: Callable[..., Any], name: str, args: Any, kwargs: Any, lead: Trace
) -> list[NDArray[Any] | None]:
    """The rows of each result."""
    numbering = Numbering()
    if isinstance(args[0], Tensor):
        source: Any = numbering.of(args[0])
    else:
        like = lead if name in JOINS and _joins_features(name, args, kwargs) else None
        source = [numbering.of(tensor, like) for tensor in args[0]]
    kwargs = {key: x for key, x in kwargs.items() if key != "out"}  # which has the real result
    return list(map(numbering.rows, tensors_in([func(source, *args[1:], **kwargs)])))


def rows_after_write(func: Callable[..., Any], args: Any, kwargs: Any) -> NDArray[Any] | None:
    numbering = Numbering()
    target, source = numbering.of(args[0]), numbering.of(args[-1])
    result = func(target, *args[1:-1], source, **kwargs)
    return numbering.rows(target if result is None else result)


def _joins_features(name: str, args: Any, kwargs: Any) -> bool:
    """As opposed to rows. Branches such as a dict's encoders have other hashes for the same row."""
    traced = [(tensor, trace_of(tensor)) for tensor in args[0]]
    with_rows = [(tensor, t.rows) for tensor, t in traced if t and t.rows is not None]
    tensor, rows = with_rows[0]
    default = int(name == "hstack" and tensor.dim() > 1)
    axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", default))
    inner = (
        tensor.shape[axis % (tensor.dim() + 1) :] if name == "stack" else tensor.shape[axis:][1:]
    )
    return bool(math.prod(inner) * len(rows) < tensor.numel())

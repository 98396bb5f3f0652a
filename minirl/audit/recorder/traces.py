"""What is known of a tensor: which rows it holds, and which layers it came through.

A trace is kept beside its tensor, and not in it, so no narrow layer or normalisation can spoil it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# These may change which rows a tensor holds, or their order. Any other operation keeps both.
MOVES = {"__getitem__", "index_select", "gather", "narrow", "select", "masked_select"}
MOVES |= {"split", "chunk", "unbind", "tensor_split", "flip", "roll"}
MOVES |= {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
MOVES |= {"repeat", "repeat_interleave", "tile", "expand", "expand_as"}
MOVES |= {"transpose", "swapaxes", "permute", "movedim", "t", "T", "mT"}


class Trace(NamedTuple):
    rows: NDArray[Any] | None  # [N], in the order of the tensor's elements; None if lost
    layers: frozenset[int] = frozenset()  # the last ones that it came through
    outputs: tuple[int, ...] = ()  # the last recorded stages of a head that it came from
    path: str = ""  # as in `records.Output`
    stage: str = ""  # as there, or "probabilities" or "scored" after a softmax
    exact: bool = False  # whether it is made of those outputs alone
    real: bool = True
    noisy: bool = False  # whether it holds Gaussian noise that is not yet in an action


_traces: dict[int, tuple[Any, Trace]] = {}


def trace_of(tensor: Any) -> Trace | None:
    entry = _traces.get(id(tensor))
    return entry[1] if entry else None


def mark(tensor: Tensor, trace: Trace) -> None:
    key, forget = id(tensor), _traces.pop
    _traces[key] = weakref.ref(tensor, lambda _: forget(key, None)), trace


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            yield from tensors_in(value)


def rows_after_move(func: Callable[..., Any], args: Any, kwargs: Any) -> list[NDArray[Any] | None]:
    """The rows of each result, found by making the same move on tensors of row numbers."""
    known: list[NDArray[Any]] = []

    def numbered(tensor: Tensor) -> Tensor:
        trace = trace_of(tensor)
        if trace is None or trace.rows is None or tensor.numel() % max(len(trace.rows), 1):
            return torch.full_like(tensor, -1, dtype=torch.int32)
        # Branches that hold the same rows, such as a dict's encoders, share their numbers.
        same_count = [rows for rows in known if len(rows) == len(trace.rows)]
        first = 0 if same_count and not _joins_rows(args, kwargs) else sum(map(len, known))
        known.append(trace.rows)
        numbers = torch.arange(len(trace.rows), dtype=torch.int32, device=tensor.device) + first
        return numbers.repeat_interleave(tensor.numel() // len(trace.rows)).view(tensor.shape)

    source = numbered(args[0]) if isinstance(args[0], Tensor) else list(map(numbered, args[0]))
    moved = tensors_in([func(source, *args[1:], **kwargs)])
    return [_rows_of(numbers.cpu().numpy().ravel(), known) for numbers in moved]


def _joins_rows(args: Any, kwargs: Any) -> bool:
    """Whether a concatenation adds rows, as opposed to features."""
    axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    return bool(axis == 0 and args[0][0].dim() > 1)


def _rows_of(numbers: NDArray[Any], known: list[NDArray[Any]]) -> NDArray[Any] | None:
    numbers = numbers[numbers >= 0]  # features from elsewhere leave the row what it is
    if not len(numbers):
        return None
    changes = np.flatnonzero(np.diff(numbers)) + 1
    width = np.gcd.reduce([len(numbers), *changes])
    return np.asarray(np.concatenate(known)[numbers[::width]])

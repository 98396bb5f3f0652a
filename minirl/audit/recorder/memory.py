"""Records each call of a recurrent layer: which rows it read, and from which state.

A state is known by a hash of its numbers. So it is known again after any buffer, in any process.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import journal, puppet
from .records import Recurrence
from .traces import tensors_in

CELLS = {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
MEMORIES = {"lstm", "gru", "rnn_tanh", "rnn_relu", *CELLS}


def follow(name: str, args: Any, result: Any, layer: int, rows: NDArray[Any]) -> NDArray[Any]:
    """-> the rows [N, 2] of the layer's outputs, each with its new moment."""
    is_packed = _is_packed(name, args)
    if name not in CELLS and args[8 if is_packed else 7]:
        cannot_follow(f"a bidirectional {name.upper()}")
        return rows
    before, after = list(tensors_in([args[1 + is_packed]])), list(tensors_in([result]))
    places = _places(name, args, is_packed)  # [T, B]: where each row is in the input, or -1
    first, present = journal.numbers(places.size), places >= 0
    read = np.where(present[..., None], rows[places], np.uint64(0))
    columns, ends = places.shape[1], after[-len(before) :]
    journal.write(
        Recurrence(
            layer,
            puppet.checksum(weights(name, args)[0]),
            first,
            rows=read[..., 0],
            below=read[..., 1],
            lengths=present.sum(0),
            before=_hashes(before, columns),
            after=_hashes(ends, columns),
            has_graph=after[0].requires_grad,
            attached=before[0].requires_grad,
            site=journal.caller()[0],
        )
    )
    remembered = rows.copy()
    remembered[places[present], 1] = first + np.flatnonzero(present)
    return remembered


def weights(name: str, args: Any) -> list[Tensor]:
    return list(tensors_in(args[2 + _is_packed(name, args) :]))


def _is_packed(name: str, args: Any) -> bool:
    """Then the sizes of the batches come before the state."""
    return name not in CELLS and isinstance(args[1], Tensor) and not args[1].is_floating_point()


def cannot_follow(what: str) -> None:
    journal.remark("memory", what, journal.caller()[0])


def _places(name: str, args: Any, is_packed: bool) -> NDArray[Any]:
    inputs = args[0]
    places = np.arange(inputs.numel() // inputs.shape[-1])
    if name in CELLS:
        return places[None]
    if is_packed:
        sizes = args[1].numpy()
        present = np.arange(sizes[0]) < sizes[:, None]
        return np.where(present, present.cumsum().reshape(present.shape) - 1, -1)
    places, is_batch_first = places.reshape(inputs.shape[:2]), args[8]
    return places.T if is_batch_first else places


def _hashes(state: list[Tensor], count: int) -> NDArray[Any]:
    """Tensors [layers, B, size] -> [parts, B]."""
    parts = [part.detach().to("cpu", torch.float32).reshape(-1, part.shape[-1]) for part in state]
    arrays = [part.numpy() for part in parts]
    hashes = [np.where(array.any(1), puppet.hashes(array), np.uint64(0)) for array in arrays]
    return np.concatenate(hashes).reshape(-1, count)

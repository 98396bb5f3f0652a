"""Notices a critic that reads an action, as SAC's does, and takes the action out of its rows.

A layer is known to read one once a policy's action has reached it. From then on, every layer of its
shape does, also where the action comes from a buffer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import journal
from .derivatives import as_array
from .records import BOX_FILE
from .traces import Critique, Joint, Trace, merge, trace_of


def is_action(tensor: Tensor, trace: Trace | None) -> bool:
    """Whether it comes from a head, and is as wide as the Box of an env in any process."""
    if trace is None or not (trace.outputs or trace.draw) or not tensor.dim():
        return False
    return journal.is_told(f"{BOX_FILE}{tensor.shape[-1]}")


def find_joint(pieces: list[Tensor], result: Tensor) -> Joint | None:
    """Where an action lies among pieces that were put side by side."""
    traces = list(map(trace_of, pieces))
    for index, (piece, trace) in enumerate(zip(pieces, traces)):
        if trace and piece.shape[:-1] == result.shape[:-1] and is_action(piece, trace):
            start = sum(earlier.shape[-1] for earlier in pieces[:index])
            rest = merge([other for other in traces if other and other is not trace], False, False)
            return Joint(slice(start, start + piece.shape[-1]), _source(trace), rest)
    return None


def _source(trace: Trace) -> int:
    return trace.draw or trace.outputs[0]


class Critics:
    def __init__(self) -> None:
        self.columns: dict[Any, slice] = {}  # of the action, by the shape of the layer's weight

    def split(self, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Trace | None, Critique | None]:
        """A layer's inputs without the action, their trace, and the action."""
        trace, source = trace_of(inputs), 0
        if trace and trace.joint:
            self.columns[weight.shape], source, trace = trace.joint
        elif trace and is_action(inputs, trace):
            self.columns[weight.shape] = slice(0, inputs.shape[-1])
            source, trace = _source(trace), None
        columns = self.columns.get(weight.shape)
        if columns is None:
            return inputs, trace, trace.critique if trace else None
        rest = torch.cat([inputs[..., : columns.start], inputs[..., columns.stop :]], -1)
        return rest, trace, Critique(inputs, columns, source)


def describe(critique: Critique, values: Tensor, rows: int) -> tuple[Any, Any, int]:
    """The last fields of `records.Output`."""
    inputs, columns, source = critique
    slope = None
    if source and inputs.requires_grad and values.requires_grad:
        (gradient,) = torch.autograd.grad(values.sum(), inputs, retain_graph=True)
        slope = as_array(gradient[..., columns], rows)
    return as_array(inputs[..., columns], rows), slope, source

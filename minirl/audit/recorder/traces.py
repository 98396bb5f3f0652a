"""What is known of a tensor: which rows it holds, and which layers it came through.

A trace is kept beside its tensor, and not in it, so no narrow layer or normalisation can spoil it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor


class Critique(NamedTuple):
    """The action that a critic's features depend on."""

    inputs: Tensor  # of the layer that read it
    columns: slice
    source: int  # as in `records.Output`


class Joint(NamedTuple):
    """A policy's action that lies beside other features."""

    columns: slice
    source: int
    rest: Trace


class Trace(NamedTuple):
    # [N, 2]: each row and its moment, in the order of the tensor's elements; None if lost.
    rows: NDArray[Any] | None
    layers: frozenset[int] = frozenset()  # the last ones that it came through
    outputs: tuple[int, ...] = ()  # the last recorded stages of a head that it came from
    path: str = ""  # as in `records.Output`
    stage: str = ""  # as there, or "probabilities", "scored" or "masked" after a softmax
    exact: bool = False  # whether it is made of those outputs alone
    real: bool = True
    noisy: bool = False  # whether it holds Gaussian noise that is not yet in an action
    masked: bool = False  # whether an action mask has been applied
    has_raw: bool = False  # whether it is joined to numbers that came through no layer
    blended: bool = False  # whether it is a sum or product of several rows' features
    version: int = 0
    since: int = 0  # when it came to hold these rows
    width: int = 0  # of the last of those outputs
    draw: int = 0  # the recorded draw that it was made from
    joint: Joint | None = None
    critique: Critique | None = None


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


def fitted(rows: NDArray[Any] | None, count: int) -> NDArray[Any] | None:
    """For a layer that is given `count` rows. A move cannot tell a wide row from a repeated one."""
    if rows is None or not count:
        return None
    if count % len(rows) == 0:
        return rows.repeat(count // len(rows), 0)
    kept = rows[:: max(len(rows) // count, 1)]
    is_repeated = len(rows) % count == 0 and (kept.repeat(len(rows) // count, 0) == rows).all()
    return kept if is_repeated else None


def lead(found: list[Trace], newest: bool) -> Trace:
    """The operand whose rows a result has. In a hand-written memory, those are the `newest`."""
    with_rows = [trace for trace in found if trace.rows is not None] or found
    if newest:
        return max(with_rows, key=lambda trace: trace.since)
    return max(with_rows, key=lambda trace: trace.rows is not None and trace.rows[:, 1].any())


def blends_rows(found: list[Trace]) -> bool:
    """Whether one layer's features of different rows meet, as in a memory without weights."""
    hidden = [(t.layers, t.rows[:, 0]) for t in found if t.rows is not None and not t.outputs]
    return any(
        layers & other_layers
        and len(rows) == len(other_rows)
        and ((rows != other_rows) & (rows > 0) & (other_rows > 0)).any()  # padding is row 0
        for (layers, rows), (other_layers, other_rows) in combinations(hidden, 2)
    )


def merge(found: list[Trace], noise: bool, newest: bool, whole: bool = False) -> Trace:
    """The trace of a result, from those of its operands. With `whole`, it has all their outputs."""
    noisy = noise or any(trace.noisy for trace in found)
    if not found:
        return Trace(None, noisy=noisy)
    if len(found) == 1:
        return found[0]._replace(exact=False, noisy=noisy)
    scored = any(trace.stage in ("scored", "probabilities", "masked") for trace in found)
    outputs = tuple(dict.fromkeys(number for trace in found for number in trace.outputs))
    # A running sum over a rollout would otherwise collect every output.
    kept = None if whole else max(8, *(len(trace.outputs) for trace in found))
    return lead(found, newest)._replace(
        layers=frozenset().union(*(trace.layers for trace in found)),
        outputs=outputs[:kept],
        stage="scored" if scored else "",
        exact=False,
        real=all(trace.real for trace in found),
        noisy=noisy,
        blended=any(trace.blended for trace in found),
        draw=max(trace.draw for trace in found),
        critique=next((trace.critique for trace in found if trace.critique), None),
    )

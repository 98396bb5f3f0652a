"""Which lines of the script made each tensor, inside the autograd graph and outside it.

A trail begins at a head's answer, or where numbers enter torch. It is reported when it ends: at a
loss, or where its numbers leave torch.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import journal
from .records import EXITS, Kind, Operation, Site

LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
SUMS = {"add", "sub", "rsub", "addcmul", *LOSSES}
FEWEST_ROWS = 4  # of a batch


class Trail(NamedTuple):
    operations: int = 0  # a bit for each, by its number
    sources: frozenset[Kind] = frozenset()
    after_sum: bool = False
    entry: Site | None = None  # if it has no sources
    total: Site | None = None  # of a term that was summed over a batch, and never divided
    summed: int = 0  # how many numbers went into that term
    has_mean: bool = False  # whether it holds a term that was averaged over one


_trails: dict[int, tuple[Any, Trail]] = {}
_numbers: dict[tuple[Any, ...], int] = {}  # of operations, by their other fields
_reported = {True: 0, False: 0}  # their bits, by whether they led to a loss


def start(tensor: Tensor, kind: Kind) -> None:
    _mark(tensor, Trail(sources=frozenset([kind])))


def follow(name: str, inputs: list[Tensor], results: list[Tensor], given: Sequence[Any]) -> None:
    """`results` has the tensor that was written to, if there is one. `given` are the arguments."""
    found = [_trails[id(tensor)][1] for tensor in inputs if id(tensor) in _trails]
    if not found and any(isinstance(tensor, nn.Parameter) for tensor in inputs):
        return
    traced = [trail for trail in found if trail.sources]
    entry = next((trail.entry for trail in found if not trail.sources), None)
    if not traced:
        trail = Trail(entry=entry or journal.caller()[0]) if results else None
    elif results or (name in EXITS and inputs[0].is_floating_point()):
        trail = _after(name, traced, entry, any(tensor.requires_grad for tensor in results))
        trail = _reduced(trail, name, inputs, results, given) if results else trail
    else:  # an action, perhaps
        trail = traced[0] if name in EXITS else None
    if trail and not results:
        report(trail, in_loss=False)
    for tensor in results:
        is_written = any(tensor is one for one in inputs)
        if trail and (is_written or id(tensor) not in _trails):  # or it is a new stage
            _mark(tensor, trail)
            if is_written and traced and tensor._base is not None:
                _mark(tensor._base, trail)


def pass_on(inputs: Any) -> None:
    """To another network, as an action is."""
    if id(inputs) in _trails:
        report(_trails[id(inputs)][1], in_loss=False)


def end(losses: Sequence[Tensor]) -> None:
    for trail in (_trails[id(loss)][1] for loss in losses if id(loss) in _trails):
        report(trail, in_loss=True)
        if trail.total and trail.has_mean:
            journal.remark("total", "one term is summed, and another averaged", trail.total)


def report(trail: Trail, in_loss: bool) -> None:
    if new := trail.operations & ~_reported[in_loss]:
        _reported[in_loss] |= new
        for fields, number in [*_numbers.items()]:
            if new >> number & 1:
                journal.write(Operation(number, in_loss, *fields))


def _after(name: str, traced: list[Trail], entry: Site | None, has_gradient: bool) -> Trail:
    site, called = journal.caller()
    operations, sources, after_sum, _, total, summed, has_mean = traced[0]
    for other in traced[1:]:
        operations, sources = operations | other.operations, sources | other.sources
        after_sum, has_mean = after_sum or other.after_sum, has_mean or other.has_mean
        total, summed = total or other.total, summed or other.summed
    name = called if called in ("entropy", "log_prob", "kl_divergence") else name
    fields = name, sources, has_gradient, after_sum, site, entry
    operations |= 1 << _numbers.setdefault(fields, len(_numbers))
    terms = (total, summed, has_mean) if has_gradient else (None, 0, False)
    return Trail(operations, sources, after_sum or name in SUMS, None, *terms)


def _reduced(
    trail: Trail, name: str, inputs: list[Tensor], results: list[Tensor], given: Sequence[Any]
) -> Trail:
    if results[0].numel() > 1 or not results[0].requires_grad:
        return trail
    factors = [factor * trail.summed for factor in given if isinstance(factor, float)]
    is_by_count = len(inputs) > 1 or any(round(factor, 6) in (0.5, 1) for factor in factors)
    if name in ("div", "truediv") or (name == "mul" and is_by_count):
        return trail._replace(total=None, summed=0, has_mean=trail.has_mean or bool(trail.total))
    if inputs[0].numel() < FEWEST_ROWS or name not in ("sum", "mean", *LOSSES):
        return trail
    if name == "sum" or any(isinstance(word, str) and word == "sum" for word in given):
        is_over_rows = inputs[0].dim() == 1 or len(inputs[0]) >= FEWEST_ROWS
        summed = trail._replace(total=journal.caller()[0], summed=inputs[0].numel())
        return summed if is_over_rows else trail
    return trail._replace(has_mean=True)


def _mark(tensor: Tensor, trail: Trail) -> None:
    key, forget = id(tensor), _trails.pop
    _trails[key] = weakref.ref(tensor, lambda _: forget(key, None)), trail

"""Follows a head's answer to where it becomes Q-values or logits."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import critics, derivatives, journal, trails
from .records import HIDDEN, Output
from .traces import Trace, mark, trace_of

SOFTMAXES = {"softmax", "log_softmax", "logsumexp"}
ACTIVATIONS = {"tanh", "sigmoid", "relu", "leaky_relu", "elu", "softplus"}
LAST = {"logits", "parameter"}  # what follows these is a distribution's own work
SUMS = {"add", "sub"}
SPLITS = {"split", "chunk", "tensor_split", "__getitem__"}
# These keep a tensor exact: they are what a dueling head does between its layers and its sums.
EXACT = {"view", "reshape", "view_as", "flatten", "squeeze", "unsqueeze", "contiguous", "clone"}
EXACT |= {"float", "double", "to", "expand", "expand_as", "repeat", "mean", "max", "amax"}


def record_output(tensor: Tensor, trace: Trace, stage: str, path: str, tapped: bool = True) -> int:
    """-> its number, or 0 if its rows were lost."""
    if trace.rows is None or not tensor.numel() or tensor.numel() % len(trace.rows):
        return 0
    values = derivatives.as_array(tensor, len(trace.rows))
    made_of = trace.layers, trace.outputs, trace.rows[:, 0].copy(), trace.rows[:, 1].copy()
    answered = values, trace.version, trace.real, journal.caller()[0]
    critique = trace.critique if stage == "head" and values.shape[1] == 1 else None
    action = critics.describe(critique, tensor, len(values)) if critique else (None, None, 0)
    output = Output(journal.numbers(), stage, path, *made_of, *answered, *action)
    journal.write(output)
    if tapped:
        derivatives.tap(tensor, output)
        trails.start(tensor, (trace.layers, path))
        trace = trace._replace(outputs=(output.number,), width=values.shape[1])
        mark(tensor, trace._replace(path=path, stage=stage, exact=True))
    return output.number


def follow(name: str, args: Any, traces: list[Trace | None], results: list[Tensor]) -> None:
    """Record the results of an operation on a head's answer, if they are a new stage of it."""
    exact = [trace for trace in traces if trace and trace.exact and trace.stage not in LAST]
    if name in SUMS and len(exact) == 1 and exact[0] is traces[0] and _is_centre(args, *traces):
        exact.append(traces[1])  # type: ignore[arg-type]
    if len(exact) < len(traces):
        return
    for index, result in enumerate(results):
        trace = trace_of(result)
        if trace is None:
            continue
        if name in ACTIVATIONS:
            record_output(result, trace, "activation", f"{name}({trace.path})")
        elif name in SUMS and _is_dueling(exact, result):
            record_output(result, trace, "sum", f"{name}({exact[0].path}, {exact[1].path})")
        elif name in SPLITS and _takes_columns(name, args, result):
            part = args[1][-1] if name == "__getitem__" else index
            record_output(result, trace, "part", f"{trace.path}[{part}]")
        elif name in EXACT or (name in SPLITS and result.shape[-1:] == args[0].shape[-1:]):
            mark(result, trace._replace(exact=True))


def _is_centre(args: Any, whole: Trace | None, trace: Trace | None = None) -> bool:
    """Whether a wide head meets one number a row from the same heads, such as its masked mean."""
    if whole is None or trace is None or trace.rows is None or trace.stage == "scored":
        return False
    return trace.layers <= whole.layers and args[0].numel() > args[-1].numel() == len(trace.rows)


def _is_dueling(operands: list[Trace], result: Tensor) -> bool:
    if len(operands) != 2 or operands[0].rows is None or operands[1].rows is None:
        return False
    same_rows = operands[0].rows.tobytes() == operands[1].rows.tobytes()
    return same_rows and result.numel() > len(operands[0].rows)


def _takes_columns(name: str, args: Any, result: Tensor) -> bool:
    """Whether one head holds several things side by side, and this takes one of them."""
    if name != "__getitem__":
        return bool(result.shape[:-1] == args[0].shape[:-1] and result.shape != args[0].shape)
    if not isinstance(args[1], tuple) or not isinstance(args[1][-1], (int, slice)):
        return False
    *leading, _ = args[1]
    whole = all(
        axis is ... or (isinstance(axis, slice) and axis == slice(None)) for axis in leading
    )
    return whole and result.numel() < args[0].numel()


def follow_softmax(name: str, logits: Tensor, trace: Trace, axis: int | None) -> Trace:
    """Record the logits, once. Returns the result's trace."""
    if trace.stage == "probabilities" and trace.exact:
        journal.remark("softmax", "softmax(softmax(logits))", journal.caller()[0])
    elif trace.stage not in ("logits", "probabilities", "scored"):
        axis = int(logits.dim() not in (1, 3)) if axis is None else axis  # as torch guesses
        if logits.dim() and axis % logits.dim() != logits.dim() - 1 and logits.shape[-1] > 1:
            text = f"a softmax over axis {axis} of logits whose actions lie along the last"
            journal.remark("softmax", text, journal.caller()[0])
        trace = trace._replace(masked=trace.masked or bool((logits < HIDDEN).any()))
        # One action's atoms are judged where they lie, among those of the other actions.
        if trace.rows is None or logits.numel() >= trace.width * len(trace.rows):
            record_output(logits, trace, "logits", "logits")
    if name == "softmax":
        return trace._replace(stage="probabilities", exact=True)
    return trace._replace(rows=None, stage="scored", exact=False)

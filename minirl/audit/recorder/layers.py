"""A layer's part in the recording: the first one names the rows, and a head becomes the puppet."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import journal, memory, puppet, tags
from .critics import Critics
from .records import LayerInput, Site
from .stages import record_output
from .traces import Trace, fitted, mark, tensors_in, trace_of
from .weights import Parameters

# For each kind of layer, how many of its input's last axes make one row.
ROW_AXES = {"linear": 1, "conv1d": 2, "conv2d": 3, "layer_norm": 1, "rms_norm": 1}
NORMS = {"layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"}
ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
ROW_AXES |= dict.fromkeys(memory.MEMORIES | ATTENTION, 1)
LAYERS = {*ROW_AXES, *NORMS}


class Layers:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.puppet = parameters, puppet.Puppet()
        self.critics = Critics()
        self.seen: set[int] = set()
        self.first_weights: set[int] = set()  # by id
        self.has_loop = self.has_memory = False
        self.first_features = torch.zeros(0)  # the latest result of a first layer
        self.first_rows: NDArray[Any] | None = None  # and the rows that it was given
        self.pooled_at: Site | None = None  # the latest line that may have mixed rows
        self.tried: set[frozenset[int]] = set()  # the heads whose rows were tried for that

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs, *others = tensors_in([*args, *kwargs.values()])
        seen, trace = inputs, trace_of(inputs)
        critique = trace.critique if trace else None
        if name in ("linear", "layer_norm") and others:
            seen, trace, critique = self.critics.split(inputs, others[0])
        if trace is None or not (trace.layers or trace.rows is not None):
            trace = self._record_input(seen, ROW_AXES.get(name, inputs.dim() - 1))
            self.first_weights.update(map(id, others[:1] if name == "linear" else ()))
            self.first_features, self.pooled_at = next(tensors_in([result])), None
            self.first_rows = trace.rows
        elif trace.has_raw and name == "linear" and id(others[0]) in self.first_weights:
            # A hand-written memory, which is given the observation beside its own last result.
            trace = self._record_input(seen, 1)._replace(layers=trace.layers)
        if name == "batch_norm":
            self.pooled_at = journal.caller()[0]
            if not kwargs.get("training", args[5:6] == (True,)):
                journal.remark("running statistics", "a batch norm is also used in `eval` mode")
        if name in memory.MEMORIES:
            others = memory.weights(name, args)
        origins = (self.parameters.origin(t, name not in NORMS | ATTENTION) for t in others)
        own = [parameter for parameter in origins if parameter is not None]
        layers = frozenset([self.parameters.add_layer(own, trace.layers)]) if own else trace.layers
        rows = trace.rows
        if ROW_AXES.get(name) == 1:
            rows = fitted(rows, inputs.numel() // max(inputs.shape[-1], 1))
        if name in memory.MEMORIES and rows is not None:
            rows = memory.follow(name, args, result, min(layers, default=-1), rows)
        if trace.blended and not self.has_loop:
            memory.cannot_follow(f"a blend of several steps' features, read by a {name} layer")
            self.has_loop = True
        self._notice_memory(name, layers if own else frozenset(), rows)
        trace = Trace(rows, layers, since=trace.since, critique=critique)
        for index, tensor in enumerate(tensors_in([result])):
            mark(tensor, self._of_state(trace, name, args) if index else trace)
        if name == "linear" and own and self.parameters.is_head(*layers):
            is_detached = own[0].requires_grad and not others[0].requires_grad
            self._answer(result, trace, own[0], is_detached and result.requires_grad)
            self._try_rows(result, trace)

    def _try_rows(self, result: Tensor, trace: Trace) -> None:
        """Whether the first row's answer depends on the features of any other."""
        features, rows = self.first_features, self.first_rows
        if trace.layers in self.tried or self.has_memory or rows is None or trace.rows is None:
            return
        others = torch.from_numpy(rows[:, 0] != trace.rows[0, 0])
        # A critic's latest first layer may be the one that reads the action.
        if features.requires_grad and result.requires_grad and others.any() and not others.all():
            first = result.flatten()[: result.shape[-1]].sum()
            (slopes,) = torch.autograd.grad(first, features, retain_graph=True, allow_unused=True)
            if slopes is not None:
                self.tried.add(trace.layers)
                are_mixed = (slopes.cpu().reshape(len(rows), -1)[others].abs() > 0).any()
                site = self.pooled_at or journal.caller()[0]
                journal.remark("mixed rows" if are_mixed else "lone rows", str(len(rows)), site)

    def _notice_memory(self, name: str, layers: frozenset[int], rows: NDArray[Any] | None) -> None:
        is_recurrent = name in memory.MEMORIES
        if name in ATTENTION:
            memory.cannot_follow(f"attention ({name})")
        elif is_recurrent and rows is None:
            memory.cannot_follow(f"the {name.upper()}, whose rows were lost on their way to it")
        elif not (is_recurrent or self.has_loop) and layers & self.parameters.loops:
            memory.cannot_follow(f"a {name} layer that is fed its own results")
            self.has_loop = True
        self.has_memory |= is_recurrent or self.has_loop or name in ATTENTION

    def _of_state(self, trace: Trace, name: str, args: Any) -> Trace:
        """A head may read the final state, and not the outputs."""
        if name not in memory.MEMORIES - memory.CELLS or trace.rows is None or args[0].dim() < 3:
            return trace if name in memory.CELLS else Trace(None, trace.layers)
        grid, is_batch_first = trace.rows.reshape(*args[0].shape[:2], 2), args[8]
        return trace._replace(
            rows=np.tile(grid[:, -1] if is_batch_first else grid[-1], (args[4], 1))
        )

    def _record_input(self, inputs: Tensor, axes: int) -> Trace:
        """Name each row by a hash of its subsample. The audit works out which observation it is."""
        if not inputs.numel():
            return Trace(None)
        shape = tuple(inputs.shape[-axes:])
        flat = inputs.detach().reshape(-1, int(np.prod(shape)))
        kept = tags.pixels(*shape) if len(shape) == 3 else tags.columns(flat.shape[1])
        flat = flat if len(kept) == flat.shape[1] else flat[:, torch.as_tensor(kept)]
        subsamples = flat.to("cpu", torch.float32).numpy() + np.float32(0)  # a copy, without -0.0
        rows = puppet.hashes(subsamples)
        new = [index for index, row in enumerate(rows.tolist()) if row not in self.seen]
        if new:
            self.seen.update(rows.tolist())
            journal.write(LayerInput(shape, rows[new], subsamples[new]))
        since = journal.now() if subsamples.any() else 0  # zeros are an empty state
        return Trace(np.stack([rows, np.zeros_like(rows)], 1), since=since)

    def _answer(self, result: Tensor, trace: Trace, weight: Tensor, is_detached: bool) -> None:
        """A head is a linear layer that feeds no other. Each one counts until it is seen to.

        A gradient that passes detached weights does not train them, and so is not recorded.
        """
        width = result.shape[-1]
        if trace.rows is None:
            return
        checksum = puppet.checksum(weight)
        version = self.puppet.version(min(trace.layers), checksum)
        # A real memory answers differently in each sequence, so a target network must not stay so.
        real = version.is_first and not (self.has_memory and self.parameters.has_stepped)
        if not real:
            # The graph stays whole, since a linear layer's gradient does not need its result.
            scripted = torch.from_numpy(self.puppet.answers(trace.rows[:, 0], width, version))
            result.data.copy_(scripted.view(result.shape))
        trace = trace._replace(real=real, version=checksum)
        record_output(result, trace, "head", f"head{width}", tapped=not is_detached)

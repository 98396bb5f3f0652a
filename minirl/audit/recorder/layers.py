"""A layer's part in the recording: the first one sights the rows, and a head becomes the puppet."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import journal, puppet, tags
from .records import Sight
from .stages import record_output
from .traces import Trace, mark, tensors_in, trace_of
from .weights import Parameters

# For each kind of layer, how many of its input's last axes make one row.
ROW_AXES = {"linear": 1, "conv1d": 2, "conv2d": 3, "layer_norm": 1, "rms_norm": 1}
NORMS = {"layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"}
MEMORIES = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell"}
ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
LAYERS = {*ROW_AXES, *NORMS, *MEMORIES, *ATTENTION}


class Layers:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.puppet = parameters, puppet.Puppet()
        self.sighted: set[int] = set()

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs, *others = tensors_in([*args, *kwargs.values()])
        trace = trace_of(inputs)
        if trace is None or not (trace.layers or trace.rows is not None):
            trace = Trace(self._sight(inputs, ROW_AXES.get(name, inputs.dim() - 1)))
        own = [p for p in map(self.parameters.origin, others) if p is not None]
        layers = frozenset([self.parameters.add_layer(own, trace.layers)]) if own else trace.layers
        trace = Trace(trace.rows, layers)
        if name in MEMORIES or name in ATTENTION:
            text = f"the network has a memory or attention ({name}), at {journal.caller()[0]}"
            journal.obstacle(text, "Only feed-forward networks are read. Use `minirl check`.")
            trace = Trace(None, layers)
        for tensor in tensors_in([result]):
            mark(tensor, trace)
        if name == "linear" and own and self.parameters.is_head(*layers):
            self._answer(result, trace, own[0])

    def _sight(self, inputs: Tensor, axes: int) -> NDArray[Any] | None:
        """Name each row by a hash of its glimpse. The audit works out which observation it is."""
        if not inputs.numel():
            return None
        shape = tuple(inputs.shape[-axes:])
        flat = inputs.detach().reshape(-1, int(np.prod(shape)))
        kept = tags.pixels(*shape) if len(shape) == 3 else tags.columns(flat.shape[1])
        flat = flat if len(kept) == flat.shape[1] else flat[:, torch.as_tensor(kept)]
        glimpses = flat.to("cpu", torch.float32).numpy() + np.float32(0)  # a copy, without -0.0
        positions = np.arange(len(kept), dtype=np.uint64) << np.uint64(32)
        rows = puppet.scramble(glimpses.view(np.uint32) + positions).sum(1, dtype=np.uint64)
        new = [index for index, row in enumerate(rows.tolist()) if row not in self.sighted]
        if new:
            self.sighted.update(rows.tolist())
            journal.write(Sight(shape, rows[new], glimpses[new]))
        return np.asarray(rows)

    def _answer(self, result: Tensor, trace: Trace, weight: Tensor) -> None:
        """A head is a linear layer that feeds no other. Each one counts until it is seen to."""
        width = result.shape[-1]
        if trace.rows is None or len(trace.rows) * width != result.numel():
            return
        if result.dtype in (torch.float16, torch.bfloat16):
            text = "the network computes in half precision, which is too coarse to read"
            journal.obstacle(text, "Switch autocast off for the audit.")
        version = self.puppet.version(min(trace.layers), weight.detach().cpu().float().numpy())
        if version is not None:
            # The graph stays whole, since a linear layer's gradient does not need its result.
            scripted = torch.from_numpy(puppet.answers(trace.rows, width, version))
            result.data.copy_(scripted.view(result.shape))
        record_output(result, trace._replace(real=version is None), "head", f"head{width}")

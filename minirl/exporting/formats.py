"""The two kinds of file. Each gives its bytes, and a function that runs what those bytes hold."""

import io
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from minirl.errors import ExportError, SettingsError
from minirl.exporting.graph import Acting, Tensors

Runner = Callable[[Tensors], Tensors]

BATCH = torch.export.Dim("batch", min=1)
EXAMPLE_ROWS = 7  # unlike most layers' sizes, which torch could take for the batch's


def trace(acting: Acting) -> ExportedProgram:
    """For a batch of any size."""
    example = acting.example(EXAMPLE_ROWS)
    shapes = [{name: {0: BATCH} for name in example}]
    try:
        with mock.patch("builtins.len", _symbolic_len):
            program = torch.export.export(acting, (example,), dynamic_shapes=shapes)
    except Exception as error:
        raise ExportError(
            "torch cannot make the network one graph for batches of any size. Your own module must "
            f"not branch on that size or on a tensor's values, nor turn those into numpy: {error}"
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's folders
    return program


def _symbolic_len(thing: Any, plain: Callable[[Any], int] = len) -> int:
    """Python's own would turn the batch's size into a constant, as in `x.view(len(x), -1)`."""
    return thing.shape[0] if isinstance(thing, torch.Tensor) and thing.dim() else plain(thing)


def as_pt2(acting: Acting) -> tuple[bytes, Runner]:
    torch.export.save(trace(acting), file := io.BytesIO())
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def as_onnx(acting: Acting) -> tuple[bytes, Runner]:
    if not all(map(find_spec, ["onnx", "onnxscript", "onnxruntime"])):
        raise SettingsError("a .onnx file needs minirl's onnx extra: install it, or export to .pt2")
    import onnxruntime

    # Or else it lists each of torchvision's operators as missing.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    program, inputs = trace(acting), list(acting.example(1))
    axes = ({name: {0: "batch"} for name in inputs},)
    names = list(acting(acting.example(1)))
    try:
        converted = torch.onnx.export(
            program, dynamic_shapes=axes, input_names=inputs, output_names=names, verbose=False
        )
        assert converted is not None
        content = converted.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(f"ONNX cannot hold this network, so export to .pt2: {error}") from error

    def run(given: Tensors) -> Tensors:
        outputs = session.run(names, {name: tensor.numpy() for name, tensor in given.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return content, run


FORMATS = {".pt2": as_pt2, ".onnx": as_onnx}

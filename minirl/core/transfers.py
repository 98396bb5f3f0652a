"""Moving arrays to a GPU and back. A copy costs about the same at any small size, and one towards
the host waits for all the work before it, so each way has one copy for all that travels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """It does not wait. CUDA has taken the bytes when it returns, so the array may change."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def send_fields(
    records: NDArray[Any], names: Sequence[str], device: torch.device
) -> dict[str, Tensor]:
    """The named fields of an aligned record array, each as a contiguous tensor of its own."""
    if device == CPU:
        return {name: torch.from_numpy(records[name].copy()) for name in names}
    sent = send(np.ascontiguousarray(records)[..., None].view(np.uint8), device)  # [..., bytes]
    tensors, layout = {}, dict(records.dtype.fields or ())
    for name in names:
        kind, start, *_ = layout[name]
        dtype = torch.from_numpy(np.empty(0, kind.base)).dtype
        field = sent[..., start : start + kind.itemsize].view(dtype)
        tensors[name] = field.reshape(records[name].shape).contiguous()
    return tensors


def fetch(pairs: Sequence[tuple[NDArray[Any], Tensor]]) -> None:
    """Write each tensor into its array. They are on one device, and of any shapes and types."""
    if pairs[0][1].is_cpu:
        for array, tensor in pairs:
            array[...] = tensor.numpy()
        return
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for _, tensor in pairs]
    fetched = torch.cat(parts).cpu().split([len(part) for part in parts])
    for (array, tensor), part in zip(pairs, fetched, strict=True):
        array[...] = part.clone().view(tensor.dtype).view(tensor.shape).numpy()

"""Makes the script compute in plain float32, which the judges need, and says that it did."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import journal

HALVES = (torch.float16, torch.bfloat16)
SCALER: Any = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # it moved in 2.3
FULL_PRECISION = {"highest", "ieee", "none", False}


def refuse_half(tensor: Tensor) -> None:
    if tensor.dtype in HALVES:
        text = f"the script casts to {tensor.dtype} itself, which is too coarse to read"
        journal.obstacle(text, "Keep the network, and what it reads and answers, in float32.")


class Scaling:
    """What a GradScaler would have done to the gradients, had it been left on."""

    def __init__(self) -> None:
        self.is_on = self.was_asked = False
        self.unscaled: set[int] = set()  # by id, since the last scaled loss

    def holds(self, parameters: Sequence[Tensor]) -> bool | None:
        """None where the script knows the scale, and so may allow for it."""
        if not self.is_on or all(p.grad is None or id(p) in self.unscaled for p in parameters):
            return False
        return None if self.was_asked else True

    def scale(self, outputs: Any) -> None:
        self.is_on = True
        self.unscaled.clear()

    def unscale(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.unscaled.update(id(p) for group in optimizer.param_groups for p in group["params"])

    def update(self, new_scale: Any = None) -> None:
        self.is_on = False

    def get_scale(self) -> None:
        self.was_asked = True


SCALING = Scaling()


def _switch_off(cls: Any) -> None:
    """As if it were given `enabled=False`."""
    real, signature = cls.__init__, inspect.signature(cls.__init__)

    @functools.wraps(real)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        self.meant_enabled = call.arguments.get("enabled", True)
        if self.meant_enabled:
            journal.remark("precision", cls.__name__)
        call.arguments["enabled"] = False
        real(*call.args, **call.kwargs)

    cls.__init__ = initialize


def _follow_scaler(name: str, note: Any) -> None:
    real = getattr(SCALER, name)

    @functools.wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "meant_enabled", False):
            note(*args, **kwargs)
        return real(self, *args, **kwargs)

    setattr(SCALER, name, method)


def _keep_full_precision(*setting: Any) -> None:
    """NVIDIA's libraries obey the audit's variable as well. A CPU may have TF32 or bfloat16 too."""
    if setting[-1] not in FULL_PRECISION:
        journal.remark("precision", "TF32")


def install() -> None:
    _switch_off(torch.autocast)
    _switch_off(SCALER)
    _follow_scaler("scale", SCALING.scale)
    _follow_scaler("unscale_", SCALING.unscale)
    _follow_scaler("step", SCALING.unscale)
    _follow_scaler("update", SCALING.update)
    _follow_scaler("get_scale", SCALING.get_scale)
    SCALER.is_enabled = lambda self: self.meant_enabled
    for name in "float32_matmul_precision", "cublas_allow_tf32", "fp32_precision_setter":
        setattr(torch._C, f"_set_{name}", _keep_full_precision)

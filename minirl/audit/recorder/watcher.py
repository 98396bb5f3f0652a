"""Sees every torch operation of the script, and hands each to the part that records it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from . import derivatives, env, journal, stages, traces
from .layers import LAYERS, Layers
from .records import Backward, Use
from .traces import Trace, mark, tensors_in, trace_of
from .weights import Parameters

NOISE = {"randn", "randn_like", "normal"}
# Their results have a tensor's shape or type, and nothing of its content.
BLANKS = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "new_zeros", "grad"}
OPTIMIZER_KERNELS = {"fused_adam", "fused_adamw", "fused_sgd"}
TO_STD = {"exp", "expand", "expand_as", "softplus"}  # what scripts do to a bare deviation
WEIGHT_ARITHMETIC = {"add", "mul", "div", "addcmul", "weight_norm"}


@functools.cache
def _name(func: Any) -> str:
    """One name for `a + b`, `b + a`, `a += b` and `torch.add(a, b)`."""
    name = str(getattr(func, "__name__", ""))
    if name == "__get__":
        return str(getattr(func.__self__, "__name__", ""))
    if name in ("__radd__", "__iadd__", "__rsub__", "__isub__", "__rmul__", "__imul__"):
        return name[3:-2]
    return name if name == "__getitem__" else name.strip("_")


class Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.parameters = Parameters()
        self.layers = Layers(self.parameters)
        self.uses: set[Use] = set()
        self.skimming = self.has_optimizer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.skimming:
            return func(*args, **kwargs)
        name = _name(func)
        if name in OPTIMIZER_KERNELS and not self.has_optimizer:
            self.parameters.record_applied(args[0], args[1])
        result = func(*args, **kwargs)
        if name in LAYERS:
            self.layers.follow(name, args, kwargs, result)
        elif isinstance(result, (Tensor, tuple, list)) and name not in BLANKS:
            self._follow(func, name, args, kwargs, result)
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = list(tensors_in([*args, *kwargs.values()]))
        if name in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            inputs = inputs[:1]  # the other tensor lends only its shape or type
        found = list(map(trace_of, inputs))
        if not any(trace and trace.layers for trace in found):
            self._follow_parameters(name, inputs, result)
            if not any(found) and name not in NOISE:
                return
        results = list(tensors_in([result]))
        if name == "broadcast_tensors":
            for tensor, trace in zip(results, found):
                if trace:
                    mark(tensor, trace)
            return
        trace = _merge([trace for trace in found if trace], noise=name in NOISE)
        if trace.outputs and any(tensor.requires_grad for tensor in results):
            self._note_use(name, trace)
        if name in stages.SOFTMAXES and found[0] and found[0].outputs:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            mark(result, stages.follow_softmax(name, inputs[0], found[0], axis))
            return
        rows = [trace.rows] * len(results)
        if name in traces.MOVES and trace.rows is not None and args:
            rows = traces.rows_after_move(func, args, kwargs)
        for tensor, its_rows in zip(results, rows):
            if tensor.is_floating_point():
                mark(tensor, trace._replace(rows=its_rows))
        if trace.outputs and trace.noisy and name in ("add", "normal", "addcmul"):
            stages.record_output(result, trace, "draw", "draw", tapped=False)
            mark(result, Trace(trace.rows, trace.layers))
        elif trace.outputs:
            stages.follow(name, args, found, results)

    def _follow_parameters(self, name: str, inputs: list[Tensor], result: Any) -> None:
        if name in TO_STD and isinstance(inputs[0], nn.Parameter) and result.requires_grad:
            self.parameters.number(inputs[0])
        elif name in WEIGHT_ARITHMETIC and isinstance(result, Tensor):
            for tensor in inputs:
                if isinstance(tensor, nn.Parameter) and tensor.shape == result.shape:
                    self.parameters.origins[result] = tensor

    def _note_use(self, name: str, trace: Trace) -> None:
        site, called = journal.caller()
        use = Use(called if called in ("entropy", "log_prob") else name, trace.layers, site)
        if use not in self.uses:
            self.uses.add(use)
            journal.write(use)

    def before_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        if torch._C._len_torch_function_stack():  # torch calls it once more, through this mode
            return
        self.skimming = journal.skimming()
        if self.skimming:
            self.parameters.record()
            journal.write(Backward([], {}, {}, journal.caller()[0]))
        else:
            derivatives.record_backward(list(tensors_in([tensors])), grad_tensors, self.parameters)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.has_optimizer = True
        if not self.skimming:
            with torch._C.DisableTorchFunction():
                given = [p for group in optimizer.param_groups for p in group["params"]]
                self.parameters.record_applied(given, [p.grad for p in given])


def _merge(found: list[Trace], noise: bool) -> Trace:
    """The trace of a result, from those of its operands."""
    noisy = noise or any(trace.noisy for trace in found)
    if not found:
        return Trace(None, noisy=noisy)
    if len(found) == 1:
        return found[0]._replace(exact=False, noisy=noisy)
    lead = next((trace for trace in found if trace.rows is not None), found[0])
    scored = any(trace.stage in ("scored", "probabilities") for trace in found)
    return Trace(
        lead.rows,
        frozenset().union(*(trace.layers for trace in found)),
        # A running sum over a rollout would otherwise collect every output.
        tuple(dict.fromkeys(number for trace in found for number in trace.outputs))[:8],
        lead.path,
        "scored" if scored else "",
        real=all(trace.real for trace in found),
        noisy=noisy,
    )


def _wrap(owner: Any, name: str, before: Any = None, after: Any = None) -> None:
    """Call `before` or `after` with a function's own arguments, unwatched."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            with torch._C.DisableTorchFunction():
                before(*args, **kwargs)
        result = real(*args, **kwargs)
        if after:
            with torch._C.DisableTorchFunction():
                after(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def _after_normal(normal: Any, *_: Any, **__: Any) -> None:
    stages.follow_gaussian(normal.loc, normal.scale, std_is_input=True)


def _after_multivariate_normal(normal: Any, *_: Any, **__: Any) -> None:
    std = normal._unbroadcasted_scale_tril.diagonal(dim1=-2, dim2=-1)
    stages.follow_gaussian(normal.loc, std, std_is_input=False)


def _watch_clipping(parameters_seen: Parameters, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def clip_grad_norm_(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if float(args[0] if args else kwargs.get("norm_type", 2)) == 2:
            parameters_seen.record_clipping(given, float(max_norm))
        return real(given, max_norm, *args, **kwargs)

    return clip_grad_norm_


def install() -> None:
    watcher = Watcher()
    _wrap(torch.autograd, "backward", before=watcher.before_backward)
    _wrap(torch.distributions.Normal, "__init__", after=_after_normal)
    _wrap(torch.distributions.MultivariateNormal, "__init__", after=_after_multivariate_normal)
    clip = _watch_clipping(watcher.parameters, nn.utils.clip_grad_norm_)
    nn.utils.clip_grad_norm_ = nn.utils.clip_grad.clip_grad_norm_ = clip
    register_optimizer_step_pre_hook(watcher.before_step)
    env.before_step.append(watcher.parameters.record_if_changed)
    watcher.__enter__()  # type: ignore[no-untyped-call]  # for the rest of the process

"""Sees every torch operation of the script, and hands each to the part that records it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from . import critics, derivatives, env, journal, moves, precision, stages, traces, trails
from .layers import LAYERS, Layers
from .records import EXITS, ONLY_WEIGHTS_FILE, Backward
from .traces import Trace, mark, tensors_in, trace_of
from .weights import Parameters

NOISE = {"randn", "randn_like", "normal"}
# Their results have a tensor's shape or type, and nothing of its content.
BLANKS = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "new_zeros", "grad"}
UNTRACED = {*BLANKS, "shape", "size", "stride"}
TO_STD = {"exp", "expand", "expand_as", "softplus"}  # what scripts do to a bare deviation
BLENDS = {"add", "sub", "mul", "lerp", "addcmul", "maximum", "max"}
MASKING = {"where", "masked_fill"}
LIMITS = {"clamp", "clip", "clamp_max", "min", "minimum"}
REFRESHES = {Tensor.copy_, Tensor.lerp_, Tensor.mul_, torch._foreach_lerp_, torch._foreach_mul_}
POOLS = {"mean", "std", "var", "sum", "softmax", "normalize", "max", "norm"}  # may be over rows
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
        self.only_weights = self.plays = False
        self.learner: int | None = None  # the thread that calls `backward`
        self.limits: set[bool] = set()  # of each limit on a ratio: whether it has a gradient

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in REFRESHES:
            self.parameters.note_write(tensors_in(args[:1]))
        if self.only_weights:
            if func is F.linear and (args[0].dim() == 1 or len(args[0]) == 1):
                journal.remark("asked", "the script asked its network about one observation")
            return func(*args, **kwargs)
        if types and not issubclass(types[0], Tensor):
            with self:  # a container, such as a TensorDict, calls torch for each of its tensors
                return types[0].__torch_function__(func, types, args, kwargs)
        name = _name(func)
        if name in LAYERS and args and isinstance(args[0], Tensor):
            precision.refuse_half(args[0])  # first, since without autocast the layer may crash
        result = func(*args, **kwargs)
        if name in LAYERS:
            trails.pass_on(args[0])
            self.layers.follow(name, args, kwargs, result)
            return result
        if name in ("randperm", "randint") and self.learner is None and result.numel() > 8:
            journal.remark("shuffle", "rows are drawn", journal.caller()[0])
        made = args[0] if name in moves.WRITES and result is None else result
        if name in UNTRACED or not (isinstance(made, (Tensor, tuple, list)) or name in EXITS):
            return result
        given = [*args, *kwargs.values()]
        inputs = list(tensors_in(given))
        if name in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            inputs = inputs[:1]  # the other tensor lends only its shape or type
        if name in moves.WRITES:
            _follow_write(func, args, kwargs, made)
        elif isinstance(made, (Tensor, tuple, list)):
            self._follow(func, name, args, kwargs, inputs, made)
        trails.follow(name, inputs, list(tensors_in([made])), given)
        return result

    def _follow(
        self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor], result: Any
    ) -> None:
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
        # A head may be called a step at a time, and its answers joined for the loss.
        whole = name in moves.JOINS and results[0].requires_grad
        known = list(filter(None, found))
        blends = name in BLENDS and traces.blends_rows(known)
        trace = traces.merge(known, name in NOISE, self.layers.has_loop or blends, whole)
        if blends:
            trace = trace._replace(blended=True)
        if trace.outputs:
            for tensor in results:
                precision.refuse_half(tensor)
            is_ratio = name in LIMITS and trace.stage in ("scored", "probabilities")
            if is_ratio and not journal.caller()[1]:
                self.limits.add(any(tensor.requires_grad for tensor in results))
        elif name in POOLS:
            self.layers.pooled_at = journal.caller()[0]
        if name in stages.SOFTMAXES and found[0] and found[0].outputs:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            mark(result, stages.follow_softmax(name, inputs[0], found[0], axis))
            return
        if name in MASKING and trace.outputs and not trace.masked:
            # After a softmax, another one makes these the logits in place of the first.
            stage = "masked" if trace.stage in ("logits", "scored") else trace.stage
            trace = trace._replace(stage=stage, masked=True)
        if name in moves.JOINS and not all(found):
            trace = trace._replace(has_raw=True)
        if name in moves.JOINS and (trace.outputs or trace.draw):
            trace = trace._replace(joint=critics.find_joint(inputs, results[0]))
        moved = [trace] * len(results)
        if name in moves.MOVES and trace.rows is not None and args:
            all_rows = moves.rows_after_move(func, name, args, kwargs, trace)
            moved = [_with_rows(trace, rows) for rows in all_rows]
        for tensor, its_trace in zip(results, moved):
            if tensor.is_floating_point():
                mark(tensor, its_trace)
        if trace.outputs and trace.noisy and name in ("add", "normal", "addcmul"):
            draw = stages.record_output(result, trace, "draw", "draw", tapped=False)
            mark(result, Trace(trace.rows, trace.layers, draw=draw))
        elif trace.outputs:
            stages.follow(name, args, found, results)

    def _follow_parameters(self, name: str, inputs: list[Tensor], result: Any) -> None:
        if name in TO_STD and isinstance(inputs[0], nn.Parameter) and result.requires_grad:
            self.parameters.number(inputs[0])
        elif name in WEIGHT_ARITHMETIC and isinstance(result, Tensor):
            for tensor in inputs:
                if isinstance(tensor, nn.Parameter) and tensor.shape == result.shape:
                    self.parameters.origins[result] = tensor

    def before_backward(
        self, tensors: Any, grad_tensors: Any = None, *_: Any, **given: Any
    ) -> None:
        if torch._C._len_torch_function_stack():  # torch calls it once more, through this mode
            return
        self.only_weights = journal.is_told(ONLY_WEIGHTS_FILE)
        self.learner = threading.get_native_id()
        self.layers.puppet.settle()
        # V-trace limits ratios that carry no gradient. PPO, which has no need of a lag, does not.
        self.layers.puppet.lagging = self.plays and self.limits == {False}
        if self.layers.puppet.lagging:
            journal.remark("lag", "the puppet acts as if its weights were older")
        if self.only_weights:
            self.parameters.record()
            journal.write(Backward([], {}, {}, {}, {}, journal.caller()[0]))
        else:
            losses, only = list(tensors_in([tensors])), list(tensors_in([given.get("inputs")]))
            trails.end(losses)
            derivatives.record_backward(losses, grad_tensors, only, self.parameters)

    def before_env_step(self) -> None:
        if self.learner == threading.get_native_id():
            self.plays = True
            self.layers.puppet.settle()
            self.parameters.record_if_changed()

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.only_weights:
            with torch._C.DisableTorchFunction():
                given = [p for group in optimizer.param_groups for p in group["params"]]
                self.parameters.record_applied(given, [p.grad for p in given])


def _with_rows(trace: Trace, rows: Any) -> Trace:
    is_same = rows is not None and trace.rows is not None and rows.tobytes() == trace.rows.tobytes()
    return trace if is_same else trace._replace(rows=rows, since=journal.now())


def _follow_write(func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
    """Features that are gathered in a tensor, step by step or between padding."""
    trace = trace_of(args[-1])
    if trace and trace.outputs:
        precision.refuse_half(result)
    if trace and trace.rows is not None and not trace.outputs and result.is_floating_point():
        mark(result, _with_rows(trace, moves.rows_after_write(func, args, kwargs)))


def _watch_backward(watcher: Watcher) -> None:
    real = torch.autograd.backward

    @functools.wraps(real)
    def backward(*args: Any, **kwargs: Any) -> None:
        with torch._C.DisableTorchFunction():
            watcher.before_backward(*args, **kwargs)
        real(*args, **kwargs)

    torch.autograd.backward = backward


def _watch_clipping(parameters_seen: Parameters, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def clip_grad_norm_(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if float(args[0] if args else kwargs.get("norm_type", 2)) == 2:
            parameters_seen.record_clipping(given, float(max_norm), precision.SCALING.holds(given))
        return real(given, max_norm, *args, **kwargs)

    return clip_grad_norm_


def _watch_optimizers(parameters: Parameters) -> None:
    real = torch.optim.Optimizer.__init__

    @functools.wraps(real)
    def init(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        journal.remark("optimizer", "the script has made one", journal.caller()[0])
        real(optimizer, *args, **kwargs)
        given = (one for group in optimizer.param_groups for one in group["params"])
        parameters.optimized.update((one.data_ptr(), one) for one in given if not is_lazy(one))

    torch.optim.Optimizer.__init__ = init  # type: ignore[assignment, method-assign]


def _watch_threads(watcher: Watcher) -> None:
    """Each thread has its own modes."""
    real = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap(thread: threading.Thread) -> None:
        with watcher:
            real(thread)

    threading.Thread._bootstrap_inner = bootstrap  # type: ignore[attr-defined]


def install() -> None:
    watcher = Watcher()
    _watch_backward(watcher)
    clip = _watch_clipping(watcher.parameters, nn.utils.clip_grad_norm_)
    nn.utils.clip_grad_norm_ = nn.utils.clip_grad.clip_grad_norm_ = clip
    register_optimizer_step_pre_hook(watcher.before_step)
    nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: journal.remark("network", "the script has made one with torch")
    )
    env.before_step.append(watcher.before_env_step)
    _watch_optimizers(watcher.parameters)
    _watch_threads(watcher)
    watcher.__enter__()  # type: ignore[no-untyped-call]  # for the rest of the process

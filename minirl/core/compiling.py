"""`compile=True`: the loss, its gradient, the clipping and Adam as one graph.

Only the update is compiled. Acting is a handful of operations, which torch's checks before a
compiled call would outweigh. With several learners the graph ends at the gradient, for them to sum.

On a GPU, the graph's kernels are recorded once and replayed as one CUDA graph.
"""

import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from minirl.core.batch import check_shapes
from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.core.optimizer import MOMENTS, Losses, Optimizer, valid_sums
from minirl.core.schedules import Clock, Schedule
from minirl.errors import SettingsError, warn
from minirl.system.watchdog import WATCHDOG

REPLAYING_DEVICES = {"cuda"}


class TensorClock:
    """Stands in for a `Clock`. A number that changes would make a new graph each time."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.names = [name for name, value in vars(config).items() if isinstance(value, Schedule)]
        self.config, self.values = config, torch.zeros(len(self.names), device=device)
        self.read_at: tuple[int, int] | None = None

    def follow(self, clock: Clock) -> "TensorClock":
        if self.read_at != (clock.step, clock.total):
            self.read_at = clock.step, clock.total
            values = [clock(getattr(self.config, name)) for name in self.names]
            self.values.copy_(torch.tensor(values), non_blocking=True)
        return self

    def __call__(self, setting: float | Schedule) -> float | Tensor:
        if isinstance(setting, int | float):
            return setting
        for index, name in enumerate(self.names):
            if getattr(self.config, name) is setting:
                return self.values[index]
        raise LookupError("a schedule that is not one of the config's settings")


class CompiledOptimizer(Optimizer):
    def __init__(
        self, network: nn.Module, config: Config, learners: Learners, lr: Callable[[], float]
    ) -> None:
        super().__init__(network, config, learners, lr)
        self.clock = TensorClock(config, learners.device)
        self.corrections = torch.zeros(2, device=learners.device)  # see `_clipped_adam`
        self.moments = [[s[name] for s in self.adam.state.values()] for name in MOMENTS.values()]
        self.replays = learners.device.type in REPLAYING_DEVICES
        if self.replays:  # a CUDA graph may write only to inputs that are known to stay in place
            for tensor in *self.moments[0], *self.moments[1]:
                torch._dynamo.mark_static_address(tensor)
        self.shapes: set[torch.Size] = set()  # of the minibatches so far
        self.graph: Callable[..., Any] | None = None
        if config.recurrent:
            self._stay_eager("a memory is run episode by episode, so its shapes keep changing")
        else:
            require_compiler(learners.device)
            self.graph = _compile(_update, learners.device, self.replays)

    def minimize(
        self, loss: Callable[..., Losses], arguments: Sequence[Any], valid: Tensor
    ) -> tuple[Losses, Losses]:
        if valid.shape in self.shapes:
            result = self._call(loss, arguments, valid)
        else:  # this call compiles, which is no stall
            self.shapes.add(valid.shape)
            with WATCHDOG.paused():
                result = self._call(loss, arguments, valid)
            self.learners.barrier()
        if result is None:
            losses = loss(*arguments)
            return super().step(losses, valid), losses
        # The next replay overwrites its outputs.
        numbers, losses, gradients = tree_map(torch.clone, result) if self.replays else result
        if self.learners.joined:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                cast(Tensor, parameter.grad).copy_(gradient)
            return self._note(self._descend(self._average(losses, numbers))), losses
        return self._note(dict(zip([*losses, "grad_norm"], numbers.unbind(), strict=True))), losses

    def step(self, losses: Losses, valid: Tensor) -> Losses:
        raise SettingsError(
            "compile needs the loss as a function: call optimizer.minimize(loss, arguments, valid) "
            "in place of optimizer.step, as minirl/ppo.py does, or leave compile out"
        )

    def _call(self, loss: Callable[..., Losses], arguments: Sequence[Any], valid: Tensor) -> Any:
        """-> what `_update` does, or None if there is no graph. Then nothing has been changed."""
        if self.graph is None:
            return None
        (beta1, beta2), t = self.adam.defaults["betas"], self.updates + 1
        corrections = np.array([self.lr() / (1 - beta1**t), math.sqrt(1 - beta2**t)])
        self.corrections.copy_(torch.from_numpy(corrections), non_blocking=True)
        if self.replays:
            torch.compiler.cudagraph_mark_step_begin()
        given = [self.clock.follow(x) if isinstance(x, Clock) else x for x in arguments]
        errors = torch._dynamo.exc
        try:
            return self.graph(self, loss, given, valid)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            self._stay_eager(f"torch could not make it one graph ({str(error).splitlines()[0]})")
            return None

    def _stay_eager(self, reason: str) -> None:
        self.graph = None
        self.load_state_dict(self.state_dict())  # for Adam's count of steps, which the graph skips
        if self.learners.rank == 0:
            warn(f"the update is not compiled, and runs as it would without compile: {reason}")


def _update(
    optimizer: CompiledOptimizer, loss: Callable[..., Losses], arguments: list[Any], valid: Tensor
) -> tuple[Tensor, Losses, Sequence[Tensor]]:
    """-> the means and the norm, and the numbers for each row. For several learners, it returns
    sums in place of means, and the gradients in place of a step."""
    losses = loss(*arguments)
    check_shapes(valid, *losses.values())
    weights, parameters = valid.to(losses["loss"].dtype), optimizer.parameters
    gradients = torch.autograd.grad(losses["loss"], parameters, weights, materialize_grads=True)
    losses = {name: rows.detach() for name, rows in losses.items()}
    with torch.no_grad():
        sums = valid_sums([weights, *losses.values()], valid)
        if optimizer.learners.joined:
            return sums, losses, gradients
        count = sums[0].clamp(min=1)
        norm = _clipped_adam(optimizer, [gradient / count for gradient in gradients])
        return torch.cat([sums[1:] / count, norm[None]]), losses, ()


def _clipped_adam(optimizer: CompiledOptimizer, gradients: list[Tensor]) -> Tensor:
    """Kingma and Ba's algorithm 1, since `Adam.step` would end the graph.

    -> the norm before clipping.
    """
    config, (beta1, beta2) = optimizer.config, optimizer.adam.defaults["betas"]
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    excess = 1.0 if config.max_grad_norm is None else (norm / config.max_grad_norm).clamp(min=1)
    step_size, correction = optimizer.corrections  # lr / (1 - beta1^t), and sqrt(1 - beta2^t)
    for parameter, gradient, mean, mean_square in zip(
        optimizer.parameters, gradients, *optimizer.moments, strict=True
    ):
        mean.lerp_(gradient / excess, 1 - beta1)
        mean_square.lerp_((gradient / excess).square(), 1 - beta2)
        parameter.sub_(step_size * mean / (mean_square.sqrt() / correction + config.adam_eps))
    return norm


def _compile(function: Any, device: torch.device, replays: bool) -> Callable[..., Any]:
    # Torch allows a function's code only a few graphs, so each run gets a copy of it.
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    options: dict[str, Any] = {"cpp_wrapper": device.type == "cpu", "compile_threads": 1}
    options["cpp.use_decompose_tanh"] = True  # from one exp, which saves a fifth of PPO's update
    options["triton.cudagraphs"] = replays
    graph = torch.compile(copy, fullgraph=True, dynamic=False, options=options)
    return cast(Callable[..., Any], torch._dynamo.config.patch(trace_autograd_ops=True)(graph))


def require_compiler(device: torch.device) -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise SettingsError(
            "compile needs a C++ compiler, and none was found. Install one, such as g++, or name "
            "it in the environment variable CXX, or leave compile out"
        ) from None

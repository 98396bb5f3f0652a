"""One gradient step on the mean loss over the valid rows of all learners."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minirl.core.batch import check_shapes
from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.system.watchdog import WATCHDOG

Losses = dict[str, Tensor]

MOMENTS = {"means": "exp_avg", "mean_squares": "exp_avg_sq"}  # in a checkpoint, and in Adam


def valid_sums(tensors: list[Tensor], valid: Tensor) -> Tensor:
    """Each [T, B] -> [len(tensors)]. An invalid row may hold anything, even a NaN."""
    return torch.where(valid, torch.stack(tensors), 0).flatten(1).sum(1)


class Optimizer:
    def __init__(
        self, network: nn.Module, config: Config, learners: Learners, lr: Callable[[], float]
    ) -> None:
        self.config, self.learners, self.lr = config, learners, lr
        self.parameters: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        # Every .grad is a view of one vector, so reducing and clipping take one operation each.
        self.gradient = torch.zeros(sum(p.numel() for p in self.parameters), device=learners.device)
        parts = self.gradient.split([p.numel() for p in self.parameters])
        fused = learners.device.type in ("cpu", "cuda")
        self.adam = torch.optim.Adam(self.parameters, eps=config.adam_eps, fused=fused)
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.grad = part.as_strided(parameter.shape, parameter.stride())
            # Adam would wait for its first step, but a checkpoint or a graph needs these sooner.
            state = self.adam.state[parameter]
            state["step"] = torch.zeros((), device=learners.device if fused else "cpu")
            state |= {name: torch.zeros_like(parameter) for name in MOMENTS.values()}
        self.updates = 0
        self.history: list[Losses] = []  # what `step` returned, until the run reads it

    def minimize(
        self, loss: Callable[..., Losses], arguments: Sequence[Any], valid: Tensor
    ) -> tuple[Losses, Losses]:
        """`step` on `loss(*arguments)`, in a form that `compile` can turn into one graph.

        -> the means, and the numbers for each row that they were taken from.
        """
        losses = loss(*arguments)
        return self.step(losses, valid), losses

    def step(self, losses: Losses, valid: Tensor) -> Losses:
        """Minimise `losses["loss"]`. The other entries are only reported.

        Each entry holds one number for each row, [T, B]. Returns their means.
        """
        return self._note(self._descend(self.backward(losses, valid)))

    def backward(self, losses: Losses, valid: Tensor) -> Losses:
        """Leave in `gradient` what one learner would get from the rows of all."""
        check_shapes(valid, *losses.values())
        self.gradient.zero_()
        weights = valid.to(losses["loss"].dtype)
        losses["loss"].backward(weights)
        with torch.no_grad():
            return self._average(losses, valid_sums([weights, *losses.values()], valid))

    def _average(self, names: Iterable[str], sums: Tensor) -> Losses:
        """Sums are reduced and then divided by the count of all valid rows, `sums[0]`. A mean of
        the learners' means would weigh rows unequally, and is undefined for one that has none."""
        self.learners.sum(self.gradient, sums)
        count = sums[0].clamp(min=1)
        self.gradient /= count
        return dict(zip(names, (sums / count).unbind()[1:], strict=True))

    def _descend(self, means: Losses) -> Losses:
        """Clip the gradient, and take Adam's step."""
        norm = torch.linalg.vector_norm(self.gradient)
        if self.config.max_grad_norm is not None:
            self.gradient /= (norm / self.config.max_grad_norm).clamp_(min=1)
        self.adam.param_groups[0]["lr"] = self.lr()
        self.adam.step()
        return means | {"grad_norm": norm}

    def _note(self, means: Losses) -> Losses:
        self.updates += 1
        WATCHDOG.heartbeat()
        self.history.append(means)
        return means

    def state_dict(self) -> dict[str, Any]:
        states = self.adam.state_dict()["state"].items()
        moments = {ours: {i: s[name] for i, s in states} for ours, name in MOMENTS.items()}
        return {**moments, "updates": self.updates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates = saved["updates"]
        for index, state in enumerate(self.adam.state.values()):
            state["step"].fill_(self.updates)
            for ours, name in MOMENTS.items():
                state[name].copy_(saved[ours][index])

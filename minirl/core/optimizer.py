"""One gradient step on the mean loss over the valid rows of all learners."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from minirl.core.batch import check_shapes
from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.system.watchdog import WATCHDOG

Losses = dict[str, Tensor]

BETA1, BETA2 = 0.9, 0.999
ADAM = dict(beta1=BETA1, beta2=BETA2, weight_decay=0.0, amsgrad=False, maximize=False)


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
        self.gradients, offset = [], 0
        for parameter in self.parameters:
            parameter.grad = self.gradient.as_strided(parameter.shape, parameter.stride(), offset)
            self.gradients.append(parameter.grad)
            offset += parameter.numel()
        # Adam is used without its class, which costs more than a small network's step.
        self.fused = learners.device.type in ("cpu", "cuda")
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.mean_squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = torch.zeros(len(self.means), device=learners.device if self.fused else "cpu")
        self.counters = list(self.counts)  # of updates, one for each parameter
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
        tensors = self.parameters, self.gradients, self.means, self.mean_squares
        options: dict[str, Any] = dict(lr=self.lr(), eps=self.config.adam_eps, **ADAM)
        with torch.no_grad():
            if self.fused:  # torch's wrapper around this kernel takes three times as long as it
                self.counts += 1
                torch._fused_adam_(*tensors, [], self.counters, **options)
            else:
                adam(*tensors, [], self.counters, **options)
        return means | {"grad_norm": norm}

    def _note(self, means: Losses) -> Losses:
        self.updates += 1
        WATCHDOG.heartbeat()
        self.history.append(means)
        return means

    def state_dict(self) -> dict[str, Any]:
        moments = {"means": self.means, "mean_squares": self.mean_squares}
        by_index = {name: dict(enumerate(tensors)) for name, tensors in moments.items()}
        return {**by_index, "updates": self.updates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates = saved["updates"]
        self.counts.fill_(self.updates)
        for index in range(len(self.parameters)):
            self.means[index].copy_(saved["means"][index])
            self.mean_squares[index].copy_(saved["mean_squares"][index])

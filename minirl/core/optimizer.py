"""One gradient step on the mean loss over the valid rows of all learners."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from minirl.core.batch import check_shapes
from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.core.user_modules import UserModule
from minirl.system.watchdog import WATCHDOG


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
        # Adam's function is used without its class, which costs more than a small network's step.
        self.fused = learners.device.type in ("cpu", "cuda")
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.mean_squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        counter_device = learners.device if self.fused else "cpu"
        self.counters = [torch.zeros((), device=counter_device) for _ in self.parameters]
        # A user's batch norm gathers statistics from this learner's data alone.
        own = [module for module in network.modules() if isinstance(module, UserModule)]
        self.statistics = [b for module in own for b in module.buffers() if b.is_floating_point()]
        self.updates = 0
        self.history: list[dict[str, Tensor]] = []  # what `step` returned, until the run reads it

    def step(self, losses: dict[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
        """Minimise `losses["loss"]`. The other entries are only reported.

        Each entry holds one number for each row, [T, B]. Returns their means.
        """
        means = self.backward(losses, valid)
        means["grad_norm"] = torch.linalg.vector_norm(self.gradient)
        if self.config.max_grad_norm is not None:
            self.gradient /= (means["grad_norm"] / self.config.max_grad_norm).clamp_(min=1)
        with torch.no_grad():
            adam(
                self.parameters,
                self.gradients,
                self.means,
                self.mean_squares,
                [],
                self.counters,
                fused=self.fused,
                lr=self.lr(),
                eps=self.config.adam_eps,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
        self.updates += 1
        WATCHDOG.beat()
        self.history.append(means)
        return means

    def backward(self, losses: dict[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
        """Leave in `gradient` what one learner would get from the rows of all.

        Sums are reduced and then divided by the count of all valid rows. A mean of the learners'
        means would weigh rows unequally, and is undefined for a learner that has none.
        """
        check_shapes(valid, *losses.values())
        self.gradient.zero_()
        losses["loss"].backward(valid.to(losses["loss"].dtype))
        with torch.no_grad():
            sums = torch.where(valid, torch.stack([valid, *losses.values()]), 0).flatten(1).sum(1)
            self.learners.sum(self.gradient, sums, *self.statistics)
            for statistic in self.statistics:
                statistic /= self.learners.size
            count = sums[0].clamp(min=1)
            self.gradient /= count
            return dict(zip(losses, (sums[1:] / count).unbind(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        moments = {"means": self.means, "mean_squares": self.mean_squares}
        by_index = {name: dict(enumerate(tensors)) for name, tensors in moments.items()}
        return {**by_index, "updates": self.updates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates = saved["updates"]
        for index, counter in enumerate(self.counters):
            counter.fill_(self.updates)
            self.means[index].copy_(saved["means"][index])
            self.mean_squares[index].copy_(saved["mean_squares"][index])

"""One gradient step on the mean loss over the valid rows of all learners."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minirl.core.batch import check_shapes
from minirl.core.config import Config
from minirl.core.encoders import UserEncoder
from minirl.core.learners import Learners


class Optimizer:
    def __init__(
        self, network: nn.Module, config: Config, learners: Learners, lr: Callable[[], float]
    ) -> None:
        self.max_grad_norm, self.learners, self.lr = config.max_grad_norm, learners, lr
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        fused = learners.device.type in ("cpu", "cuda")
        self.adam = torch.optim.Adam(parameters, eps=config.adam_eps, fused=fused)
        # Every .grad is a view of one vector, so reducing and clipping take one operation each.
        self.gradient = torch.zeros(sum(p.numel() for p in parameters), device=learners.device)
        offset = 0
        for parameter in parameters:
            parameter.grad = self.gradient.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        # A user's batch norm gathers statistics from this learner's data alone.
        encoders = [module for module in network.modules() if isinstance(module, UserEncoder)]
        self.statistics = [b for e in encoders for b in e.buffers() if b.is_floating_point()]
        self.updates = 0
        self.history: list[dict[str, Tensor]] = []  # what `step` returned, until the run reads it

    def step(self, losses: dict[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
        """Minimise `losses["loss"]`. The other entries are only reported.

        Each entry holds one number for each row, [T, B]. Returns their means.
        """
        means = self.backward(losses, valid)
        means["grad_norm"] = torch.linalg.vector_norm(self.gradient)
        if self.max_grad_norm is not None:
            self.gradient *= (self.max_grad_norm / (means["grad_norm"] + 1e-6)).clamp(max=1)
        self.adam.param_groups[0]["lr"] = self.lr()
        self.adam.step()
        self.updates += 1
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
        return {"moments": self.adam.state_dict()["state"], "updates": self.updates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The settings stay those of this run's config and device.
        self.adam.load_state_dict({**self.adam.state_dict(), "state": saved["moments"]})
        for parameter, moments in self.adam.state.items():
            for name in ("exp_avg", "exp_avg_sq"):  # fused Adam needs the parameter's memory order
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
        self.updates = saved["updates"]

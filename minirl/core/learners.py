"""Several processes as one learner, on torch.distributed.

Every process runs the same loop on its own envs, and all that they must agree on passes through
`Learners`. A learner on its own has no process group, and its methods cost nothing.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minirl.errors import LearnerLostError, TrainingError
from minirl.system.watchdog import WATCHDOG

T = TypeVar("T")

# gloo raises a plain RuntimeError, so only its words tell that a peer has gone or is late.
LOST_PEER = re.compile(r"gloo.transport|by peer|timed out|timeout", re.IGNORECASE)


@dataclass(frozen=True)
class Learners:
    """This process's place in the group. All learners must call the methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # learners on this machine
    group: Any = None
    nccl: bool = False
    untimed_group: Any = None  # without the timeout

    @property
    def joined(self) -> bool:
        """Whether there is a process group to go through. torchrun makes one even for one."""
        return self.size > 1 or self.group is not None

    def sum(self, *tensors: Tensor) -> None:
        """Replace each tensor with its sum over all learners, in one all-reduce."""
        if self.joined:
            flat = self._reduce(torch.cat([tensor.flatten() for tensor in tensors]), "SUM")
            totals = flat.split([tensor.numel() for tensor in tensors])
            for tensor, total in zip(tensors, totals, strict=True):
                tensor.copy_(total.view_as(tensor))

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor.clone(), "MAX") if self.joined else tensor

    def largest(self, number: float) -> float:
        return float(self.max(torch.tensor(number, dtype=torch.float64))) if self.joined else number

    def count(self, number: int) -> int:
        """The sum of a whole number over all learners."""
        return int(self._reduce(torch.tensor([int(number)]), "SUM") if self.joined else number)

    def all(self, condition: bool) -> bool:
        return self.count(condition) == self.size

    def barrier(self) -> None:
        """Wait for the others, however long they take."""
        if self.joined:
            with self._collective():
                dist.all_reduce(torch.zeros(1), group=self.untimed_group)

    def gather(self, value: T) -> list[T]:
        """Every learner's value, by rank."""
        values = [value] * self.size
        if self.joined:
            with self._collective():
                dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The first learner's value."""
        values = [value]
        if self.joined:
            with self._collective():
                dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def broadcast_weights(self, module: nn.Module) -> None:
        if self.joined:
            weights = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
            module.load_state_dict(self.broadcast(weights))

    def _reduce(self, tensor: Tensor, operation: str) -> Tensor:
        sent = tensor if self.nccl else tensor.cpu()
        with self._collective():
            if not sent.is_cpu:
                # NCCL returns at once, and its own watchdog would end this process if a learner
                # never came. So they first meet over gloo, which raises, and waits for no GPU.
                dist.all_reduce(torch.zeros(1), group=self.group)
            dist.all_reduce(sent, getattr(dist.ReduceOp, operation), self.group)
        return sent.to(tensor.device)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            with WATCHDOG.waiting():
                yield
        except RuntimeError as error:  # NCCL names the cause in its last line
            if not LOST_PEER.search(str(error)):
                raise TrainingError(
                    f"learner {self.rank} failed in an exchange with the others: {error}"
                ) from error
            raise LearnerLostError(
                f"learner {self.rank} lost the others: one died, or stalled for longer than "
                f"timeout_seconds ({error})"
            ) from None

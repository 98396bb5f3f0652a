"""Several processes as one learner, on torch.distributed.

Every process runs the same loop on its own envs, and all that they must agree on passes through
`Learners`. A group of one has no process group, and its methods cost nothing.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minirl.core.processes import STARTUP_SECONDS
from minirl.errors import LearnerLostError, SettingsError

T = TypeVar("T")


@dataclass(frozen=True)
class Learners:
    """This process's place in the group. All learners must call the methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # learners on this machine
    group: Any = None
    nccl: bool = False

    def sum(self, *tensors: Tensor) -> None:
        """Replace each tensor with its sum over all learners, in one all-reduce."""
        if self.size > 1:
            flat = self._reduce(torch.cat([tensor.flatten() for tensor in tensors]), "SUM")
            for tensor, total in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(total.view_as(tensor))

    def max(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._reduce(tensor.clone(), "MAX")

    def count(self, number: int) -> int:
        """The sum of a whole number over all learners."""
        return int(number if self.size == 1 else self._reduce(torch.tensor([int(number)]), "SUM"))

    def all(self, condition: bool) -> bool:
        return self.count(condition) == self.size

    def standardize(self, values: Tensor, valid: Tensor) -> Tensor:
        """Shift and scale to mean 0 and deviation 1 over the valid rows of all learners."""
        kept = torch.where(valid, values, 0).double()
        sums = torch.stack([valid.sum().double(), kept.sum(), kept.square().sum()])
        self.sum(sums)
        mean, mean_square = (sums[1:] / sums[0].clamp(min=1)).unbind()
        deviation = (mean_square - mean.square()).clamp(min=0).sqrt()
        return ((kept - mean) / (deviation + 1e-8)).to(values.dtype)

    def gather(self, value: T) -> list[T]:
        """Every learner's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._contact():
                dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The first learner's value."""
        values = [value]
        if self.size > 1:
            with self._contact():
                dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def broadcast_weights(self, module: nn.Module) -> None:
        if self.size > 1:
            weights = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
            module.load_state_dict(self.broadcast(weights))

    def _reduce(self, tensor: Tensor, operation: str) -> Tensor:
        sent = tensor if self.nccl else tensor.cpu()
        with self._contact():
            dist.all_reduce(sent, getattr(dist.ReduceOp, operation), self.group)
        return sent.to(tensor.device)

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LearnerLostError(
                f"learner {self.rank} lost the others: one died, or stalled for longer than "
                f"timeout_seconds ({str(error).splitlines()[0]})"
            ) from None


def choose_devices(device: str, learners: int) -> list[torch.device]:
    """The device of each learner on one machine."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto":
        names = [f"cuda:{rank % gpus}" if gpus else "cpu" for rank in range(learners)]
    else:
        names = [f"cuda:{rank}" if device == "cuda" else device for rank in range(learners)]
    try:
        devices = [torch.device(name) for name in names]
    except (RuntimeError, TypeError):
        raise SettingsError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}") from None
    if devices[0].type == "cuda" and (needed := devices[-1].index + 1) > gpus and device != "auto":
        fix = (
            "use fewer learners, or share one GPU with device cuda:0" if gpus else "use device cpu"
        )
        raise SettingsError(f"device {device} needs {needed} GPU(s) here, and {gpus} found: {fix}")
    try:
        if devices[0].type not in ("cpu", "cuda"):
            torch.zeros(1, dtype=torch.float64, device=devices[0]).cpu()
    except Exception:  # torch has a different error for each kind of missing backend
        raise SettingsError(f"device {device} cannot be used here: try auto, cpu or cuda") from None
    return devices


def torchrun_size() -> int | None:
    """The size of the group that torchrun started this process in, if it did."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if launched else None


@contextmanager
def join_torchrun(device: str, timeout: float) -> Iterator[Learners]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    devices = choose_devices(device, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    with _join(None, rank, size, devices, local_rank, timeout) as learners:
        yield learners


@contextmanager
def join_local(store: str, rank: int, size: int, device: str, timeout: float) -> Iterator[Learners]:
    """Meet the other learners of this machine through the file `store`, then talk on loopback."""
    for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    devices = choose_devices(device, size)
    meeting_point = dist.FileStore(store, size)  # type: ignore[attr-defined]
    with _join(meeting_point, rank, size, devices, rank, timeout) as learners:
        yield learners


@contextmanager
def _join(
    store: Any, rank: int, size: int, devices: list[torch.device], local_rank: int, timeout: float
) -> Iterator[Learners]:
    device = devices[local_rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # the group stays, for a script that trains more than once
        startup = timedelta(seconds=STARTUP_SECONDS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=startup)
    # NCCL needs a GPU for each learner, on every machine.
    own_gpu = device.type == "cuda" and len(set(devices)) == len(devices)
    nccl = Learners(device, rank, size).all(own_gpu and dist.is_nccl_available())
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    group = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    yield Learners(device, rank, size, len(devices), group, nccl)
    dist.destroy_process_group(group)  # not after an error: it could wait for the lost learner

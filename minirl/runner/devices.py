"""Gives each learner its device, and joins the learners into one group."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from minirl.core.learners import Learners
from minirl.errors import SettingsError
from minirl.system.processes import STARTUP_SECONDS

SECONDS_TO_REPORT = 3  # a learner that stalls can say where, before the others give up on it


def choose_devices(device: str, learners: int) -> list[torch.device]:
    """The device of each learner on one machine."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto":
        usable = [f"cuda:{gpu}" for gpu in range(gpus) if _has_kernels(gpu)] or ["cpu"]
        names = [usable[rank % len(usable)] for rank in range(learners)]
    else:
        names = [f"cuda:{rank}" if device == "cuda" else device for rank in range(learners)]
    try:
        devices = [torch.device(name) for name in names]
    except (RuntimeError, TypeError):
        raise SettingsError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}") from None
    if devices[0].type == "cuda" and (needed := devices[-1].index + 1) > gpus:
        fix = "use fewer learners, or share one GPU with device cuda:0" if gpus else _why_no_gpu()
        raise SettingsError(f"device {device} needs {needed} GPU(s) here, and {gpus} found: {fix}")
    for each in devices:
        if each.type == "cuda" and not _has_kernels(each.index):
            raise SettingsError(
                f"torch {torch.__version__} has no kernels for {each} "
                f"({torch.cuda.get_device_name(each)}): install a build of torch that has, or use "
                "another GPU or device cpu"
            )
    try:
        if devices[0].type not in ("cpu", "cuda"):
            torch.zeros(1, dtype=torch.float64, device=devices[0]).cpu()
    except Exception:  # torch has a different error for each kind of missing backend
        raise SettingsError(f"device {device} cannot be used here: try auto, cpu or cuda") from None
    return devices


def _has_kernels(gpu: int) -> bool:
    """Without any, torch calls a GPU available all the same, and fails at its first operation.

    A binary (sm) runs on later GPUs of its major version, and PTX (compute) on every later one.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    own = torch.cuda.get_device_capability(gpu)  # which also starts CUDA, so that it can be seeded
    if not built:  # as under ROCm
        return True
    return any(
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0])
        for kind, major, minor in built
    )


def _why_no_gpu() -> str:
    """The cause, and its fix."""
    if not torch.backends.cuda.is_built():
        return (
            f"torch {torch.__version__} is a CPU-only build. Install a CUDA build of torch, or use "
            "device cpu"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "too old" in str(error):
            return (
                f"the NVIDIA driver is too old for CUDA {torch.version.cuda}. Update it, install a "
                "build of torch for an older CUDA, or use device cpu"
            )
    return "look at nvidia-smi and CUDA_VISIBLE_DEVICES, or use device cpu"


def describe_devices(learners: Learners) -> str:
    """For the start of a run. Every learner has to call it."""
    device = learners.device
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device
    names = ", ".join(dict.fromkeys(learners.gather(str(name))))
    backend = "NCCL" if learners.nccl else "gloo"
    if learners.size == 1:
        return f"Training with one learner on {names}" + f", over {backend}" * learners.joined
    return f"Training with {learners.size} learners on {names}, over {backend}"


def torchrun_size() -> int | None:
    """The size of the group that torchrun started this process in, if it did."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if launched else None


@contextmanager
def join_torchrun(device: str, timeout: float) -> Iterator[Learners]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    devices = choose_devices(device, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    store = None
    if not dist.is_initialized():
        # torchrun's store outlives a restart, and still holds the dead workers' addresses.
        shared, *_ = next(rendezvous("env://", timeout=timedelta(seconds=STARTUP_SECONDS)))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(attempt, shared)  # type: ignore[attr-defined]
    with _join(store, rank, size, devices, local_rank, timeout) as learners:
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
    # The default group may be the user's, with NCCL alone, which takes no tensor on the CPU.
    untimed_group = dist.new_group(backend="gloo", timeout=timedelta(days=20))
    # NCCL needs a GPU for each learner, on every machine.
    own_gpu = device.type == "cuda" and len(set(devices)) == len(devices)
    over_gloo = Learners(device, rank, size, group=untimed_group)
    nccl = over_gloo.all(own_gpu and dist.is_nccl_available())
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    group = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout + SECONDS_TO_REPORT))
    yield Learners(device, rank, size, len(devices), group, nccl, untimed_group)
    for each in (group, untimed_group):  # not after an error: it could wait for the lost learner
        dist.destroy_process_group(each)

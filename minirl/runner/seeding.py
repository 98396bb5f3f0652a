"""One seed for a run, and a stream of its own for everything in it that is random."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from minirl.core.config import MAX_ENVS

PROBE_STREAM, EVALUATION_STREAM = -2, -1


def env_seed(seed: int, start_step: int, stream: int) -> int:
    """The first of a block of `MAX_ENVS` seeds. No two streams' blocks overlap.

    `seed + rank` would not do: a vector env gives its copies `seed`, `seed + 1` and so on. With
    `start_step` mixed in, a resumed run plays new episodes. With up to 16,382 streams, every seed
    stays below 2**31, as Atari needs.
    """
    base = int(np.random.SeedSequence([seed, start_step]).generate_state(1)[0]) % 2**30
    return base + (stream - PROBE_STREAM) * MAX_ENVS


def _started_gpus() -> list[Any]:
    """Until it starts, a backend only queues a seed, in place of one that cannot be read back."""
    return [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]


def seed_globals(seed: int) -> None:
    """Networks use torch's global generators, and some envs Python's or numpy's."""
    torch.default_generator.manual_seed(seed)
    for gpus in _started_gpus():
        gpus.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and then give the caller's states back."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for gpus in _started_gpus():
            restore.callback(gpus.set_rng_state_all, gpus.get_rng_state_all())
        seed_globals(seed)
        yield


def generator_states(rng: np.random.Generator, device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"numpy": rng.bit_generator.state, "torch": torch.get_rng_state(), "cuda": cuda}


def restore_generators(
    saved: dict[str, Any], rng: np.random.Generator, device: torch.device
) -> None:
    rng.bit_generator.state = saved["numpy"]
    torch.set_rng_state(saved["torch"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)

"""Actor processes that keep sampling while the learner updates.

The learner orders fragments ahead of time, and takes delivery in the same order. An actor is sent
two small numbers: the slot of shared memory that holds the weights to use, and the slot to fill.

So the lag has a fixed bound, no slot is read while it is written, and no lock is needed that a
dying actor could take with it. Nothing depends on timing either, so a run can be repeated.
"""

import copy
import ctypes
import itertools
import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from minirl.core.batch import Rows, row_dtype
from minirl.core.encoders import is_large_image
from minirl.core.learners import Learners
from minirl.core.networks import Network
from minirl.core.transfers import fetch
from minirl.envs.base import Envs
from minirl.runner.job import Job
from minirl.runner.rollout import Collector, start_collecting
from minirl.runner.seeding import env_seed, seed_globals
from minirl.system.memory import PROCESS_BYTES, require_memory
from minirl.system.processes import CONTEXT, STARTUP_SECONDS, Child, Parent, close_all
from minirl.system.watchdog import WATCHDOG

MAX_UNANSWERED = 32  # fragments of one actor. Many more would fill its pipe, and jam it.


@dataclass
class Fragment:
    version: int  # of the weights
    actor: int
    number: int  # among that actor's fragments, from 1
    rows: Rows  # [T + 1, B]: a slot of shared memory, or without actors the finished rows


class ActorPool:
    """`count` actors with `num_envs` envs each. With none, orders are filled on the spot."""

    def __init__(
        self, job: Job, network: Network, count: int, minibatch_size: int, max_lag: int | None
    ) -> None:
        self.job, self.config, self.network, self.count = job, job.config, network, count
        columns = job.source.columns(job.config.num_envs)
        # One order is as many fragments as fit in a minibatch, and at least one.
        self.batch_columns = minibatch_size // job.config.rollout_length
        self.order_size = max(1, self.batch_columns // columns)
        enough_for_all = max(1, math.ceil(count / self.order_size))
        self.max_lag = enough_for_all if max_lag is None else max_lag
        self.shape = (self.max_lag + 1) * self.order_size, job.config.rollout_length + 1, columns
        self.orders: deque[list[Fragment]] = deque()
        self.numbers = itertools.count()  # of the fragments
        self.version = -1
        self.children: list[Child] = []
        self.filled = [0] * count  # fragments that each actor has reported

    def start(self, learners: Learners, steps: int, own: Collector | None) -> None:
        """`steps` have been taken before. `own` fills the orders if there are no actors."""
        self.own, job = own, self.job
        rows = row_dtype(job.source.spec, self.network.state_size)
        weights = _weight_dtype(self.network)
        weight_bytes = (self.max_lag + 1) * weights.itemsize if self.count else 0
        sizes = weight_bytes, math.prod(self.shape) * rows.itemsize
        needed = sum(sizes) + self.count * (1 + self.config.env_workers) * PROCESS_BYTES
        fix = "lower actors, max_lag or minibatch_size"
        require_memory(needed * learners.local_size, "the actors", fix)
        if not self.count:
            return
        if job.source.is_instance:
            raise job.source.shared_instance_error("actors above 0")

        memory: list[Any] = [CONTEXT.RawArray(ctypes.c_byte, size) for size in sizes]
        self.weights = np.frombuffer(memory[0], weights)
        self.fragments = np.frombuffer(memory[1], rows).reshape(self.shape)
        network, open_envs = copy.deepcopy(self.network).cpu(), job.env_opener(threads=1)
        # On one CPU thread, a CNN would starve a GPU. A small network is best off without copies.
        is_large = any(map(is_large_image, job.source.spec.leaves))
        device = learners.device if is_large else torch.device("cpu")
        for index in range(self.count):
            seed = env_seed(job.options.seed, steps, stream=learners.rank * self.count + index)
            timeout = self.config.timeout_seconds
            work = partial(_act, open_envs, network, device, seed, self.shape, timeout)
            self.children.append(Child(f"actor {index}", work, *memory))
        for child in self.children:
            child.receive(STARTUP_SECONDS)

    def publish(self, network: Network) -> None:
        """Put its weights where the actors find them, for the orders from now on."""
        self.version += 1
        if self.children:
            slot, weights = self.version % len(self.weights), network.state_dict()
            fetch([(self.weights[name][slot, ...], tensor) for name, tensor in weights.items()])

    def order(self) -> None:
        """Ask for a minibatch's worth of fragments. It does not wait for them."""
        self.orders.append([self._ask() for _ in range(self.order_size)])

    def take(self) -> list[Fragment]:
        """The oldest order, once it has been played."""
        for fragment in self.orders[0] if self.children else ():
            self._wait(fragment.actor, fragment.number)
        return self.orders.popleft()

    def close(self) -> None:
        close_all(self.children)

    def _ask(self) -> Fragment:
        if self.own is not None:
            return Fragment(self.version, 0, 0, self.own.collect(self.config.rollout_length))
        number = next(self.numbers)
        (earlier, actor), slot = divmod(number, len(self.children)), number % len(self.fragments)
        self._wait(actor, earlier - MAX_UNANSWERED)
        self.children[actor].send((self.version % len(self.weights), slot))
        return Fragment(self.version, actor, earlier + 1, self.fragments[slot])

    def _wait(self, actor: int, fragments: int) -> None:
        while self.filled[actor] < fragments:
            # An actor reports its own stall, with a stack, just before this timeout.
            self.children[actor].receive(self.config.timeout_seconds + 2)
            self.filled[actor] += 1


def _weight_dtype(network: Network) -> np.dtype[np.void]:
    """One record that holds a whole state dict, running statistics included."""
    arrays = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
    return np.dtype(
        [(name, array.dtype, array.shape) for name, array in arrays.items()], align=True
    )


def _act(
    open_envs: Callable[[], Envs],
    network: Network,
    device: torch.device,
    seed: int,
    shape: tuple[int, int, int],
    timeout: float,
    parent: Parent,
    weight_memory: Any,
    fragment_memory: Any,
) -> None:
    torch.set_num_threads(1)
    seed_globals(seed)
    torch.manual_seed(seed)  # for the GPUs too, which have not started in this new process
    weights = np.frombuffer(weight_memory, _weight_dtype(network))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    own_weights = network.to(device).state_dict()
    with WATCHDOG.watching(timeout), ExitStack() as cleanup:
        collector = start_collecting(open_envs, network, seed)
        cleanup.callback(collector.envs.close)
        fragments = np.frombuffer(fragment_memory, collector.dtype).reshape(shape)
        parent.send("ready")
        for weight_slot, fragment_slot in parent.requests():
            for name, tensor in own_weights.items():
                tensor.copy_(torch.as_tensor(weights[weight_slot][name]), non_blocking=True)
            fragments[fragment_slot] = collector.collect(shape[1] - 1)
            parent.send("filled")

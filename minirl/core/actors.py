"""Actor processes that keep sampling while the learner updates.

The learner orders fragments ahead of time, and takes delivery in the same order. An order is two
small numbers: the slot of shared memory that holds the weights to use, and the slot to fill. Each
`collect` publishes new weights and orders one more round, to be delivered `max_lag` rounds later.

So the lag has a fixed bound, no slot is read while it is written, and no lock is needed that a
dying actor could take with it. Nothing depends on timing either, so a run can be repeated.
"""

import copy
import ctypes
import itertools
import math
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from minirl.core.batch import Rows
from minirl.core.memory import PROCESS_BYTES, require_memory
from minirl.core.networks import Network
from minirl.core.processes import CONTEXT, STARTUP_SECONDS, Child, Parent, close_all
from minirl.core.rollout import start_collecting
from minirl.core.run import Run
from minirl.core.seeding import env_seed, seed_globals
from minirl.envs.base import Envs

MAX_UNANSWERED = 32  # orders to one actor. Many more would fill its pipe both ways, and jam it.


@dataclass
class Order:
    version: int  # of the weights
    actor: int
    number: int  # among that actor's orders, from 1
    rows: Rows  # [T + 1, B]: a slot of shared memory, or without actors the finished fragment


class Actors:
    """`count` actors with `num_envs` envs each. With none, orders are filled on the spot."""

    def __init__(self, run: Run, count: int, minibatch_size: int, max_lag: int | None) -> None:
        self.run, config = run, run.config
        # One round is as many fragments as fit in a minibatch, and at least one.
        self.batch_columns = minibatch_size // config.rollout_length
        self.round_size = max(1, self.batch_columns // run.columns)
        self.max_lag = max(1, -(-count // self.round_size)) if max_lag is None else max_lag
        self.orders: deque[Order] = deque()
        self.numbers = itertools.count()  # of the orders
        self.version = -1
        self.children: list[Child] = []
        self.filled = [0] * count  # orders that each actor has reported

        shape = ((self.max_lag + 1) * self.round_size, config.rollout_length + 1, run.columns)
        fragment_bytes = math.prod(shape) * run.row_dtype.itemsize
        weight_bytes = (self.max_lag + 1) * _weight_dtype(run.network).itemsize if count else 0
        processes = count * (1 + config.env_workers)
        needed = run.learners.local_size * (
            fragment_bytes + weight_bytes + processes * PROCESS_BYTES
        )
        require_memory(needed, "the actors", "lower actors, max_lag or minibatch_size")
        if count:
            sizes = weight_bytes, fragment_bytes
            memory: list[Any] = [CONTEXT.RawArray(ctypes.c_byte, size) for size in sizes]
            self.weights = np.frombuffer(memory[0], _weight_dtype(run.network))
            self.fragments = np.frombuffer(memory[1], run.row_dtype).reshape(shape)
            self._start(count, memory)

    def _start(self, count: int, memory: list[Any]) -> None:
        run = self.run
        if run.source.is_instance:
            raise run.source.shared_instance_error("actors above 0")
        run.cleanup.callback(close_all, self.children)
        network = copy.deepcopy(run.network).cpu()
        open_envs = run.env_opener(threads=1)
        for index in range(count):
            seed = env_seed(run.seed, run.steps, stream=run.learners.rank * count + index)
            timeout, shape = run.config.timeout_seconds, self.fragments.shape
            work = partial(_act, open_envs, network, seed, shape, timeout)
            self.children.append(Child(f"actor {index}", work, *memory))
        for child in self.children:
            child.receive(STARTUP_SECONDS)

    def collect(self) -> list[Rows]:
        """Publish the run's weights, and return the oldest round as batches of [T + 1, B] rows."""
        self.version += 1
        if self.children:
            published = self.weights[self.version % len(self.weights)]
            for name, tensor in self.run.network.state_dict().items():
                published[name] = tensor.cpu().numpy()
        while len(self.orders) < (self.max_lag + 1) * self.round_size:
            self.orders.append(self._order())
        delivered = [self.orders.popleft() for _ in range(self.round_size)]
        for order in delivered:
            if self.children:
                self._wait(order.actor, order.number)
        self.run.log(policy_lag=self.version - delivered[0].version)
        self.run.record([(order.actor, order.rows) for order in delivered])
        rows = np.concatenate([order.rows for order in delivered], axis=1)
        return np.array_split(rows, -(-rows.shape[1] // self.batch_columns), axis=1)

    def _order(self) -> Order:
        if not self.children:
            rows = self.run.collector.collect(self.run.config.rollout_length)
            return Order(self.version, 0, 0, rows)
        number = next(self.numbers)
        (earlier, actor), slot = divmod(number, len(self.children)), number % len(self.fragments)
        self._wait(actor, earlier - MAX_UNANSWERED)
        self.children[actor].send((self.version % len(self.weights), slot))
        return Order(self.version, actor, earlier + 1, self.fragments[slot])

    def _wait(self, actor: int, orders: int) -> None:
        while self.filled[actor] < orders:
            # An actor reports its own stall, with a stack, just before this timeout.
            self.children[actor].receive(self.run.config.timeout_seconds + 2)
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
    seed: int,
    shape: tuple[int, int, int],
    timeout: float,
    parent: Parent,
    weight_memory: Any,
    fragment_memory: Any,
) -> None:
    torch.set_num_threads(1)
    seed_globals(seed)
    own_weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    with parent.deadline(timeout):
        collector = start_collecting(open_envs, network, seed)
    weights = np.frombuffer(weight_memory, _weight_dtype(network))
    fragments = np.frombuffer(fragment_memory, collector.dtype).reshape(shape)
    with closing(collector.envs):
        parent.send("ready")
        for weight_slot, fragment_slot in parent.requests():
            for name, array in own_weights.items():
                array[...] = weights[weight_slot][name]
            with parent.deadline(timeout):
                fragments[fragment_slot] = collector.collect(shape[1] - 1)
            parent.send("filled")

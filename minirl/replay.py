"""Prioritized replay of sequences (Schaul et al., 2016; Kapturowski et al., 2019).

Rollouts are written one after the other into a ring of rows, [rows, B]. An *item* is a window on
one column of it:

    | burn_in rows | length rows | n_step rows |
      warm up the    are trained   are only
      memory         on            bootstrapped from

A new item starts every `stride` rows. A transition is the item with no burn-in and length 1.

Windows are not cut at episode ends. The rows say where episodes start and end, and the recurrent
core and the targets respect that. So nothing is padded, and no short episode or last step is lost.

Time counts rows since the buffer was made, and never wraps. An item's key is made from its time,
which tells an item from a later one in the same slot.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.learners import Learners
from minirl.core.transfers import send
from minirl.errors import SettingsError
from minirl.system.memory import require_memory

MIN_PRIORITY = 1e-6  # so that an item whose error was once zero can be sampled again


class SumTree:
    """Samples leaves in proportion to their weights, a whole batch at a time.

    The tree is wide and has no top: a million leaves are three numpy steps deep, not twenty.
    """

    FAN_OUT, MAX_ROOTS = 32, 4096

    def __init__(self, size: int) -> None:
        self.levels: list[NDArray[np.float64]] = []  # leaves first; each is [parents, FAN_OUT]
        while size > self.MAX_ROOTS:
            size = math.ceil(size / self.FAN_OUT)
            self.levels.append(np.zeros((size, self.FAN_OUT)))
        self.roots = np.zeros(size)
        self.weights = self.levels[0].reshape(-1) if self.levels else self.roots

    @property
    def total(self) -> float:
        return float(self.roots.sum())

    def set(self, leaves: NDArray[np.int64], weights: NDArray[Any] | float) -> None:
        nodes = leaves
        for level in self.levels:
            level.put(nodes, weights)
            nodes = nodes // self.FAN_OUT
            # Summed afresh: adding differences would drift.
            weights = np.einsum("nc->n", level.take(nodes, axis=0))
        self.roots[nodes] = weights

    def sample(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        # The first node to reach a point in (0, sum] never has weight zero, rounding or not.
        first_shares, *later_shares = 1 - rng.random((1 + len(self.levels), count))
        sums = self.roots.cumsum()
        nodes: NDArray[np.int64] = sums.searchsorted(first_shares * sums[-1])
        for level, shares in zip(reversed(self.levels), later_shares, strict=True):
            sums = level.take(nodes, axis=0).cumsum(1)
            nodes = nodes * self.FAN_OUT + (sums >= (shares * sums[:, -1])[:, None]).argmax(1)
        return nodes


@dataclass
class Sample:
    rows: Rows  # [burn_in + length + n_step, N], without recurrent states
    state: NDArray[np.float32]  # [N, state size], as stored before the first of those rows
    probabilities: NDArray[np.float64]  # [N], of sampling each item
    keys: NDArray[np.int64]  # [N], for `update_priorities`


def importance_weights(
    probabilities: NDArray[np.float64], beta: float, learners: Learners
) -> torch.Tensor:
    """(N * P) ** -beta, divided by the largest in the batch of all learners. N cancels."""
    weights = probabilities**-beta
    return send((weights / learners.largest(weights.max())).astype(np.float32), learners.device)


class Replay:
    """Holds the latest `capacity` rows. With `alpha` 0, every item is equally likely."""

    def __init__(
        self,
        dtype: np.dtype[np.void],
        columns: int,
        *,
        capacity: int,
        n_step: int = 1,
        length: int = 1,
        stride: int = 1,
        burn_in: int = 0,
        alpha: float = 0.0,
        frame_stack: int = 1,
        buffers: int = 1,
    ) -> None:
        """`frame_stack` above 1 says that "obs" is a stack of frames, padded with black ones at an
        episode's start. `buffers` like this one have to fit in this machine's memory."""
        self.columns, self.length, self.stride, self.burn_in = columns, length, stride, burn_in
        self.alpha, self.frame_stack = alpha, frame_stack
        self.reach_back, self.reach_ahead = burn_in + frame_stack - 1, length + n_step
        self.size = capacity // (columns * stride) * stride  # of the ring, in rows
        if self.size < (needed := 2 * (self.reach_back + self.reach_ahead + stride)):
            raise SettingsError(
                f"capacity {capacity} is too small for {columns} envs and windows of this length: "
                f"make it at least {(needed + stride) * columns}, or lower num_envs"
            )

        # A row keeps only its newest frame, and only an item's first row keeps its state.
        fields = {name: dtype[name] for name in dtype.names or ()}
        fields["state"] = np.dtype((np.float32, (0,)))
        self.sample_dtype = np.dtype(list(fields.items()), align=True)
        if frame_stack > 1:
            fields["obs"] = np.dtype((np.uint8, dtype["obs"].shape[1:]))
        stored = np.dtype(list(fields.items()), align=True)
        self.copied = [name for name in fields if fields[name] == dtype[name] and name != "state"]
        self.slots = self.size // stride * columns
        self.nbytes = self.size * columns * stored.itemsize
        self.nbytes += self.slots * (dtype["state"].itemsize + 9)  # 9: the tree's share
        require_memory(buffers * self.nbytes, "the replay buffer", "lower capacity")

        self.ring = np.zeros((self.size, columns), stored)
        self.states = np.zeros((self.slots, *dtype["state"].shape), np.float32)
        self.tree = SumTree(self.slots)
        self.time = 0  # rows written
        self.max_priority = 1.0

    @property
    def ready(self) -> bool:
        return self.tree.total > 0

    def add(self, rows: Rows) -> None:
        """Append rows [T, B] that follow on from the last ones."""
        for start in range(0, len(rows), self.size // 2):  # never lap the ring in one write
            self._write(rows[start : start + self.size // 2])

    def _write(self, rows: Rows) -> None:
        before = self._live_keys()
        times = self.time + np.arange(len(rows))
        for name in self.copied:
            self.ring[name][times % self.size] = rows[name]
        if self.frame_stack > 1:
            self.ring["obs"][times % self.size] = rows["obs"][:, :, -1]
        if self.states.size:
            opens_window = (times + self.burn_in) % self.stride == 0
            first_keys = (times[opens_window, None] + self.burn_in) // self.stride * self.columns
            keys = first_keys + np.arange(self.columns)
            self.states[keys % self.slots] = rows["state"][opens_window]
        self.time += len(rows)

        after = self._live_keys()
        evicted = np.arange(before.start, after.start)
        completed = np.arange(before.stop, after.stop)
        trainable = self._window(completed, 0, self.length)["valid"].any(0)
        self.tree.set(evicted % self.slots, 0.0)
        self.tree.set(completed % self.slots, trainable * self.max_priority**self.alpha)

    def _live_keys(self) -> range:
        """The items whose windows are complete, and not yet overwritten at their far end."""
        oldest = math.ceil((self.time - self.size + self.reach_back) / self.stride)
        newest = (self.time - self.reach_ahead) // self.stride
        return range(max(0, oldest) * self.columns, max(0, newest + 1) * self.columns)

    def _window(self, keys: NDArray[np.int64], start: int, stop: int) -> Rows:
        """Rows [stop - start, N], counted from each item's first trained row.

        Rows before time 0 are the ring's unwritten end: zeros, and so invalid.
        """
        times = keys // self.columns * self.stride + np.arange(start, stop)[:, None]
        rows: Rows = self.ring.take(times % self.size * self.columns + keys % self.columns)
        return rows

    def sample(self, count: int, rng: np.random.Generator) -> Sample:
        slots = self.tree.sample(count, rng) if self.alpha else self._sample_uniformly(count, rng)
        oldest = self._live_keys().start
        keys = oldest + (slots - oldest) % self.slots
        rows = self._window(keys, -self.reach_back, self.reach_ahead)
        if self.frame_stack > 1:
            rows = self._stack_frames(rows)
        return Sample(rows, self.states[slots], self.tree.weights[slots] / self.tree.total, keys)

    def _sample_uniformly(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Unless most items have nothing to train on, trying some is quicker than the tree."""
        live = self._live_keys()
        tried = rng.integers(live.start, live.stop, 2 * count) % self.slots
        slots: NDArray[np.int64] = tried[self.tree.weights[tried] > 0][:count]
        return slots if len(slots) == count else self.tree.sample(count, rng)

    def _stack_frames(self, window: Rows) -> Rows:
        """[frame_stack - 1 + T, N] with single frames -> [T, N] with stacks."""
        history = self.frame_stack - 1
        rows = np.empty(window[history:].shape, self.sample_dtype)
        for name in self.copied:
            rows[name] = window[name][history:]
        episode = window["first"].cumsum(0)
        for position in range(self.frame_stack):
            earlier = slice(position, position + len(rows))
            rows["obs"][:, :, position] = window["obs"][earlier]
            rows["obs"][episode[earlier] != episode[history:], position] = 0
        return rows

    def update_priorities(self, keys: NDArray[np.int64], priorities: NDArray[Any]) -> None:
        """Items that were evicted since they were sampled are passed over."""
        live = keys >= self._live_keys().start
        priorities = np.maximum(priorities[live].astype(np.float64), MIN_PRIORITY)
        self.tree.set(keys[live] % self.slots, priorities**self.alpha)
        self.max_priority = float(priorities.max(initial=self.max_priority))

    def state_dict(self) -> dict[str, Any]:
        written = self.ring[: self.time]
        return {
            "layout": self._layout(),
            "ring": torch.from_numpy(written.reshape(-1).view(np.uint8)),
            "states": torch.from_numpy(self.states),
            "weights": torch.from_numpy(self.tree.weights),
            "time": self.time,
            "max_priority": self.max_priority,
        }

    def fits(self, saved: dict[str, Any]) -> bool:
        return bool(saved["layout"] == self._layout())

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.time, self.max_priority = saved["time"], saved["max_priority"]
        self.ring[: self.time].reshape(-1).view(np.uint8)[:] = saved["ring"].numpy()
        self.states[:] = saved["states"].numpy()
        self.tree.set(np.arange(self.slots), saved["weights"].numpy()[: self.slots])
        # The envs start afresh, so the last row becomes the final one of a truncated episode.
        previous, last = (self.ring[(self.time - back) % self.size] for back in (2, 1))
        previous["truncated"] |= previous["valid"] & ~previous["terminated"]
        last["valid"] = False

    def _layout(self) -> list[Any]:
        window = [self.reach_back, self.length, self.reach_ahead, self.stride]
        return [*self.ring.shape, self.ring.itemsize, *self.states.shape, *window, self.alpha]

"""The numbers that a head answers with, in place of its own.

A real network moves too little in a few updates to show a clip, and its outputs are too much alike
to tell one formula from another. The puppet's numbers depend only on the row and on the version of
the head's weights, so a copy of a network answers as the original did.
"""

from __future__ import annotations

import random
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .journal import ORDERS


def scramble(numbers: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser, on uint64."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> np.uint64(31)))


def uniform(seeds: NDArray[Any], count: int) -> NDArray[Any]:
    """[N] -> [N, count] numbers in [0, 1)."""
    offsets = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(scramble(seeds[:, None] + offsets) / 2.0**64)


class Version(NamedTuple):
    lineage: int
    age: float  # each row's answer changes once in each unit of age


class Puppet:
    def __init__(self) -> None:
        self.random = random.Random(ORDERS.seed)
        self.versions: dict[int, Version | None] = {}  # by the checksum of a head's weights
        self.latest: dict[int, Version | None] = {}  # by head

    def version(self, head: int, weights: NDArray[Any]) -> Version | None:
        """None for a head's first weights. They give real answers, to show the real network."""
        checksum = zlib.crc32(weights.tobytes())
        if checksum not in self.versions:
            self.versions[checksum] = (
                self._after(self.latest[head]) if head in self.latest else None
            )
        self.latest[head] = self.versions[checksum]
        return self.latest[head]

    def _after(self, previous: Version | None) -> Version:
        if previous is None:
            return Version(self.random.getrandbits(63), 0.0)
        # Most updates change few rows, so that a trainer with a KL stop goes on.
        share = 0.5 if self.random.random() < 0.3 else 0.03 * self.random.random()
        return Version(previous.lineage, previous.age + share)


def answers(rows: NDArray[Any], width: int, version: Version) -> NDArray[Any]:
    """[N] -> [N, width]: a part that stays, and a part that changes as the weights do.

    Both come in small and in large sizes, to fall on each side of any clip or of Huber's bend.
    """
    seeds = rows ^ np.uint64(version.lineage)
    traits = uniform(seeds, 3 + width)
    size = np.where(traits[:, :1] < 0.15, 1.6, 0.4)
    restlessness = 0.05 * 24 ** traits[:, 1:2]
    changes = (version.age + traits[:, 2]).astype(np.uint64)
    drift = uniform(scramble(seeds + changes), width)
    return np.asarray(size * (2 * traits[:, 3:] - 1) + restlessness * (2 * drift - 1))

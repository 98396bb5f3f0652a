"""The numbers that a head answers with, in place of its own.

A real network moves too little in a few updates to show a clip, and its outputs are too much alike
to tell one formula from another. The puppet's numbers depend only on the row and on the version of
the head's weights, so a copy of a network answers as the original did, in any process.
"""

from __future__ import annotations

import json
import os
import random
import tempfile
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .journal import ORDERS


def scramble(numbers: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser, on uint64."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> np.uint64(31)))


def hashes(rows: NDArray[Any]) -> NDArray[Any]:
    """float32 [N, width] -> uint64 [N]."""
    bits = (rows + np.float32(0)).view(np.uint32)  # without -0.0
    positions = np.arange(rows.shape[1], dtype=np.uint64) << np.uint64(32)
    return np.asarray(scramble(bits + positions).sum(1, dtype=np.uint64))


def checksum(weight: Any) -> int:
    return zlib.crc32(weight.detach().cpu().float().numpy().tobytes())


def uniform(seeds: NDArray[Any], count: int) -> NDArray[Any]:
    """[N] -> [N, count] numbers in [0, 1)."""
    offsets = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(scramble(seeds[:, None] + offsets) / 2.0**64)


class Version(NamedTuple):
    checksum: int  # of the head's weights
    lineage: int
    age: float  # each row's answer changes once in each unit of age
    is_first: bool  # a head's first weights give real answers, to show the real network


class Puppet:
    def __init__(self) -> None:
        self.random = random.Random(ORDERS.seed)
        self.versions: dict[int, Version] = {}  # by checksum
        self.latest: dict[int, Version] = {}  # by head
        self.lagging = False  # whether a policy acts as if its weights were older
        self.answered: set[int] = set()
        self.answering: set[int] = set()  # since the last step or update

    def version(self, head: int, checksum: int) -> Version:
        if checksum not in self.versions:
            self.versions[checksum] = _agreed(self._after(self.latest.get(head), checksum))
        self.latest[head] = self.versions[checksum]
        return self.latest[head]

    def answers(self, rows: NDArray[Any], width: int, version: Version) -> NDArray[Any]:
        """A row's first answer is the one that acts. A lag there shows what V-trace's weights are,
        in a script whose own actor never lags."""
        ages = np.full(len(rows), version.age + 1)
        if self.lagging and width > 1:
            ages -= [row not in self.answered for row in rows.tolist()]
            self.answering.update(rows.tolist())
        return _answers(rows ^ np.uint64(version.lineage), width, ages)

    def settle(self) -> None:
        """Within one update a row must get one answer, however often it is evaluated."""
        self.answered |= self.answering
        self.answering = set()

    def _after(self, previous: Version | None, checksum: int) -> Version:
        if previous is None:
            return Version(checksum, self.random.getrandbits(31) << 32 | checksum, 0.0, True)
        # Most updates change few rows, so that a trainer with a KL stop goes on.
        share = 0.5 if self.random.random() < 0.3 else 0.03 * self.random.random()
        return Version(checksum, previous.lineage, previous.age + share, False)


def _agreed(proposal: Version) -> Version:
    """The first process to meet some weights decides for all. Making a link is atomic."""
    path = os.path.join(ORDERS.scratch, f"version-{proposal.checksum}")
    with tempfile.NamedTemporaryFile("w", dir=ORDERS.scratch) as draft:
        print(json.dumps(proposal), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, path)
    with open(path) as file:
        return Version(*json.load(file))


def _answers(seeds: NDArray[Any], width: int, ages: NDArray[Any]) -> NDArray[Any]:
    """[N] -> [N, width]: a part that stays, and a part that changes as the weights do.

    Both come in small and in large sizes, to fall on each side of any clip or of Huber's delta.
    """
    traits = uniform(seeds, 3 + width)
    size = np.where(traits[:, :1] < 0.15, 1.6, 0.4)
    restlessness = 0.05 * 24 ** traits[:, 1:2]
    changes = (ages + traits[:, 2]).astype(np.uint64)
    drift = uniform(scramble(seeds + changes), width)
    return np.asarray(size * (2 * traits[:, 3:] - 1) + restlessness * (2 * drift - 1))

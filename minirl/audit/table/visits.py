"""A *visit* is one row of one update. Tables of visits share these columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.recording import Update


@dataclass(frozen=True)
class Visits:
    """Each column is [visits, ...], in the order of time."""

    observation: Array
    row: Array  # its hash, which an unnamed row has too
    time: Array  # of the update
    round: Array
    round_began: Array
    real: Array  # whether the network's own answer was used, and not the puppet's

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, which: Array | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def of(cls, parts: Sequence[tuple[Update, Answer, Sequence[Any]]]) -> Self:
        """Each part ends with the columns that the subclass adds."""
        tables = [
            [
                np.broadcast_to(column, (len(answer.observations), *np.shape(column)[1:]))
                for column in (
                    *(answer.observations, answer.output.rows),
                    *(update.time, update.round, update.round_began, answer.output.real, *own),
                )
            ]
            for update, answer, own in parts
        ]
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    def earlier_in_round(self) -> Array:
        """How many times the round had already visited each visit's observation."""
        key = groups(self.round, self.observation)
        order = np.argsort(key, kind="stable")
        counts = np.empty(len(key), int)
        counts[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
        return counts

    def split(self, column: Array) -> list[Self]:
        """Wherever the column changes."""
        edges = [0, *(np.flatnonzero(np.diff(column)) + 1), len(column)]
        return [self[start:end] for start, end in pairwise(edges)]

    def batch_size(self) -> Array:
        update = groups(self.time)
        return np.asarray(np.bincount(update)[update])


def groups(*columns: Array) -> Array:
    """Numbers from 0, the same for rows that agree in every column, and sorted as those are."""
    key = np.zeros(len(columns[0]), int)
    for column in columns:
        values, numbers = np.unique(column, return_inverse=True)
        key = np.unique(key * len(values) + numbers, return_inverse=True)[1]
    return key

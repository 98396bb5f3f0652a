"""A *visit* is one row of one update. Tables of visits share these columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.recording import Update
from minirl.audit.table.steps import Steps


@dataclass(frozen=True)
class Visits:
    """Each column is [visits, ...], in the order of time."""

    observation: Array
    moment: Array  # as the recorder numbers it
    position: Array  # in its batch
    time: Array  # of the update
    round: Array
    round_began: Array
    real: Array  # whether the network's own answer was used, and not the puppet's
    size: Array  # of the batch, without its padding
    epoch: Array  # how many times the round had already visited the observation

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, which: Array | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def of(cls, parts: Sequence[tuple[Update, Answer, Sequence[Any]]]) -> Self:
        """Each part ends with the columns that the subclass adds. Padding is left out."""
        tables = [
            [
                np.broadcast_to(column, (len(answer.observations), *np.shape(column)[1:]))
                for column in (
                    *(answer.observations, answer.output.moments),
                    np.arange(len(answer.observations)),
                    *(
                        update.time,
                        update.round,
                        update.round_began,
                        answer.output.real,
                        0,
                        0,
                        *own,
                    ),
                )
            ]
            for update, answer, own in parts
        ]
        padding = np.concatenate([answer.padding for _, answer, _ in parts])
        visits = cls(*map(np.concatenate, zip(*tables, strict=True)))[~padding]
        update, step = groups(visits.time), groups(visits.round, visits.observation)
        order = np.argsort(step, kind="stable")
        visits.epoch[order] = np.arange(len(step)) - np.searchsorted(step[order], step[order])
        visits.size[:] = np.bincount(update)[update]
        return visits

    def replays(self) -> bool:
        """Whether steps come back in later rounds."""
        named = self[self.observation >= 0]
        _, first, step = np.unique(named.observation, return_index=True, return_inverse=True)
        return bool(len(named) and np.mean(named.round > named.round[first][step]) > 0.1)

    def split(self, column: Array) -> list[Self]:
        """Wherever the column changes."""
        edges = [0, *(np.flatnonzero(np.diff(column)) + 1), len(column)]
        return [self[start:end] for start, end in pairwise(edges)]

    def successors(self, steps: Steps) -> Array:
        """For each visit, the one that goes on from it in a batch of sequences, or -1.

        That one lies a fixed distance further on: 1 if sequences are rows, and their number if
        they are columns. A batch that is shuffled step by step has no such distance.
        """
        found = np.full(len(self), -1)
        for rows in np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.time)) + 1):
            here, places = self.observation[rows], self.position[rows]
            at = np.full(2 * places.max() + 2, -1)  # the visit at each position
            at[places] = rows
            latest = dict(zip(here.tolist(), places.tolist(), strict=True))
            gaps = np.array([latest.get(after, -1) for after in steps.next[here].tolist()]) - places
            distance = np.bincount(gaps[(gaps > 0) & (steps.next[here] >= 0)], minlength=1).argmax()
            after = at[places + distance]
            follows = [steps.next[here], steps.start[here], steps.start[steps.previous[here]]]
            is_next = (self.observation[after] == follows).any(0) & (self.observation[after] >= 0)
            if np.count_nonzero(is_next & (after >= 0)) > len(rows) / 4:
                found[rows] = np.where(is_next, after, -1)
        return found

    def sequences(self, steps: Steps) -> Array:
        """For each visit, the first one of its sequence."""
        firsts = list(range(len(self)))
        for visit, successor in enumerate(self.successors(steps).tolist()):
            if successor >= 0:
                firsts[successor] = firsts[visit]
        return np.array(firsts)


def groups(*columns: Array) -> Array:
    """Numbers from 0, the same for rows that agree in every column, and sorted as those are."""
    key = np.zeros(len(columns[0]), int)
    for column in columns:
        values, numbers = np.unique(column, return_inverse=True)
        key = np.unique(key * len(values) + numbers, return_inverse=True)[1]
    return key

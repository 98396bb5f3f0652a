"""What each state of a memory holds: the rows that went through it since it was last empty.

A *moment* here is an index into these arrays. Each has the one whose state it went on from.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from minirl.audit.recorder.records import Recurrence
from minirl.audit.table import Array
from minirl.audit.table.naming import Names
from minirl.audit.table.steps import Steps

# In place of a parent. MIXED is a state whose parts, such as h and c, are not from one moment.
EMPTY, UNKNOWN, MIXED = -1, -2, -3


class Histories:
    """Each attribute is [moments + 1], with a blank last entry."""

    def __init__(self, calls: Sequence[tuple[int, Recurrence]], names: Names, steps: Steps) -> None:
        self.calls, self.steps = [call for _, call in calls], steps
        sizes = [call.rows.size for call in self.calls]
        self.offsets = np.cumsum([0, *sizes])
        self.firsts = np.array([call.first for call in self.calls])
        self.by_first = np.argsort(self.firsts)

        self.call = np.append(np.repeat(np.arange(len(calls)), sizes), 0)
        self.time = np.array([time for time, _ in calls])[self.call]
        self.version = np.array([call.version for call in self.calls])[self.call]
        self.layer = np.array([call.layer for call in self.calls])[self.call]
        self.observation = np.append(
            names(np.concatenate([c.rows.ravel() for c in self.calls])), -1
        )
        self.below = np.append(self.find(np.concatenate([c.below.ravel() for c in self.calls])), -1)
        self.parent = np.full(len(self.call), EMPTY)
        self.attached = np.zeros(len(self.call), bool)  # whether a gradient reaches the parent
        self._link()
        self.depth = self.count(np.ones(len(self.call), bool))

    def find(self, recorded: Array) -> Array:
        """From the recorder's numbers. -1 for a row that passed no memory."""
        numbers = recorded.astype(np.int64)
        call = self.by_first[np.searchsorted(self.firsts[self.by_first], numbers, "right") - 1]
        return np.where(numbers > 0, self.offsets[call] + numbers - self.firsts[call], -1)

    def count(self, linked: Array) -> Array:
        """The length of each history, up to the latest moment that is not `linked` to its own."""
        counts, parents = [1] * len(self.parent), np.where(linked, self.parent, EMPTY).tolist()
        for moment, parent in enumerate(parents):
            if parent >= 0:
                counts[moment] += counts[parent]
        return np.array(counts)

    def latest(self, marked: Array) -> Array:
        """The latest marked moment in each history, in any of its layers, or -1."""
        found = np.where(marked, np.arange(len(marked)), -1).tolist()
        links = zip(self.parent.clip(-1).tolist(), self.below.tolist(), strict=True)
        for moment, (parent, below) in enumerate(links):
            found[moment] = max(found[moment], found[parent], found[below])
        return np.array(found)

    def chain(self, moment: int) -> list[int]:
        """Oldest first."""
        moments = [moment]
        while self.parent[moments[-1]] >= 0:
            moments.append(int(self.parent[moments[-1]]))
        return moments[::-1]

    def handovers(self) -> Iterator[tuple[Array, Array]]:
        """Wherever a layer's call with a gradient follows one without, as after a burn-in: the
        moments with which the earlier call ends, and those with which the later one begins."""
        ends: dict[int, Array | None] = {}  # by layer
        for call, offset in zip(self.calls, self.offsets.tolist(), strict=False):
            firsts = offset + np.arange(columns := call.rows.shape[1])
            if call.has_graph and (lasts := ends.get(call.layer)) is not None:
                yield lasts, firsts
            ends[call.layer] = None if call.has_graph else firsts + (call.lengths - 1) * columns

    def _link(self) -> None:
        makers: dict[tuple[int, ...], int] = {}  # the latest moment, by the hashes of all its parts
        known: set[int] = set()  # those hashes. Two moments may share some, as a lower layer's.
        unknown: dict[bytes, list[int]] = {}
        blanks: dict[int, int] = {}  # by observation: a moment that rightly ended in zeros
        for call, offset in zip(self.calls, self.offsets.tolist(), strict=False):
            size, columns = call.rows.size, call.rows.shape[1]
            self.parent[offset + columns : offset + size] = offset + np.arange(size - columns)
            self.attached[offset : offset + size] = call.has_graph
            self.attached[offset : offset + columns] = call.attached
            for column, parts in enumerate(call.before.T):
                self.parent[offset + column] = _maker(tuple(parts.tolist()), makers, known)
                before = self.steps.previous[self.observation[offset + column]]
                if blanks and before >= 0 and not parts.any():
                    self.parent[offset + column] = blanks.get(before, EMPTY)
                if self.parent[offset + column] == UNKNOWN:
                    unknown.setdefault(parts.tobytes(), []).append(offset + column)
            lasts = (offset + (call.lengths - 1) * columns + np.arange(columns)).tolist()
            makers.update(zip(map(tuple, call.after.T.tolist()), lasts, strict=True))
            for column in np.flatnonzero(~call.after.any(0)).tolist():  # every ReLU may be silent
                blanks[self.observation[lasts[column]]] = lasts[column]
            known.update(call.after.ravel().tolist())
        for moments in unknown.values():  # a state that opens several episodes holds none of them
            openers = np.unique(self.observation[moments])
            if np.count_nonzero((openers >= 0) & (self.steps.previous[openers] < 0)) > 1:
                self.parent[moments] = EMPTY


def _maker(parts: tuple[int, ...], makers: dict[tuple[int, ...], int], known: set[int]) -> int:
    if not any(parts):
        return EMPTY
    if any(part and part not in known for part in parts):
        return UNKNOWN
    return makers.get(parts, MIXED) if all(parts) else MIXED

"""Names the rows of an env whose few observations recur, whichever way the script encodes them.

What an actor is shown before a step tells which *look* a row is. Steps of one look differ only in
their action and their place in a rollout.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from minirl.audit.recorder.records import TERMINAL, Output
from minirl.audit.table import Array
from minirl.audit.table.steps import Steps


class Looks:
    def __init__(self, outputs: Sequence[tuple[int, Output]], steps: Steps) -> None:
        self.steps = steps
        self.of_step = np.array([*(int(subsample[0]) for subsample in steps.subsamples), -1])
        taken = np.flatnonzero(steps.real)
        self.taken = taken[np.argsort(steps.stepped_at[taken])]
        self.times = steps.stepped_at[self.taken]
        votes = defaultdict[int, Counter[int]](Counter)
        last_before = {int(np.searchsorted(self.times, time)): (time, one) for time, one in outputs}
        for time, output in last_before.values():
            for row, step in zip(output.rows, self._waiting(time, len(output.rows)), strict=False):
                votes[int(row)][self.of_step[step]] += 1
        self.of_row = {row: looks.most_common(1)[0][0] for row, looks in votes.items()}
        others = {row for _, output in outputs for row in output.rows.tolist()} - {*self.of_row}
        self.are_all_known = {*self.of_step[self.taken]} <= {*self.of_row.values()}
        if len(others) == 1 and self.are_all_known:
            self.of_row[others.pop()] = TERMINAL

    def name(self, time: int, rows: Array, actions: Array | None) -> tuple[Array, bool]:
        """-> a step of each row's look, and whether it is known to be that very step.

        `actions` are those that a Q-learner trains in these rows.
        """
        looks = np.array([self.of_row.get(row, -1) for row in rows.tolist()])
        if np.array_equal(self.of_step[waiting := self._waiting(time, len(rows))], looks):
            return waiting, True
        past = self.taken[: np.searchsorted(self.times, time)]
        start = _as_bytes(self.of_step[past]).rfind(_as_bytes(looks))
        if start >= 0 and (len(rows) > 1 or actions is None):
            return past[start : start + len(rows)], True
        # The earliest, so that a look which came late shows that a buffer takes new steps.
        shown = np.flatnonzero(self.steps.shown_at < time)  # also one that awaits its first step
        earliest = {self.of_step[step]: step for step in [*shown[::-1], *past[::-1]]}
        found = np.array([earliest.get(look, -1) for look in looks])
        for row in range(0 if actions is None else len(rows)):
            played = past[self.of_step[past] == looks[row]]
            played = played[self.steps.action[played, 0] == np.asarray(actions)[row]]
            found[row] = played[0] if len(played) else found[row]
        return found, False

    def _waiting(self, time: int, count: int) -> Array:
        """The next steps, if they are that many and all have their observation already."""
        ahead = self.taken[np.searchsorted(self.times, time) :][:count]
        is_shown = len(ahead) == count and (self.steps.shown_at[ahead] < time).all()
        return ahead if is_shown else ahead[:0]


def _as_bytes(looks: Array) -> bytes:
    return looks.astype(np.int8).tobytes()

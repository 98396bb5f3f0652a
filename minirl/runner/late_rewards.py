"""Crediting a reward to the last action of an agent that has left a game which goes on.

The env leaves such a reward in the agent's invalid row. The row of its last action must not have
been learned from by then, so the collector plays ahead until the game is over. That makes the next
rollout older than its policy, and is kept up only for an env that has been seen to pay late.
"""

import numpy as np

from minirl.core.batch import Rows
from minirl.envs.base import Envs
from minirl.errors import EnvError

TRIAL_STEPS = 1_000  # for which any env is expected to pay late
MAX_STEPS_AHEAD = 10_000


class HeldRows:
    """The rows [B] that have been played and not yet handed over."""

    def __init__(self, envs: Envs) -> None:
        self.envs, self.rows, self.released = envs, list[Rows](), 0
        self.last = np.full(envs.columns, -1)  # index of each agent's last action; < 0: released
        self.has_left = np.zeros(envs.columns, bool)  # a game that goes on
        self.pays_late = False

    def add(self, row: Rows, next_row: Rows) -> None:
        for column in np.flatnonzero(~row["valid"] & (row["reward"] != 0)):
            self.pays_late = True
            if self.last[column] >= 0:
                self.rows[self.last[column]]["reward"][column] += row["reward"][column]
            row["reward"][column] = 0
        self.last[row["valid"]] = len(self.rows)
        self.rows.append(row)
        playing = next_row["valid"].reshape(self.envs.copies, -1)  # [copies, agents]
        is_out = (~playing & playing.any(1, keepdims=True)).ravel()
        self.has_left = (self.has_left | row["valid"]) & is_out

    def may_be_paid(self, length: int) -> bool:
        """Whether a reward may still come for one of the first `length` rows."""
        if not self.pays_late and self.released + len(self.rows) >= TRIAL_STEPS:
            return False
        is_open = bool((self.has_left & (self.last >= 0) & (self.last < length)).any())
        if is_open and len(self.rows) > length + MAX_STEPS_AHEAD:
            raise EnvError(
                f"{self.envs.name} pays agents that have left, and a game has gone on for "
                f"{MAX_STEPS_AHEAD:,} steps without one, whose last reward is still unknown. End "
                "the game sooner, or keep an agent in it until its last reward"
            )
        return is_open

    def release(self, length: int, pending: Rows) -> list[Rows]:
        """-> the first `length` rows, and the one that they lead to."""
        released = [*self.rows, pending][: length + 1]
        del self.rows[:length]
        self.last -= length
        self.released += length
        return released

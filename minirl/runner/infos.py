"""Numbers from the env's `info`. An episode's is the last that one of its steps gave."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minirl.core.batch import Rows
from minirl.core.learners import Learners
from minirl.errors import warn
from minirl.runner.progress import RECENT_EPISODES, oldest_first


class InfoStats:
    """For the episodes of training."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys, self.unseen = keys, set(keys)
        self.running: dict[int, Rows] = {}  # for each actor, [B, keys]
        self.finished: list[list[float]] = []
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)  # of all learners

    def count(self, rows: Rows, actor: int) -> None:
        """From [T + 1, B] rows."""
        latest = self.running.setdefault(actor, np.full(rows["info"].shape[1:], np.nan))
        for row, goes_on in zip(rows[:-1], rows["valid"][1:], strict=True):
            np.copyto(latest, row["info"], where=row["valid"][:, None] & ~np.isnan(row["info"]))
            ended = row["valid"] & ~goes_on
            self.finished += latest[ended].tolist()
            latest[ended] = np.nan

    def synchronize(self, learners: Learners) -> None:
        self.recent.extend(oldest_first(learners.gather(self.finished)))
        self.finished = []

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.recent.extend(saved["recent"])

    def line(self, learners: Learners, last: bool) -> dict[str, float]:
        """The means over the latest episodes."""
        self.synchronize(learners)
        means = means_where_given(self.keys, np.reshape(self.recent, (-1, len(self.keys))))
        self.unseen -= means.keys()
        if self.unseen and learners.rank == 0 and (last or len(self.recent) == RECENT_EPISODES):
            warn_of_unseen(sorted(self.unseen))
            self.unseen = set()
        return {f"info/{key}": mean for key, mean in means.items()}


def means_where_given(keys: Sequence[str], numbers: ArrayLike) -> dict[str, float]:
    """From [N, keys], in which NaN stands for a number that was not given."""
    columns = zip(keys, np.transpose(numbers), strict=True)
    return {key: float(np.nanmean(x)) for key, x in columns if not np.isnan(x).all()}


def warn_of_unseen(keys: Sequence[str]) -> None:
    warn(f"no episode has had {', '.join(map(repr, keys))} in its info: check info_keys")

"""How a run is going: episode returns, and averaged metrics."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minirl.core.batch import Rows
from minirl.core.learners import Learners
from minirl.errors import warn

RECENT_EPISODES = 100


def oldest_first(gathered: list[list[list[float]]]) -> list[list[float]]:
    """Every learner's new episodes, in about the order in which they ended."""
    by_age = [((i + 1) / len(own), ep) for own in gathered for i, ep in enumerate(own)]
    return [episode for _, episode in sorted(by_age, key=lambda pair: pair[0])]


class Metrics:
    """Gathers episodes and numbers between two lines of the log."""

    def __init__(self, info_keys: Sequence[str] = (), steps: int = 0) -> None:
        self.steps, self.infos = steps, InfoStats(info_keys)
        self.running: dict[int, Rows] = {}  # for each actor, [B, 2]: return and length so far
        self.finished: list[list[float]] = []  # [return, length] of this learner's new episodes
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)  # of all learners
        self.episodes = self.iterations = 0
        self.numbers: defaultdict[str, list[float]] = defaultdict(list)
        self.latest: dict[str, float] = {}  # numbers that are logged as they are, not averaged
        self.seconds, self.logged_steps = 0.0, steps  # at the last line
        self.clock = time.monotonic()

    def count_episodes(self, rows: Rows, actor: int) -> None:
        """From [T + 1, B] rows. An episode is over when an invalid row follows, so a lost life does
        not end a game's score."""
        steps, valid = rows[:-1], rows["valid"]
        totals = np.stack([steps["reward"] * valid[:-1], valid[:-1]], -1).cumsum(0, np.float64)
        carried = self.running.get(actor, np.zeros(totals.shape[1:]))
        for t, column in np.argwhere(valid[:-1] & ~valid[1:]).tolist():
            self.finished.append((carried[column] + totals[t, column]).tolist())
            carried[column] = -totals[t, column]
        self.running[actor] = carried + totals[-1]
        if self.infos.keys:
            self.infos.count(rows, actor)

    def add(self, numbers: Mapping[str, Any]) -> None:
        for name, number in numbers.items():
            self.numbers[name].append(float(number))

    def synchronize(self, learners: Learners) -> None:
        """Count every learner's new episodes."""
        finished, self.finished = oldest_first(learners.gather(self.finished)), []
        self.recent.extend(finished)
        self.episodes += len(finished)
        if self.infos.keys:
            self.infos.recent.extend(oldest_first(learners.gather(self.infos.finished)))
            self.infos.finished = []

    def line(self, updates: int, learners: Learners, last: bool) -> dict[str, float]:
        """The means since the last line. Returns are raw, over the latest episodes."""
        self.synchronize(learners)
        elapsed, self.clock = time.monotonic() - self.clock, time.monotonic()
        self.seconds += elapsed
        line: dict[str, float] = {"steps": self.steps, "updates": updates}
        line |= {"episodes": self.episodes, "seconds": self.seconds}
        line["steps_per_second"] = (self.steps - self.logged_steps) / max(elapsed, 1e-9)
        if self.recent:
            line["mean_return"], line["mean_length"] = np.mean(self.recent, axis=0).tolist()
        line |= {name: sum(values) / len(values) for name, values in self.numbers.items()}
        if self.infos.keys:
            line |= self.infos.means(warns=learners.rank == 0, last=last)
        self.logged_steps = self.steps
        self.numbers.clear()
        return line | self.latest

    def state_dict(self) -> dict[str, Any]:
        seconds = self.seconds + time.monotonic() - self.clock
        counts = {"episodes": self.episodes, "iterations": self.iterations}
        return counts | {"recent": list(self.recent), "seconds": seconds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.episodes, self.seconds = saved["episodes"], saved["seconds"]
        self.iterations = saved.get("iterations", 0)
        self.recent.extend(saved["recent"])


class InfoStats:
    """Numbers from the env's `info`. An episode's is the last that one of its steps gave."""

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

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.recent.extend(saved["recent"])

    def means(self, warns: bool, last: bool) -> dict[str, float]:
        """Over the latest episodes."""
        means = means_where_given(self.keys, np.reshape(self.recent, (-1, len(self.keys))))
        self.unseen -= means.keys()
        if self.unseen and warns and (last or len(self.recent) == RECENT_EPISODES):
            warn_of_unseen(sorted(self.unseen))
            self.unseen = set()
        return {f"info/{key}": mean for key, mean in means.items()}


def means_where_given(keys: Sequence[str], numbers: ArrayLike) -> dict[str, float]:
    """From [N, keys], in which NaN stands for a number that was not given."""
    columns = zip(keys, np.transpose(numbers), strict=True)
    return {key: float(np.nanmean(x)) for key, x in columns if not np.isnan(x).all()}


def warn_of_unseen(keys: Sequence[str]) -> None:
    warn(f"no episode has had {', '.join(map(repr, keys))} in its info: check info_keys")

"""How a run is going: episode returns, and averaged metrics."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from minirl.core.batch import Rows
from minirl.core.learners import Learners

RECENT_EPISODES = 100


def oldest_first(gathered: list[list[list[float]]]) -> list[list[float]]:
    """Every learner's new episodes, in about the order in which they ended."""
    by_age = [((i + 1) / len(own), ep) for own in gathered for i, ep in enumerate(own)]
    return [episode for _, episode in sorted(by_age, key=lambda pair: pair[0])]


class Metrics:
    """Gathers episodes and numbers between two lines of the log."""

    def __init__(self) -> None:
        self.running: dict[int, Rows] = {}  # for each actor, [B, 2]: return and length so far
        self.finished: list[list[float]] = []  # [return, length] of this learner's new episodes
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)  # of all learners
        self.episodes = self.iterations = 0
        self.numbers: defaultdict[str, list[float]] = defaultdict(list)
        self.latest: dict[str, float] = {}  # numbers that are logged as they are, not averaged
        self.seconds, self.steps = 0.0, 0  # at the last line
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

    def add(self, numbers: Mapping[str, Any]) -> None:
        for name, number in numbers.items():
            self.numbers[name].append(float(number))

    def synchronize(self, learners: Learners) -> None:
        """Count every learner's new episodes."""
        finished, self.finished = oldest_first(learners.gather(self.finished)), []
        self.recent.extend(finished)
        self.episodes += len(finished)

    def line(self, steps: int, updates: int, learners: Learners) -> dict[str, float]:
        """The means since the last line. Returns are raw, over the latest episodes."""
        self.synchronize(learners)
        elapsed, self.clock = time.monotonic() - self.clock, time.monotonic()
        self.seconds += elapsed
        line: dict[str, float] = {"steps": steps, "updates": updates, "episodes": self.episodes}
        line["seconds"] = self.seconds
        line["steps_per_second"] = (steps - self.steps) / max(elapsed, 1e-9)
        if self.recent:
            line["mean_return"], line["mean_length"] = np.mean(self.recent, axis=0).tolist()
        line |= {name: sum(values) / len(values) for name, values in self.numbers.items()}
        self.steps = steps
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

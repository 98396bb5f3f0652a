"""How a run is going: episode returns, averaged metrics, and their display."""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn

from minirl.core.batch import Rows
from minirl.core.learners import Learners

RECENT_EPISODES = 100
SECONDS_BETWEEN_LINES = 10


class Metrics:
    """Gathers episodes and numbers between two lines of the log."""

    def __init__(self) -> None:
        self.running: dict[int, Rows] = {}  # for each actor, [B, 2]: return and length so far
        self.finished: list[list[float]] = []  # [return, length] of this learner's new episodes
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)  # of all learners
        self.episodes = 0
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

    def line(self, steps: int, updates: int, learners: Learners) -> dict[str, float]:
        """The means since the last line. Returns are raw, over the latest episodes."""
        gathered = learners.gather(self.finished)
        by_age = [((i + 1) / len(own), ep) for own in gathered for i, ep in enumerate(own)]
        self.recent.extend(episode for _, episode in sorted(by_age, key=lambda pair: pair[0]))
        self.episodes += len(by_age)
        elapsed, self.clock = time.monotonic() - self.clock, time.monotonic()
        self.seconds += elapsed
        line: dict[str, float] = {"steps": steps, "updates": updates, "episodes": self.episodes}
        line["seconds"] = self.seconds
        line["steps_per_second"] = (steps - self.steps) / max(elapsed, 1e-9)
        if self.recent:
            line["mean_return"], line["mean_length"] = np.mean(self.recent, axis=0).tolist()
        line |= {name: sum(values) / len(values) for name, values in self.numbers.items()}
        self.steps, self.finished = steps, []
        self.numbers.clear()
        return line | self.latest

    def state_dict(self) -> dict[str, Any]:
        seconds = self.seconds + time.monotonic() - self.clock
        return {"episodes": self.episodes, "recent": list(self.recent), "seconds": seconds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.episodes, self.seconds = saved["episodes"], saved["seconds"]
        self.recent.extend(saved["recent"])


class Display:
    """A bar in a terminal or notebook; in a log file, a plain line now and then."""

    def __init__(self, total: int, visible: bool) -> None:
        self.total, self.visible = total, visible
        self.last_printed, self.eval_return = -np.inf, ""
        console = Console(stderr=True)
        is_live = visible and (console.is_jupyter or (console.is_terminal and sys.stderr.isatty()))
        columns = *Progress.get_default_columns()[1:], TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console) if is_live else None
        if self.bar is not None:
            self.task = self.bar.add_task("", total=total)
            self.bar.start()

    def show(self, line: Mapping[str, float], last: bool) -> None:
        if "eval_return" in line:
            self.eval_return = f"  eval {line['eval_return']:.4g}"
        score = f"  return {line['mean_return']:.4g}" if "mean_return" in line else ""
        text = (
            f"{line['steps']:,} steps  {line['steps_per_second']:,.0f}/s{score}{self.eval_return}"
        )
        if self.bar is not None:
            self.bar.update(self.task, completed=line["steps"], description=text)
        elif self.visible and (
            last or time.monotonic() > self.last_printed + SECONDS_BETWEEN_LINES
        ):
            self.last_printed = time.monotonic()
            print(f"{min(1, line['steps'] / self.total):4.0%}  {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()

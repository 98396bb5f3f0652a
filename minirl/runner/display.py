"""Showing a run's progress: a bar in a terminal or a notebook, and plain lines in a log file."""

import math
import sys
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import Progress, TextColumn

SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_REDRAWS = 10, 0.5
BAR_WIDTH, LINE_WIDTH = 20, 88  # in a notebook


def in_notebook() -> bool:
    return Console().is_jupyter


class Display:
    def __init__(self, total: int, visible: bool, notebook: bool = False) -> None:
        self.total, self.visible, self.notebook = total, visible, notebook
        self.last_printed, self.eval_return = -math.inf, ""
        console = Console(stderr=True)
        is_live = visible and not notebook and console.is_terminal and sys.stderr.isatty()
        columns = *Progress.get_default_columns()[1:], TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console) if is_live else None
        if self.bar is not None:
            self.task = self.bar.add_task("", total=total)
            self.bar.start()

    def announce(self, text: str) -> None:
        if self.visible:
            print(text, file=sys.stdout if self.notebook else sys.stderr, flush=True)

    def show(self, line: Mapping[str, float], last: bool) -> None:
        if "eval_return" in line:
            self.eval_return = f"  eval {line['eval_return']:.4g}"
        score = f"  return {line['mean_return']:.4g}" if "mean_return" in line else ""
        text = (
            f"{line['steps']:,} steps  {line['steps_per_second']:,.0f}/s{score}{self.eval_return}"
        )
        pause = SECONDS_BETWEEN_REDRAWS if self.notebook else SECONDS_BETWEEN_LINES
        if self.bar is not None:
            self.bar.update(self.task, completed=line["steps"], description=text)
        elif self.visible and (last or time.monotonic() > self.last_printed + pause):
            self.last_printed = time.monotonic()
            self._print(min(1, line["steps"] / self.total), text, last)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()

    def _print(self, share: float, text: str, last: bool) -> None:
        if not self.notebook:
            print(f"{share:4.0%}  {text}", file=sys.stderr, flush=True)
            return
        # Every notebook redraws a line after a carriage return, with no widget to install. It would
        # show stderr in red.
        bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
        line = f"{share:4.0%}  [{bar}]  {text}".ljust(LINE_WIDTH)
        print(f"\r{line}", end="\n" if last else "", flush=True)

"""In a terminal: a run's progress, its report, and the list of rules."""

import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from minirl.rules.catalogue import Rule
from minirl.rules.causes import Cause
from minirl.rules.report import Report
from minirl.rules.result import Result, Verdict
from minirl.rules.settings import SETTINGS, show_value

MARKS: dict[Verdict, tuple[str, str]] = {  # in the table, and its colour
    "pass": ("ok", "green"),
    "fail": ("FAIL", "bold red"),
    "crash": ("CRASH", "bold magenta"),
    "timeout": ("HANG", "bold magenta"),
    "known": ("known", "yellow"),
    "unread": ("?", "bold yellow"),
    "unsupported": ("-", "dim"),
}
# A column's heading stacks these under the algorithm's name.
SHORT = {"masked": "mask", "recurrent": "rnn", "prioritized": "prio"}
SHORT |= {"2learners": "x2", "2actors": "async"}
UNBROKEN = "where", "line", "rerun"  # each stays on one line, so that it can be followed or copied
COLUMN_WIDTH, LABEL_WIDTH = 6, 9


def console(stderr: bool = False) -> Console:
    """Without markup, so that the trainer's own text stays text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class ProgressLine:
    """One line on stderr. A terminal has it rewritten, and a log gets a new one now and then."""

    def __init__(self) -> None:
        self.console = console(stderr=True)
        self.interval = 0.2 if self.console.is_terminal else 20.0
        self.due = time.monotonic() + self.interval

    def __call__(self, text: str) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + self.interval
        self.clear()
        ending = "\r" if self.console.is_terminal else "\n"
        self.console.print(text, end=ending, style="dim", no_wrap=True, overflow="ellipsis")

    def clear(self) -> None:
        if self.console.is_terminal:
            self.console.file.write("\x1b[K")


def print_report(report: Report) -> None:
    out = console()
    for line in report.heading:
        out.print(line, soft_wrap=True)
    for cause in report.problems:
        _print_cause(out, cause)
    if report.settings:
        out.print("\nWhat this trainer computes", style="bold")
        _print_grid(out, [(name, show_value(x), note) for name, x, note in report.settings])
    out.print()
    cases, rows = report.matrix()
    if any(cases):
        _print_matrix(out, cases, rows)
    for note in report.notes():
        out.print(note, style="yellow", soft_wrap=True)
    if any(cases):  # once more, where a long table leaves the reader
        for cause in report.problems:
            out.print(cause.title, style=MARKS[cause.first.verdict][1], soft_wrap=True)
    if report.tally:
        out.print(report.tally, style="bold")
    if report.shortfall:
        out.print(report.shortfall, style="bold red", soft_wrap=True)
    if report.output:
        out.print("The end of its output:")
        out.print(textwrap.indent(report.output, "    "), style="dim", soft_wrap=True)


def print_rules(rules: Iterable[Rule]) -> None:
    out = console()
    out.print("Rules (* marks a core rule of the audit)", style="bold")
    _print_grid(out, [(r.name + "*" * (r.audit == "core"), r.scope, r.sentence) for r in rules])


def print_settings() -> None:
    out = console()
    out.print("\nSettings, for --expect", style="bold")
    kinds: dict[type, str] = {float: "a number, none", bool: "true, false"}
    values = [
        (name, ", ".join([*kind, "none"]) if isinstance(kind, tuple) else kinds[kind])
        for name, kind in SETTINGS.items()
    ]
    _print_grid(out, values)


def _print_cause(out: Console, cause: Cause) -> None:
    out.print(f"\n{cause.title}", style=MARKS[cause.first.verdict][1], soft_wrap=True)
    lines = cause.lines()
    details = lines.pop("details", None)
    unbroken = {label: lines.pop(label) for label in UNBROKEN if label in lines}
    _print_grid(out, lines.items())
    for label, text in unbroken.items():
        out.print(Text.assemble((f"  {label:{LABEL_WIDTH}}  ", "dim"), text), soft_wrap=True)
    if details:
        out.print(textwrap.indent(details, "    "), style="dim", soft_wrap=True)


def _print_matrix(out: Console, cases: list[str], rows: Mapping[str, Mapping[str, Result]]) -> None:
    """One table if it fits. Otherwise one for each algorithm, or more."""
    fit = max(1, (out.width - max(map(len, rows)) - 1) // COLUMN_WIDTH)
    parts = [cases]
    if len(cases) > fit:
        by_algorithm = [list(same) for _, same in groupby(cases, lambda case: case.split("-")[0])]
        parts = [same[i : i + fit] for same in by_algorithm for i in range(0, len(same), fit)]
    for part in parts:
        table = Table("", box=None, padding=(0, 1, 0, 0))
        depth = max(case.count("-") for case in part) + 1
        for case in part:
            words = [SHORT.get(word, word) for word in case.split("-")]
            heading = "\n".join(words + [" "] * (depth - len(words)))
            table.add_column(heading, min_width=COLUMN_WIDTH - 1)
        for rule, row in rows.items():
            if row.keys() & part:
                marks = (MARKS[row[case].verdict] if case in row else ("", "") for case in part)
                table.add_row(rule, *(Text(*mark) for mark in marks))
        _print_trimmed(out, table)
        out.print()
    shown = {word for case in cases for word in case.split("-")}
    if legend := [f"{short} = {word}" for word, short in SHORT.items() if word in shown]:
        out.print(", ".join(legend), style="dim")


def _print_grid(out: Console, rows: Iterable[Sequence[str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, *texts in rows:
        grid.add_row(label.ljust(LABEL_WIDTH), *texts)
    _print_trimmed(out, Padding(grid, (0, 0, 0, 2), expand=False))


def _print_trimmed(out: Console, table: RenderableType) -> None:
    with out.capture() as capture:
        out.print(table)
    out.file.writelines(line.rstrip() + "\n" for line in capture.get().splitlines())

"""The audit in a terminal: its progress, and then its report."""

import textwrap
import time

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from minirl.audit.report import Cause, Report
from minirl.audit.rules import ALGORITHMS, RULES, SETTINGS, Rule
from minirl.audit.session import Progress


def console(stderr: bool = False) -> Console:
    """Without markup, so that the script's own text stays text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class ProgressLine:
    """One line on stderr. A terminal has it rewritten, and a log gets a new one now and then."""

    def __init__(self) -> None:
        self.console = console(stderr=True)
        self.interval = 0.2 if self.console.is_terminal else 10.0
        self.due = time.monotonic() + self.interval

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + self.interval
        steps, updates, waiting_for = progress
        self.clear()
        text = f"{steps:,} env steps, {updates:,} updates; waiting for {waiting_for}"
        ending = "\r" if self.console.is_terminal else "\n"
        self.console.print(text, end=ending, style="dim", no_wrap=True, overflow="ellipsis")

    def clear(self) -> None:
        if self.console.is_terminal:
            self.console.file.write("\x1b[K")


def print_report(report: Report) -> None:
    out = console()
    if is_judged := bool(report.outcome.judgement.findings):
        out.print(report.heading, style="bold")
    out.print(report.conditions, style="dim", soft_wrap=True)
    if is_judged:
        for cause in report.causes:
            _print_cause(out, "FAIL", cause, "bold red")
        for obstacle in report.obstacles:
            _print_cause(out, "UNREAD", obstacle, "bold yellow")
        if report.settings:
            out.print("\nWhat this trainer computes", style="bold")
            _print_grid(out, report.setting_rows())
        out.print("", *report.notes(), sep="\n", style="yellow", soft_wrap=True)
        out.print(report.tally, style="bold")
    if report.outcome.trouble:
        out.print(report.outcome.trouble, style="bold red", soft_wrap=True)
        if report.outcome.output:
            out.print("The end of its output:")
            out.print(textwrap.indent(report.outcome.output, "    "), style="dim", soft_wrap=True)


def print_catalogue() -> None:
    out = console()
    out.print("Rules (* marks a core rule)", style="bold")
    rules = [(name + "*" * rule.core, _scope(rule), rule.statement) for name, rule in RULES.items()]
    _print_grid(out, rules)
    out.print("\nSettings, for --expect", style="bold")
    kinds: dict[type, str] = {float: "a number, none", bool: "true, false"}
    values = [
        (name, ", ".join([*kind, "none"]) if isinstance(kind, tuple) else kinds[kind])
        for name, kind in SETTINGS.items()
    ]
    _print_grid(out, values)


def _scope(rule: Rule) -> str:
    algorithms = "all" if rule.algorithms == ALGORITHMS else " ".join(rule.algorithms)
    return f"{algorithms}, with {rule.needs}" if rule.needs else algorithms


def _print_cause(out: Console, word: str, cause: Cause, style: str) -> None:
    out.print(f"\n{word} {cause.result.rule}: {cause.result.diagnosis}", style=style)
    lines = cause.lines()
    place = lines.pop("where", None)
    _print_grid(out, list(lines.items()))
    if place:  # on one line, however long, so that an editor can follow it
        out.print(f"  {'where':9}{place}", soft_wrap=True)


def _print_grid(out: Console, rows: list[tuple[str, str]] | list[tuple[str, str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, *texts in rows:
        grid.add_row(label.ljust(7), *texts)
    with out.capture() as capture:
        out.print(Padding(grid, (0, 0, 0, 2), expand=False))
    out.file.writelines(line.rstrip() + "\n" for line in capture.get().splitlines())

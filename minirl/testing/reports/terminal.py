"""The end of a run in the terminal: the causes, and then a table of checks by cases."""

import io
import textwrap
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from minirl.testing.causes import Cause, causes
from minirl.testing.reports import summary
from minirl.testing.verdicts import Result

COLUMN_WIDTH = 6
# A column's heading stacks these under the algorithm's name.
SHORT = {
    "masked": "mask",
    "recurrent": "rnn",
    "prioritized": "prio",
    "2learners": "x2",
    "2actors": "async",
}


def render(
    results: Sequence[Result], width: int, colour: bool, shortfalls: Sequence[str] = ()
) -> str:
    output = io.StringIO()
    # Without markup, so that text from adapters and tracebacks stays text.
    console = Console(
        file=output, width=width, force_terminal=colour, markup=False, emoji=False, highlight=False
    )
    found = causes(results)
    for cause in found:
        _print_cause(console, cause)
    for table in _tables(results, width):
        console.print(table, "")
    shown = {word for case in summary.matrix(results)[0] for word in case.split("-")}
    if legend := [f"{short} = {word}" for word, short in SHORT.items() if word in shown]:
        console.print(", ".join(legend), style="dim")
    if devices := summary.devices(results):
        console.print(f"cells: {devices}", style="dim")
    for reason, count in summary.unsupported(results).most_common():
        console.print(f"unsupported ({count}): {reason}", style="dim")
    for result in results:
        if result.known and result.verdict == "pass":
            console.print(f"listed as known, but passes: {result.cell}", style="yellow")
    console.print(f"\n{summary.coverage(results)}")
    for cause in found:  # once more, where a long table leaves the reader
        console.print(f"cause: {cause.first.diagnosis} ({cause.first.cell})", style="bold red")
    for shortfall in shortfalls:
        if shortfall != summary.NOTHING_PASSED:  # which the tally says
            console.print(shortfall, style="bold red")
    console.print(summary.tally(results), style="bold")
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _tables(results: Sequence[Result], width: int) -> list[Table]:
    """One table if it fits. Otherwise one for each algorithm, or more."""
    cases, rows = summary.matrix(results)
    fit = max(1, (width - max(map(len, rows), default=0) - 1) // COLUMN_WIDTH)
    parts = [cases] if cases else []
    if len(cases) > fit:
        by_algorithm = [list(same) for _, same in groupby(cases, lambda case: case.split("-")[0])]
        parts = [same[i : i + fit] for same in by_algorithm for i in range(0, len(same), fit)]
    return [_table([result for result in results if result.case in part]) for part in parts]


def _table(results: Sequence[Result]) -> Table:
    cases, rows = summary.matrix(results)
    table = Table("", box=None, padding=(0, 1, 0, 0))
    depth = max(case.count("-") for case in cases) + 1
    for case in cases:
        words = [SHORT.get(word, word) for word in case.split("-")]
        table.add_column(
            "\n".join(words + [" "] * (depth - len(words))), min_width=COLUMN_WIDTH - 1
        )
    for check, row in rows.items():
        marks = [summary.STYLES[row[case].verdict] if case in row else ("", "") for case in cases]
        table.add_row(check, *(Text(*mark) for mark in marks))
    return table


def _print_cause(console: Console, cause: Cause) -> None:
    console.print(f"{cause.first.verdict.upper()} {cause.first.cell}", style="bold red")
    lines = summary.describe(cause)
    rerun, details = lines.pop("rerun", None), lines.pop("details", None)
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines.items():
        grid.add_row(label.ljust(11), Text(text, "bold" if label == "diagnosis" else ""))
    console.print(Padding(grid, (0, 0, 0, 2)))
    if rerun:  # on one line, however long, so that it can be copied
        console.print(Text.assemble((f"  {'rerun':13}", "dim"), rerun), soft_wrap=True)
    if details:
        console.print(textwrap.indent(details, "    "), style="dim", soft_wrap=True)
    console.print()

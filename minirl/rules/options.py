"""The options that `minirl audit` and `minirl check` share, and how both commands run."""

import argparse
import re
import signal
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirl.errors import SettingsError
from minirl.rules import files, terminal
from minirl.rules.catalogue import ALGORITHMS, RULES, Rule
from minirl.rules.known import ENDINGS, Known, read_known
from minirl.rules.report import Report
from minirl.system.paths import require_writable, user_path, writing
from minirl.system.signals import handling_stop_signals

EXIT_CODES = """\
The exit code is 1 if a rule failed. It is 3 if none did, but the trainer crashed, a core rule is
unread, or nothing passed. Otherwise it is 0."""
UNFINISHED = "This run has not finished. If it is no longer going on, it was killed."

FLAGS: dict[str, dict[str, Any]] = {
    "-k": dict(dest="select", metavar="EXPR", help='select as in pytest: "memory and not dqn"'),
    "--algorithm": dict(type=str.lower, choices=ALGORITHMS, help="judge the trainer only as this"),
    "--seed": dict(type=int, metavar="N", help="of the envs' numbers (0)"),
    "--max-seconds": dict(type=float, metavar="S", help="for each training (300)"),
    "--known": dict(metavar="FILE", help="failures to accept, as lines of `RULE CASE  # reason`"),
    "--require": dict(type=int, metavar="N", help="fail unless this many cells pass"),
    "--guard": dict(metavar="NAME", help="of your files in an audit, in place of the best one"),
}
FORMATS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "json": ("JSON", files.as_json),
    "html": ("one web page", files.as_page),
    "junitxml": ("JUnit XML", files.as_junit),
}


def matches(expression: str, text: str) -> bool:
    """As pytest's -k does."""

    def decide(word: re.Match[str]) -> str:
        if word[0] in ("and", "or", "not"):
            return word[0]
        is_ppo = word[0].lower().startswith("ppo")  # which is no part of "appo"
        is_found = word[0].lower() in (text.replace("appo", "") if is_ppo else text)
        return "yes" if is_found else "no"

    code = re.sub(r"[^\s()]+", decide, expression).strip()
    try:  # nothing is left but yes, no, brackets and the three operators
        return bool(eval(code, {"yes": True, "no": False}))
    except (SyntaxError, TypeError):
        raise SettingsError(
            f"-k takes words that are joined by and, or and not, and not {expression!r}"
        ) from None


@dataclass(kw_only=True)
class Options:
    select: str | None = None
    algorithm: str | None = None
    seed: int = 0
    max_seconds: float = 300
    known: str | Path | None = None
    require: int = 0
    guard: str | None = None
    own_settings: Collection[str] = ()  # of a user's paper
    accepted: list[Known] = field(init=False)

    def __post_init__(self) -> None:
        if self.algorithm not in (None, *ALGORITHMS):
            raise SettingsError(f"--algorithm must be one of {', '.join(ALGORITHMS)}")
        if not self.max_seconds > 0:
            raise SettingsError(f"--max-seconds must be more than 0, not {self.max_seconds:g}")
        if self.require < 0:
            raise SettingsError(f"--require must be 0 or more, not {self.require}")
        self.selects("algorithm", "")  # a malformed expression raises here, before any run
        self.accepted = read_known(user_path(self.known), self.own_settings) if self.known else []

    def selected(self, rules: Iterable[Rule]) -> list[Rule]:
        """Those that are selected in some case. There must be one."""

        def cases(rule: Rule) -> Iterator[str]:
            algorithms = (name for name in rule.algorithms if self.algorithm in (None, name))
            return (name + ending for name in algorithms for ending in ENDINGS)

        chosen = [rule for rule in rules if any(self.selects(rule.name, c) for c in cases(rule))]
        if not chosen:
            raise SettingsError(f"no rule matches -k {self.select!r}")
        return chosen

    def selects(self, rule: str, case: str) -> bool:
        """Each word of the expression is looked for in the test's name, and in the rule's topic."""
        text = f"test_{rule}[{case}] {RULES[rule].topic if rule in RULES else ''}"
        return matches(self.select or "test_", text)


def new_parser(
    command: str, description: str, examples: str, **others: Any
) -> argparse.ArgumentParser:
    """An option that is not given is left out, so that each default stands in one place."""
    parser = argparse.ArgumentParser(
        prog=f"minirl {command}",
        description=description,
        epilog=f"{EXIT_CODES}\n\nexamples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        **others,
    )
    shared = parser.add_argument_group("options of both the audit and the check")
    shared.add_argument("--list", action="store_true", help="list the rules, and run nothing")
    for flag, spec in FLAGS.items():
        shared.add_argument(flag, **spec)
    for name, (kind, _) in FORMATS.items():
        shared.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {kind} too")
    return parser


def list_rules(rules: Iterable[Rule], given: Mapping[str, Any]) -> None:
    """`given` are the command's other options."""
    if idle := given.keys() - {"select", "algorithm"}:
        raise SettingsError(f"with --list, the option for `{min(idle)}` would do nothing")
    terminal.print_rules(Options(**given).selected(rules))


class ReportFiles:
    """The files that the options ask for. It takes those options out of `given`."""

    def __init__(self, given: dict[str, Any], inputs: Iterable[str | None]) -> None:
        self.paths = {name: user_path(given.pop(name)) for name in FORMATS if name in given}
        taken = {user_path(word).absolute() for word in [given.get("known"), *inputs] if word}
        for path in self.paths.values():  # now, so that a report is not lost after the run
            if path.absolute() in taken:
                raise SettingsError(
                    f"the report would replace {path}, which is an input or another report. "
                    "Name another file"
                )
            require_writable(path)
            taken.add(path.absolute())

    def void(self) -> None:
        """An earlier report must not stand for this run, however this one ends."""
        self.write(Report("An unfinished run", trouble=UNFINISHED), only_existing=True)

    def write(self, report: Report, only_existing: bool = False) -> None:
        for name, path in self.paths.items():
            if path.is_file() or not only_existing:
                with writing(path):
                    path.write_text(FORMATS[name][1](report), "utf-8", "replace")


def run_and_report(run: Callable[[Callable[[str], None]], Report], outputs: ReportFiles) -> int:
    """`run` is given a function that shows its progress."""
    progress = terminal.ProgressLine()
    try:
        # SIGTERM too leaves by an exception, so that the trainer has ended when the command does.
        with handling_stop_signals(signal.default_int_handler):
            report = run(progress)
    finally:
        progress.clear()
    terminal.print_report(report)
    outputs.write(report)
    return report.exit_code

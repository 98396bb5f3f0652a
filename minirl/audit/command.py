"""`minirl audit`."""

import argparse
import sys
from collections.abc import Callable, Sequence

from minirl.audit import notebook
from minirl.audit.expectations import parse_expectation, settings_of
from minirl.audit.report import report_of, require_guard
from minirl.audit.script import Request
from minirl.audit.session import Progress, as_paper, listen
from minirl.errors import SettingsError
from minirl.rules import RULES, terminal
from minirl.rules.options import Options, ReportFiles, list_rules, new_parser, run_and_report
from minirl.rules.report import Report

EXAMPLES = """\
  minirl audit -- python ppo.py --env-id CartPole-v1
  minirl audit --expect gamma=0.99 -- ~/old-project/.venv/bin/python train.py
  minirl audit --paper my_paper.py -- python train.py
  minirl audit train.ipynb
  minirl audit --env MyEnv -- python train.py"""


def main(argv: list[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    parsed, stray = _parser().parse_known_args(argv[:cut])
    given, command = vars(parsed), argv[cut + 1 :]
    rules = [rule for rule in RULES.values() if rule.audit]
    if given.pop("list", False):
        list_rules(rules, given)
        terminal.print_settings()
        return 0
    if not command and len(stray) == 1 and stray[0].endswith(".ipynb"):
        command, stray = [sys.executable, stray[0]], []
    if stray and command:
        raise SettingsError(
            f"`{stray[0]}` is no option of the audit. The script's own go after `--`"
        )
    if not command:
        raise SettingsError(
            "put `--` and then the command that trains: minirl audit -- python ppo.py"
        )
    outputs = ReportFiles(given, inputs=[*command, given.get("paper")])
    outputs.void()
    paper = as_paper(given.pop("paper", None))
    expectations = [parse_expectation(text, paper) for text in given.pop("expect", [])]
    env, gpu = given.pop("env", None), given.pop("gpu", False)
    options = Options(**given, own_settings=settings_of(paper))
    options.selected(rules)
    require_guard(options.guard)

    request = Request(_runnable(command), env, options.seed, gpu, options.guard)

    def run(show: Callable[[str], None]) -> Report:
        def show_progress(progress: Progress) -> None:
            show("{:,} env steps, {:,} updates; waiting for {}".format(*progress))

        outcome = listen(
            request, options.algorithm, options.max_seconds, show=show_progress, paper=paper
        )
        return report_of(command, outcome, options, expectations)

    return run_and_report(run, outputs)


def unknown_options(words: Sequence[str]) -> list[str]:
    try:
        return _parser().parse_known_args(words)[1]
    except SystemExit:  # it has said why
        return [" ".join(words)]


def _runnable(command: list[str]) -> list[str]:
    """A notebook may follow its Python, or stand alone."""
    place = next((i for i, word in enumerate(command[:2]) if word.endswith(".ipynb")), None)
    if place is None:
        return command
    try:
        notebook.read_cells(command[place])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SettingsError(
            f"{command[place]} cannot be read as a notebook ({error!r}). Check its path, or save "
            "it again from Jupyter"
        ) from None
    return [command[0] if place else sys.executable, notebook.__file__, *command[place:]]


def _parser() -> argparse.ArgumentParser:
    description = "Run a torch RL script, unedited, and report what it computes."
    parser = new_parser("audit", description, EXAMPLES, usage="%(prog)s [OPTIONS] -- COMMAND...")
    add = parser.add_argument
    add("--env", metavar="SPEC", help="the script's own env: NAME, module:NAME or file.py:NAME")
    add(
        "--expect",
        metavar="NAME=VALUE",
        nargs="+",
        action="extend",
        help="fail unless the script computes with this setting",
    )
    add("--paper", metavar="FILE", help="hold the script against the paper in this Python file")
    add("--gpu", action="store_true", help="let the script see the GPUs, even if it needs none")
    return parser

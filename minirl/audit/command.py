"""`minirl audit`: its options, and the files that it writes."""

import argparse
import json
import signal
from pathlib import Path

from minirl.audit import page, terminal
from minirl.audit.expectations import parse_expectation, read_known_rules
from minirl.audit.report import Report
from minirl.audit.rules import ALGORITHMS
from minirl.audit.script import Script
from minirl.audit.session import Outcome, Session
from minirl.errors import SettingsError
from minirl.system.paths import require_writable, user_path, writing

EPILOG = """\
The exit code is 1 if a rule failed. It is 3 if none did, but a core rule is unread or the script
crashed. Otherwise it is 0.

examples:
  minirl audit -- python ppo.py --env-id CartPole-v1
  minirl audit --expect gamma=0.99 -- ~/old-project/.venv/bin/python train.py
  minirl audit --env MyEnv -- python train.py"""


def main(argv: list[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    options, stray = _parser().parse_known_args(argv[:cut])
    command = argv[cut + 1 :]
    if options.list:
        terminal.print_catalogue()
        return 0
    if stray and command:
        raise SettingsError(
            f"`{stray[0]}` is no option of the audit. The script's own go after `--`"
        )
    if not command:
        raise SettingsError(
            "put `--` and then the command that trains: minirl audit -- python ppo.py"
        )
    if not options.max_seconds > 0:
        raise SettingsError(f"--max-seconds must be more than 0, not {options.max_seconds:g}")
    expectations = [parse_expectation(text) for text in options.expect]
    known = read_known_rules(options.known) if options.known else []
    for path in filter(None, (options.json, options.html)):
        _prepare(path, options.known, command)

    report = Report.of(command, _listen(command, options), expectations, known)
    terminal.print_report(report)
    if options.json:
        with writing(options.json):
            options.json.write_text(json.dumps(report.as_json(), indent=2) + "\n", "utf-8")
    if options.html:
        with writing(options.html):
            options.html.write_text(page.render(report), "utf-8", "replace")
    return report.exit_code


def _listen(command: list[str], options: argparse.Namespace) -> Outcome:
    progress = terminal.ProgressLine()
    # Leave by an exception, so that the script's processes are ended too.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Script(command, options.env, options.seed) as script:
            return Session(script, options.algorithm, options.max_seconds).run(progress)
    finally:
        signal.signal(signal.SIGTERM, handler)
        progress.clear()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minirl audit",
        usage="%(prog)s [OPTIONS] -- COMMAND...",
        description="Run a torch RL script, unedited, and report what it computes.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--algorithm", type=str.lower, choices=ALGORITHMS, help="judge the script as this one only")
    add("--env", metavar="SPEC", help="the script's own env: NAME, module:NAME or file.py:NAME")
    add(
        "--expect",
        metavar="NAME=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="fail unless the script computes with this setting",
    )
    add(
        "--known",
        metavar="FILE",
        type=user_path,
        help="accepted failures: `RULE ALGORITHM  # reason`",
    )
    add("--json", metavar="FILE", type=user_path, help="write the report as JSON too")
    add("--html", metavar="FILE", type=user_path, help="write the report as a web page too")
    add(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="of the scripted numbers, not the script (0)",
    )
    add("--max-seconds", metavar="S", type=float, default=300, help="end the script by then (300)")
    add("--list", action="store_true", help="list the rules and the settings")
    return parser


def _prepare(path: Path, known: Path | None, command: list[str]) -> None:
    """Before the run, so that a report is not lost to a path that cannot be written."""
    if any(path.absolute() == Path(word).absolute() for word in filter(None, [known, *command])):
        raise SettingsError(
            f"the report would replace {path}, which is an input. Name another file"
        )
    require_writable(path)

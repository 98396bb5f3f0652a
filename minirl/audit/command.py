"""`minirl audit`: its options, and the files that it writes."""

import argparse
import json
import signal
from pathlib import Path

from minirl.audit import page, terminal
from minirl.audit.expectations import parse_expectation, read_known_rules
from minirl.audit.guards import GUARDS
from minirl.audit.report import Report
from minirl.audit.rules import ALGORITHMS
from minirl.audit.script import Request
from minirl.audit.session import NOTHING, Outcome, listen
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
    for path in filter(None, (options.json, options.html)):
        _prepare(path, options.known, command)
    # An earlier report must not stand for this run, however this one ends.
    unfinished = Outcome(NOTHING, 0, 0, trouble="This audit has not finished.")
    _write(Report.of(command, unfinished), options, only_existing=True)
    if not options.max_seconds > 0:
        raise SettingsError(f"--max-seconds must be more than 0, not {options.max_seconds:g}")
    expectations = [parse_expectation(text) for text in options.expect]
    known = read_known_rules(options.known) if options.known else []

    report = Report.of(command, _listen(command, options), expectations, known)
    terminal.print_report(report)
    _write(report, options)
    return report.exit_code


def _write(report: Report, options: argparse.Namespace, only_existing: bool = False) -> None:
    for path, render in (options.json, _as_json), (options.html, page.render):
        if path and (path.is_file() or not only_existing):
            with writing(path):
                path.write_text(render(report), "utf-8", "replace")


def _as_json(report: Report) -> str:
    return json.dumps(report.as_json(), indent=2) + "\n"


def _listen(command: list[str], options: argparse.Namespace) -> Outcome:
    progress = terminal.ProgressLine()
    request = Request(command, options.env, options.seed, options.gpu, options.guard)
    # Leave by an exception, so that the script has ended by the time that the audit does.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return listen(request, options.algorithm, options.max_seconds, show=progress)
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
    add("--gpu", action="store_true", help="let the script see the GPUs, even if it needs none")
    add("--guard", choices=GUARDS, help="of your files, in place of the best that works here")
    add("--list", action="store_true", help="list the rules and the settings")
    return parser


def _prepare(path: Path, known: Path | None, command: list[str]) -> None:
    """Before the run, so that a report is not lost to a path that cannot be written."""
    if any(path.absolute() == Path(word).absolute() for word in filter(None, [known, *command])):
        raise SettingsError(
            f"the report would replace {path}, which is an input. Name another file"
        )
    require_writable(path)

"""`minirl check` and `minirl new-adapter`."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from minirl.system.paths import require_writable, user_path
from minirl.system.signals import handling_stop_signals
from minirl.testing.checks import all_checks
from minirl.testing.options import OPTIONS, Options, built_in_adapters
from minirl.testing.reports import catalogue
from minirl.testing.suites import suite_path

MAX_DEFAULT_WORKERS = 8  # each holds a copy of the library in memory


def main(argv: list[str]) -> int:
    """Run the conformance suite. Returns 0 if something passed and nothing went wrong."""
    parser = _parser()
    given = parser.parse_args(argv)
    if given.list:
        return _list(parser, given)
    try:
        Options.parse(given)
        if given.junitxml:
            require_writable(user_path(given.junitxml))
    except ValueError as error:
        parser.error(str(error))
    if given.workers is not None and given.workers < 1:
        parser.error(f"--workers must be 1 or more, not {given.workers}.")
    if given.junitxml:  # pytest writes it at the end, and this run may not get there
        user_path(given.junitxml).unlink(missing_ok=True)
    with handling_stop_signals(signal.default_int_handler):  # so SIGTERM keeps the results too
        status = run_suite("conformance", _pytest_arguments(given))
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        print(f"No check matches -k {given.k!r}. See `minirl check --list`.", file=sys.stderr)
    return status


def run_suite(name: str, arguments: list[str]) -> int:
    """Pytest over one suite, without the user's pytest variables, plugins, settings or conftest.py.

    Any of those could leave cells out, or end the run with 0 before anything has run.
    """
    suite = suite_path(name)
    own = [str(suite), f"--config-file={suite / 'pytest.ini'}", f"--confcutdir={suite}"]
    hidden = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("PYTEST_")}
    try:
        return int(pytest.main([*own, "--disable-plugin-autoload", *arguments]))
    finally:
        os.environ.update(hidden)


def _list(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    for name, value in vars(given).items():
        if name not in ("list", "quick", "k") and value != parser.get_default(name):
            renamed = {spec.get("dest"): flag for flag, spec in OPTIONS.items()}
            flag = renamed.get(name, "--" + name.replace("_", "-"))
            parser.error(
                f"With --list, {'ADAPTER' if name == 'adapter' else flag} would do nothing."
            )
    checks = [check for check in all_checks() if check.quick or not given.quick]
    checks = [check for check in checks if (given.k or "") in check.name]
    if not checks:
        parser.error(f"With --list, -k takes a part of a check's name, and none has {given.k!r}.")
    print(catalogue.as_text(checks))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minirl check",
        description="Train an RL library on tiny envs with exact answers, and name its bugs.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "adapter",
        nargs="?",
        default="reference",
        metavar="ADAPTER",
        help=f"{', '.join(built_in_adapters())}, your own adapter's .py file, or an edited copy "
        "of ppo.py, appo.py or dqn.py (default: reference)",
    )
    parser.add_argument(
        "-k",
        metavar="EXPR",
        help='select by check or case, as in pytest: -k "truncation and not recurrent"',
    )
    parser.add_argument("--list", action="store_true", help="describe the checks, and run none")
    parser.add_argument(
        "-n", "--workers", type=int, metavar="N", help="checks at once (default: one a core, to 8)"
    )
    for flag, spec in OPTIONS.items():
        parser.add_argument(flag, **spec)
    parser.add_argument("--junitxml", metavar="FILE", help="write them as JUnit XML")
    return parser


def _pytest_arguments(given: argparse.Namespace) -> list[str]:
    arguments = ["-p", "xdist", "--quiet", "--tb=no", "-rN", "--no-header"]
    arguments += ["-o", "conformance_progress=true", "-o", "console_output_style=classic"]
    arguments += ["--quick"] if given.quick else []
    arguments += ["-k", _whole_algorithm_names(given.k)] if given.k else []
    workers = given.workers or _default_workers(given.k)
    arguments += [f"--numprocesses={workers}", "--dist=loadgroup"] if workers > 1 else []
    values = {
        "--adapter": given.adapter,
        "--seed": given.seed,
        "--device": given.device,
        "--model": given.checked_model,
        "--python": given.trainers_python,
        "--require": given.require,
        "--known": given.known,
        "--case-timeout": given.case_timeout,
        "--json": given.json_results,
        "--html-report": given.html_results,
        "--junitxml": given.junitxml,
    }
    return arguments + [f"{flag}={value}" for flag, value in values.items() if value is not None]


def _whole_algorithm_names(expression: str) -> str:
    """Pytest matches parts of words, by which "ppo" would select APPO as well."""
    return re.sub(r"(?<![^\s(])ppo[^\s()]*", r"(\g<0> and not appo)", expression, flags=re.I)


def _default_workers(expression: str | None) -> int:
    if expression and re.fullmatch(r"\w+\[[\w-]+\]", expression):  # a single cell
        return 1
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return min(cores or 1, MAX_DEFAULT_WORKERS)


def new_adapter(argv: list[str]) -> int:
    """Write a commented adapter to start from."""
    parser = argparse.ArgumentParser(prog="minirl new-adapter", description=new_adapter.__doc__)
    parser.add_argument(
        "file", nargs="?", type=user_path, default="my_adapter.py", help="(default: my_adapter.py)"
    )
    path = parser.parse_args(argv).file
    if path.suffix != ".py":
        parser.error(f"An adapter is a Python file: name it {path.stem}.py.")
    template = Path(__file__).parent / "templates" / "adapter.py.txt"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.read_text(encoding="utf-8"))
    except FileExistsError:
        parser.error(f"{path} exists already. Give another name.")
    except OSError as error:
        parser.error(f"Cannot write {path}: {error.strerror}.")
    print(f"Wrote {path}. Fill it in, then run: minirl check {path} --quick")
    return 0

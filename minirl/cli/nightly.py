"""`minirl nightly`: pytest over the nightly folder."""

import argparse
from datetime import date
from pathlib import Path

from minirl.errors import Aborted
from minirl.nightly.jobs import PROFILES
from minirl.system.paths import require_writable, user_path
from minirl.system.signals import handling_stop_signals
from minirl.system.watchdog import kill_descendants
from minirl.testing.suites import run_suite


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="minirl nightly",
        description="Run the slow jobs that assert convergence. Run it again with the same --out "
        "to continue after an interruption.",
        allow_abbrev=False,
    )
    parser.add_argument("--profile", choices=PROFILES, default="cpu", help="which jobs [cpu]")
    parser.add_argument("-k", metavar="EXPR", help="select jobs by name, as in pytest")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="[runs/nightly/PROFILE-DATE]")
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="a few steps of each job on the CPU: proves no learning",
    )
    parser.add_argument("--all", action="store_true", help="every game, not only tonight's")
    parser.add_argument(
        "--history",
        type=user_path,
        metavar="FILE",
        help="kept across nights [history.jsonl in --out, or else in runs/nightly]",
    )
    parser.add_argument("--list", action="store_true", help="name the jobs and their times")
    given = parser.parse_args(argv)

    name = f"{given.profile}-{date.today()}" + ("-smoke" if given.smoke else "")
    out = (given.out or Path("runs", "nightly", name)).resolve()
    history = given.history or (out if given.out else out.parent) / "history.jsonl"
    arguments = [f"--profile={given.profile}", f"--out={out}", f"--history={history}"]
    arguments += ["--capture=tee-sys"] + (["--all"] if given.all else [])
    arguments += ["--collect-only", "-qqq"] if given.list else ["-v", f"--junitxml={out}/junit.xml"]
    arguments += ["--smoke"] if given.smoke else []
    arguments += ["-k", given.k] if given.k else []
    if given.smoke and given.history:
        parser.error("a smoke run adds nothing to a history: leave out --history")
    if not given.list:
        require_writable(out, is_folder=True)
        require_writable(history)
    caught = []

    def abort(number: int, frame: object) -> None:
        caught.append(number)
        raise Aborted(number)  # a job that trains handles the signal itself, and saves

    with handling_stop_signals(abort):
        code = run_suite("nightly", arguments)
    if caught:
        kill_descendants()
    return 128 + caught[0] if caught else code

"""`minirl nightly`: the user's file of jobs, or pytest over minirl's own nightly folder."""

import argparse
from contextlib import closing
from datetime import date
from pathlib import Path

from minirl.errors import Aborted, SettingsError
from minirl.nightly.jobs import PROFILES, read_jobs
from minirl.rules.options import matches
from minirl.system.paths import require_writable, user_path
from minirl.system.signals import handling_stop_signals
from minirl.system.watchdog import kill_descendants
from minirl.testing.suites import run_suite


def main(argv: list[str]) -> int:
    given = (parser := _parser()).parse_args(argv)
    for name in ("smoke", "all") if given.jobs else ("accept", "parallel"):
        if getattr(given, name) not in (None, False):
            parser.error(f"--{name} has no effect {'with' if given.jobs else 'without'} --jobs")
    if not given.jobs and given.profile not in (None, *PROFILES):
        parser.error(f"--profile must be one of {', '.join(PROFILES)}")
    if given.smoke and given.history:
        parser.error("a smoke run adds nothing to a history: leave out --history")
    kind = given.jobs.stem if given.jobs else given.profile or "cpu"
    name = f"{kind}-{date.today()}" + ("-smoke" if given.smoke else "")
    out = (given.out or Path("runs", "nightly", name)).resolve()
    history = given.history or (out if given.out else out.parent) / "history.jsonl"
    caught = []

    def abort(number: int, frame: object) -> None:
        caught.append(number)
        raise Aborted(number)

    try:
        with handling_stop_signals(abort):
            code = (_run_file if given.jobs else _run_own)(given, out, history)
    except Aborted:
        pass
    if caught:
        kill_descendants()
    return 128 + caught[0] if caught else code


def _run_file(given: argparse.Namespace, out: Path, history: Path) -> int:
    jobs = [
        job
        for job in read_jobs(given.jobs).values()
        if given.profile in (None, job.profile)
        if given.k is None or matches(given.k, job.name.lower())
        if job.baseline or not given.accept
    ]
    if not jobs:
        raise SettingsError(
            f"no job of {given.jobs} is selected{' with a baseline' * given.accept}"
        )
    if turns := [job.name for job in jobs if job.rotates]:
        raise SettingsError(f"job {turns[0]}: rotates has no effect with --jobs. Use a profile")
    from minirl.nightly import night, seeds  # which import torch

    if given.list:
        seeds.require_runnable(jobs)
        for job in jobs:
            print(f"{job.name}: {len(job.seeds)} seeds, each on {job.gpus} GPU(s)")
        return 0
    verdicts = set()
    options = dict(history=history, parallel=given.parallel, accept=given.accept)
    with closing(night.Night(jobs, out, **options)) as running:
        print(f"Running {len(jobs)} job(s). Each seed's output is in {out}", flush=True)
        for job in jobs:
            verdicts.add((result := running.result(job.name))["verdict"])
            reused = ", reused from an earlier run of the same code" * result.get("reused", False)
            print(f"\n{result['verdict'].upper()} {job.name}{reused}", flush=True)
            print(*(f"  {line}" for line in result["message"].splitlines()), sep="\n", flush=True)
    print(f"report: {out / 'report.html'}")
    return 0 if verdicts == {"passed"} else 1 if "failed" in verdicts else 3


def _run_own(given: argparse.Namespace, out: Path, history: Path) -> int:
    arguments = [f"--profile={given.profile or 'cpu'}", f"--out={out}", f"--history={history}"]
    arguments += ["--capture=tee-sys"] + (["--all"] if given.all else [])
    arguments += ["--collect-only", "-qqq"] if given.list else ["-v"]
    arguments += ["--smoke"] if given.smoke else []
    arguments += ["-k", given.k] if given.k else []
    if not given.list:
        require_writable(out, is_folder=True)
        require_writable(history)
    return run_suite("nightly", arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minirl nightly",
        description="Run the slow jobs that assert convergence: yours, or else minirl's. Run it "
        "again with the same --out to continue after an interruption.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--jobs", type=user_path, metavar="FILE", help="a TOML file of your own jobs")
    add("--accept", action="store_true", help="make tonight's seeds their baselines")
    add("--parallel", type=int, metavar="N", help="their seeds at once [one for each GPU, or 1]")
    add("--profile", help=f"which jobs; minirl's are {', '.join(PROFILES)} [cpu; with --jobs, all]")
    add("-k", metavar="EXPR", help="select jobs by name, as in pytest")
    add("--out", type=user_path, metavar="DIR", help="[runs/nightly/NAME-DATE]")
    add(
        "--history",
        type=user_path,
        metavar="FILE",
        help="kept across nights [history.jsonl in --out, or else in runs/nightly]",
    )
    add("--list", action="store_true", help="check and name the jobs, and run none")
    add("--smoke", action="store_true", help="a few steps of minirl's jobs: proves no learning")
    add("--all", action="store_true", help="every game of minirl's, not only tonight's")
    return parser

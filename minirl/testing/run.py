"""One run of the checks. Its processes share a folder, so that each cell is judged only once.

Run as a program, with that folder and the first process's id, it is one more of those processes.
"""

import os
import pickle
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from minirl.rules import Result
from minirl.rules.causes import trace
from minirl.rules.known import accepted
from minirl.rules.report import Report
from minirl.testing.audits import Audits, audit_case
from minirl.testing.cells import Cell, judge, plan
from minirl.testing.checks import new_lab
from minirl.testing.host.bench import Bench, BrokenAdapter
from minirl.testing.options import CheckOptions
from minirl.testing.protocol import Case, Unsupported
from minirl.testing.verdicts import Crash

MAX_DEFAULT_WORKERS = 8  # each holds a copy of the library in memory
AUDIT_COST = 25  # a case's audits take about as long as this many cells
PACKAGES = "minirl-conformance gymnasium numpy torch stable-baselines3 sb3-contrib sbx-rl jax ray"
PACKAGES += " tianshou torchrl"


class Run:
    def __init__(self, options: CheckOptions, cells: Sequence[Cell], folder: Path) -> None:
        self.options, self.cells, self.folder = options, cells, folder
        # A topic's cells of one case share their trainings, so one process takes them all.
        self.groups: dict[str, list[Cell]] = {}
        for cell in cells:
            self.groups.setdefault(_group_of(cell), []).append(cell)
        folder.mkdir(parents=True, exist_ok=True)
        own = Path(tempfile.mkdtemp(dir=folder))
        settings = options.device, options.max_seconds, options.model, options.python
        self.bench = Bench(options.location, own, *settings)
        self.broken: BrokenAdapter | None = None

    def close(self) -> None:
        self.bench.close()

    def result(self, cell: Cell) -> Result | None:
        """None if the adapter cannot be loaded."""
        self._judge_group(_group_of(cell))
        result: Result | None = self._load(str(cell))
        return result

    def finish(self, after_each: Callable[[], None] = lambda: None, wait: bool = True) -> None:
        """Takes each group that no other process has, and then waits for the rest."""
        for group in self.groups:
            with suppress(Timeout):
                self._judge_group(group, after_each, blocking=False)
        for group in self.groups if wait else ():
            self._judge_group(group, after_each)

    def progress(self, seconds: float) -> str:
        done, audited = (len(list(self.folder.glob(f"*{end}.pickle"))) for end in ("]", "[!]]"))
        audits = len({cell.case for cell in self.cells if cell.is_audited})
        share = (done + AUDIT_COST * audited) / (len(self.cells) + AUDIT_COST * audits)
        left = max(0, seconds / share - seconds) if share else 0
        estimate = f"{left / 60:.0f} min" if left > 90 else f"{left:.0f} s"
        return f"{done} of {len(self.cells)} cells, about {estimate} left"

    def report(self) -> Report:
        """Of the cells that have been judged so far."""
        options, found = self.options, {str(cell): self._load(str(cell)) for cell in self.cells}
        results = [result for result in found.values() if result]
        trouble = str(self.broken) if self.broken else None
        if (missing := [cell for cell in found if not found[cell]]) and not trouble:
            trouble = f"The run ended early: {len(missing)} never ran, such as {missing[0]}."
        judged = [result for result in results if result.verdict not in ("unsupported", "unread")]
        devices = Counter(result.device for result in judged if result.device)
        versions = _versions(options)
        heading = [
            f"{len(judged)} of {len(found)} cells were judged, with seed {options.seed}"
            + "".join(f", {count} on {device}" for device, count in devices.most_common()),
            ", ".join(f"{name} {version}" for name, version in versions.items()),
        ]
        facts = "model", "seed", "device", "quick", "evidence"
        about = {name: getattr(options, name) for name in facts} | {"versions": versions}
        return Report(
            f"Check of {options.adapter}",
            trace(results),
            heading=heading,
            trouble=trouble,
            output=self.broken.details if self.broken else "",
            require=options.require,
            about={"adapter": str(options.adapter), **about},
        )

    def _judge_group(
        self, group: str, after_each: Callable[[], None] = lambda: None, blocking: bool = True
    ) -> None:
        with FileLock(self.folder / f"{group}.lock").acquire(blocking=blocking):
            for cell in self.groups[group]:
                if not (self.broken or self._load(str(cell))):
                    self._judge(cell)
                    after_each()

    def _judge(self, cell: Cell) -> None:
        began = time.monotonic()
        try:
            result = judge(cell, self.bench, self.options, self._audits)
        except BrokenAdapter as broken:
            self.broken = broken
            return
        rerun = _rerun_command(self.options, cell, is_stand_in=result.cell != str(cell))
        result = replace(result, rerun=rerun, seconds=round(time.monotonic() - began, 2))
        self._save(str(cell), accepted(result, self.options.accepted, result.case))

    def _audits(self, case: Case) -> Audits:
        """A refusal or a crash is kept too, so that no case is audited twice."""
        with FileLock(self.folder / f"{case}.lock"):
            if (found := self._load(str(case))) is None:
                try:
                    found = audit_case(
                        new_lab(self.bench, case, self.options.seed), self.options.guard
                    )
                except (Unsupported, Crash) as error:
                    found = error
                self._save(str(case), found)
        if isinstance(found, Audits):
            return found
        raise found

    def _load(self, name: str) -> Any:
        path = self.folder / f"{name}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def _save(self, name: str, content: object) -> None:
        (draft := self.folder / f"{name}.draft").write_bytes(pickle.dumps(content))
        draft.replace(self.folder / f"{name}.pickle")


def run_all(options: CheckOptions, show: Callable[[str], None]) -> Report:
    """Ctrl-C keeps the results so far."""
    cells, began = plan(options), time.monotonic()
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="minirl-check-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        run = stack.enter_context(closing(Run(options, cells, folder)))
        (folder / "options").write_bytes(pickle.dumps(options))
        count = min(options.workers or _cores(), len(run.groups)) - 1
        with suppress(KeyboardInterrupt), _helpers(count, folder):
            run.finish(lambda: show(run.progress(time.monotonic() - began)))
        return run.report()


@contextmanager
def _helpers(count: int, folder: Path) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", __name__, str(folder), str(os.getpid())]
    with ExitStack() as stack:
        helpers = [stack.enter_context(subprocess.Popen(command)) for _ in range(count)]
        try:
            yield
        except BaseException:
            for helper in helpers:  # whatever it started ends with it
                helper.terminate()
            raise


def _help(folder: Path, first: psutil.Process) -> None:
    """Until nothing is left to take, or the first process has gone."""
    options = pickle.loads((folder / "options").read_bytes())
    with suppress(KeyboardInterrupt), closing(Run(options, plan(options), folder)) as run:
        run.finish(lambda: None if first.is_running() else sys.exit(), wait=False)


def _group_of(cell: Cell) -> str:
    return f"{cell.rule.topic}.{cell.case}"


def _cores() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return min(cores or 1, MAX_DEFAULT_WORKERS)


def _versions(options: CheckOptions) -> dict[str, str]:
    """In the Python that hosts the adapter."""
    if theirs := options.python_versions:
        return {name: theirs[name] for name in ["python", *PACKAGES.split()] if name in theirs}
    found = {p: each.version for p in PACKAGES.split() for each in metadata.distributions(name=p)}
    return {"python": platform.python_version()} | found


def _rerun_command(options: CheckOptions, cell: Cell, is_stand_in: bool) -> str:
    words = ["minirl", "check", str(options.adapter), "-k", f"test_{cell}"]
    words += ["--quick"] if options.quick and is_stand_in else []
    for name in "seed", "evidence", "device", "model", "python", "guard":
        if (value := getattr(options, name)) != getattr(CheckOptions, name):
            words += [f"--{name}", str(value)]
    # Double quotes work in every shell, Windows' included.
    return " ".join(word if word == shlex.quote(word) else f'"{word}"' for word in words)


if __name__ == "__main__":
    _help(Path(sys.argv[1]), psutil.Process(int(sys.argv[2])))

"""One night: each job's audit, its seeds and its verdict, and the reports."""

import dataclasses
import os
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import filelock

from minirl.errors import CheckpointError, JobError, MinirlError, SettingsError
from minirl.nightly import gate, seeds
from minirl.nightly.convergence import as_smoke_test
from minirl.nightly.history import add_to_history, add_verdict, describe_break, read_history
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.machine import Machine, Stopped
from minirl.nightly.outcomes import Outcome, void
from minirl.nightly.provenance import job_fingerprint, stamp
from minirl.nightly.report import (
    NOT_RUN,
    UNFINISHED,
    add_to_step_summary,
    require_own_reports,
    write_report,
)
from minirl.system.paths import require_writable, user_path

Result = dict[str, Any]  # a job's entry in results.json


class Night:
    """It begins at once, in the background."""

    def __init__(
        self,
        jobs: Sequence[NightlyJob],
        out: Path,
        *,
        history: str | os.PathLike[str] | None = None,
        parallel: int | None = None,
        accept: bool = False,
        smoke: bool = False,
        reports: bool = True,  # or else the caller writes them
    ) -> None:
        if parallel is not None and parallel < 1:
            raise SettingsError(f"parallel must be at least 1, not {parallel}")
        seeds.require_runnable(jobs)
        self.out, self.accept = user_path(out).resolve(), accept
        self.smoke, self.reports = smoke, reports
        self.history = user_path(history or self.out / "history.jsonl")
        require_writable(self.out, is_folder=True)
        require_writable(self.history)
        read_history(self.history)  # which may be some other file
        if reports:
            require_own_reports(self.out)
        self.cleanup, self.lock = ExitStack(), Lock()
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(filelock.FileLock(self.out / ".night", timeout=0))
        except filelock.Timeout:
            raise CheckpointError(f"another night is running in {self.out}") from None

        self.results: dict[str, Result] = {
            job.name: {"verdict": "not run", "message": NOT_RUN} for job in jobs
        }
        self._report()
        if reports:
            self.cleanup.callback(add_to_step_summary, self.out)
        self.machine = Machine(parallel)
        self.commands, judges = (ThreadPoolExecutor(self.machine.parallel) for _ in range(2))
        self.cleanup.callback(self.commands.shutdown)
        self.cleanup.callback(judges.shutdown, cancel_futures=True)
        jobs = list(map(as_smoke_test, jobs)) if smoke else jobs
        self.futures = {job.name: judges.submit(self._run, job) for job in jobs}

    def result(self, name: str) -> Result:
        while not wait([self.futures[name]], timeout=0.2).done:  # Windows wakes for no Ctrl-C
            pass
        return self.futures[name].result()

    def close(self) -> None:
        """Whatever still runs is asked to save, and is then ended."""
        self.machine.stopping.set()
        self.cleanup.close()

    def _run(self, job: NightlyJob) -> Result:
        began, result = time.monotonic(), Result(job=dataclasses.asdict(job), outcomes=[])
        try:
            result["verdict"], result["message"] = self._judge(job, result)
        except Stopped:
            return self.results[job.name]
        except Exception as error:  # one job's trouble stops no other
            message = str(error) if isinstance(error, MinirlError) else traceback.format_exc()
            result["verdict"], result["message"] = "failed", message
        outcomes: list[Outcome] = result["outcomes"]
        result |= stamp(job.gpus * bool(outcomes), job.home)
        result["minutes"] = (time.monotonic() - began) / 60
        if not self.smoke:
            add_to_history(self.history, outcomes)
            add_verdict(self.history, job.name, result)
        if result["verdict"] == "failed" and not self.smoke:
            result["message"] += describe_break(read_history(self.history), job.name)
        if reused := [outcome for outcome in outcomes if outcome.reused]:
            result |= {name: getattr(reused[0], name) for name in ("date", "commit", "hardware")}
            result["reused"] = True
        with self.lock:
            result["outcomes"] = list(map(dataclasses.asdict, outcomes))
            self.results[job.name] = result
            self._report()
        return result

    def _judge(self, job: NightlyJob, result: Result) -> tuple[str, str]:
        """-> the verdict, and why. The outcomes and the figures go into `result` on the way."""
        self.machine.require_cards(job)
        path, baseline = Path(job.home, job.baseline or ""), None
        if job.baseline and self.accept:
            require_writable(path)
        if job.baseline and (path.exists() or not self.accept):  # only a baseline is replaced
            result["band"] = (baseline := gate.Baseline.read(path)).band()
        if baseline and baseline.score != job.score and not self.accept:
            raise JobError(
                f"its baseline is of another score, {baseline.score}: --accept a new one"
            )
        if job.audit is not None:
            self.commands.submit(seeds.audit, job, self.out, self.machine).result()
        train = partial(self._train, job, result["outcomes"])
        tonight, more = train(job.seeds), partial(train, job.extra_seeds)
        if job.baseline and self.accept:
            made = stamp(0, job.home)
            gate.Baseline(more(), made["date"], made["commit"], job.score).write(path)
            return "passed", f"These seeds are now the baseline, in {path}."
        if baseline is None or self.smoke:
            return "passed", ""

        found = gate.judge(baseline, tonight, more, job.tolerance, job.gated_jobs)
        verdict, lines = gate.verdict_of(found), list(map(str, found))
        lines.append(f"The baseline is from {baseline.date}, at commit {baseline.commit}.")
        if verdict == "undecided":
            needed = gate.seeds_needed(found, len(job.seeds))
            advice = f"It would take about seeds = {needed}, and a baseline accepted with as many."
            lines.insert(0, f"There are too few seeds to tell. {advice}")
        return verdict, "\n".join(lines)

    def _train(self, job: NightlyJob, done: list[Outcome], more: Sequence[int]) -> list[gate.Seed]:
        """Adds to `done`, and returns all so far. After one seed's crash, no other starts."""
        errors: list[Exception] = []

        def run(seed: int) -> Outcome | None:
            if errors:
                return None
            before = job_fingerprint(job, self.out)
            try:
                return seeds.run(job, seed, self.out, before, self.machine)
            except JobError as error:
                errors.append(JobError(f"seed {seed}: {error}"))
                return None
            finally:
                if job_fingerprint(job, self.out) != before:  # it may have run either code
                    void(job.folder(self.out, seed))

        done += filter(None, self.commands.map(run, more))
        if errors:
            raise errors[0]
        if job.threshold is not None and not self.smoke:
            _require_threshold(job, done)
        return [gate.Seed(outcome.score, outcome.curve) for outcome in done]

    def _report(self) -> None:
        if self.reports:
            is_over = all(result["verdict"] != "not run" for result in self.results.values())
            about: Result = dict(
                history=read_history(self.history), trouble=None if is_over else UNFINISHED
            )
            write_report(self.out, self.smoke, self.results, keep_earlier=False, **about)


def _require_threshold(job: NightlyJob, outcomes: Sequence[Outcome]) -> None:
    wrong = [str(outcome) for outcome in outcomes if outcome.meets(job) == job.must_miss]
    if len(wrong) / len(outcomes) > job.misses_allowed / len(job.seeds):
        verb = "reached, and should have missed," if job.must_miss else "missed"
        raise JobError("\n".join([f"{job.name} {verb} {job.threshold:g}:", *wrong]))

"""One seed or the audit of a job, in a process of its own: a command, or minirl's trainer."""

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path

import tomli_w

from minirl.audit.command import unknown_options
from minirl.errors import JobError, SettingsError
from minirl.nightly import convergence, scores
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.machine import Machine
from minirl.nightly.outcomes import Outcome, claim, steps_to
from minirl.nightly.provenance import matching, program_of, stamp
from minirl.store.checkpoint import write_text

MINIRL = sys.executable, "-P", "-m", "minirl"


def require_runnable(jobs: Sequence[NightlyJob]) -> None:
    """What only this machine can tell, before the first job starts."""
    if problems := [f"job {job.name}: {problem}" for job in jobs for problem in _problems(job)]:
        raise SettingsError(*problems)


def _problems(job: NightlyJob) -> Iterator[str]:
    for pattern in job.depends_on or ():
        if not matching(job, pattern):
            yield f"depends_on has {pattern!r}, which matches no file in {job.home}"
    if job.audit and (unknown := unknown_options(job.audit)):
        yield f"audit has {unknown[0]!r}, which is no option of `minirl audit`"
    if job.command and not program_of(job):
        yield f"command starts with {job.command[0]!r}, and there is no such program"
    if job.settings:
        with chdir(job.home):
            yield from (f"settings: {problem}" for problem in convergence.problems(job.settings))


def run(
    job: NightlyJob, seed: int, out: Path, fingerprint: str | None, machine: Machine
) -> Outcome:
    folder = job.folder(out, seed)
    if earlier := claim(job, folder, fingerprint):
        return earlier
    log = folder.with_suffix(".log")
    if job.settings:
        order = json.dumps([dataclasses.asdict(job), seed, str(out), fingerprint], default=str)
        machine.run(job, [*MINIRL[:-1], convergence.__name__, order], log)
        return Outcome.read(folder)

    folder.mkdir()
    minutes = machine.run(job, _filled_in(job, seed, folder), log)
    curve = scores.read_curve(folder, str(job.scores), job.score, job.step)
    if curve[-1][0] < job.min_steps:
        raise JobError(f"its scores end at step {curve[-1][0]:g}, before min_steps")
    outcome = Outcome(
        job=job.name,
        seed=seed,
        steps=int(curve[-1][0]),
        minutes=minutes,
        score=scores.final_score(curve),
        curve=(curve := scores.thinned(curve)),
        steps_to_threshold=steps_to(job.threshold, curve),
        fingerprint=fingerprint,
        **stamp(job.gpus, job.home),
    )
    outcome.write(folder)
    return outcome


def audit(job: NightlyJob, out: Path, machine: Machine) -> None:
    """Raises unless it passes. The audit keeps what the trainer writes out of every folder."""
    folder, options = out / job.name, list(job.audit or ())
    (folder / "audited").mkdir(parents=True, exist_ok=True)
    command = _filled_in(job, job.seeds[0], folder / "audited")
    if job.settings:
        write_text(settings := folder / "audited" / "settings.toml", tomli_w.dumps(job.settings))
        command = [*MINIRL, "train", f"--config={settings}"]
        if (env := str(job.settings["env"])).rpartition(":")[2].isidentifier() and ":" in env:
            options.append(f"--env={env}")
    (report := folder / "audit.json").unlink(missing_ok=True)
    options += [f"--json={report}", f"--html={report.with_suffix('.html')}"]
    try:
        machine.run(job, [*MINIRL, "audit", *options, "--", *command], folder / "audit.log")
    except JobError as error:
        causes = json.loads(report.read_text("utf-8")).get("causes") if report.exists() else None
        named = [f"{one['rule']}: {one['diagnosis']} ({one['where']})" for one in causes or ()]
        found = "\n".join([*named, f"See {folder / 'audit.log'}."]) if named else error
        raise JobError(f"its audit did not pass, so no seed was run. {found}") from None


def _filled_in(job: NightlyJob, seed: int, folder: Path) -> list[str]:
    words = job.command or ()
    return [word.replace("{seed}", str(seed)).replace("{out}", str(folder)) for word in words]

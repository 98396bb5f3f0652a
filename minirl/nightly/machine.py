"""Runs the jobs' commands on shared GPUs, each within its time, and leaves no process behind."""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import torch

from minirl.audit.script import tail
from minirl.errors import JobError
from minirl.nightly.jobs import NightlyJob
from minirl.testing.host import reaper

SECONDS_TO_SAVE = 20  # between SIGTERM and SIGKILL


class Stopped(Exception):
    """The night was interrupted."""


class Machine:
    def __init__(self, parallel: int | None) -> None:
        """At most `parallel` commands run at once. By default that is one for each GPU."""
        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        self.cards = visible.split(",")[:count]
        self.free, self.parallel = list(self.cards), parallel or max(1, count)
        self.changed, self.stopping = threading.Condition(), threading.Event()

    def require_cards(self, job: NightlyJob) -> None:
        if job.gpus > len(self.cards):
            raise JobError(f"it needs {job.gpus} GPU(s), and torch finds {len(self.cards)} here")

    def run(self, job: NightlyJob, command: Sequence[str], log: Path) -> float:
        """-> its minutes. Raises unless it exits with 0. No shell sees its words."""
        mark = secrets.token_hex(8)
        with self._holding(job.gpus) as cards, log.open("wb") as output:
            if self.stopping.is_set():
                raise Stopped
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(cards) or "-1", reaper.VARIABLE: mark}
            # The reaper kills all that the command has started, also if this process is killed.
            began, ender = time.monotonic(), [sys.executable, "-P", reaper.__file__, mark]
            with subprocess.Popen(ender, stdin=subprocess.PIPE, start_new_session=True):
                code = self._wait(_start(job, command, variables, output), job.max_minutes)
        if self.stopping.is_set():
            raise Stopped
        if code != 0:
            late = f"it was still running after max_minutes = {job.max_minutes:g}"
            ending = late if code is None else f"it ended with exit code {code}"
            words = tail(log.read_text(encoding="utf-8", errors="replace"))
            raise JobError(f"{ending}. {log} ends with:\n{words}")
        return (time.monotonic() - began) / 60

    def _wait(self, process: subprocess.Popen[bytes], minutes: float) -> int | None:
        """-> its exit code, or None if it had to be ended."""
        deadline, code = time.monotonic() + 60 * minutes, None
        while code is None and time.monotonic() < deadline and not self.stopping.is_set():
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(0.2)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_SAVE)
        process.kill()
        process.wait()
        if sys.platform != "win32":  # for a child that was given an environment without the mark
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        return code

    @contextmanager
    def _holding(self, count: int) -> Iterator[list[str]]:
        with self.changed:
            self.changed.wait_for(lambda: len(self.free) >= count)
            cards, self.free = self.free[:count], self.free[count:]
        try:
            yield cards
        finally:
            with self.changed:
                self.free += cards
                self.changed.notify_all()


def _start(
    job: NightlyJob, command: Sequence[str], variables: dict[str, str], output: IO[bytes]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            cwd=job.home,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a Ctrl-C reaches it only through `_wait`
        )
    except OSError as error:
        raise JobError(f"cannot run {command[0]}: {error.strerror}") from None

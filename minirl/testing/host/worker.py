"""Pytest's end of the process that hosts the adapter. It is reused until it dies or hangs."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from minirl.testing.host import reaper
from minirl.testing.host.messages import Call, Reply, pack
from minirl.testing.host.pythons import host_command
from minirl.testing.verdicts import Crash, Timeout

GRACE_SECONDS = 5


class Worker:
    """One host process."""

    def __init__(self, adapter: str, log: Path, timeout: float, host: Sequence[str] = ()) -> None:
        """`host` is a `host_command`."""
        self.log, self.timeout = log, timeout
        mark = uuid.uuid4().hex
        self.reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, mark], stdin=subprocess.PIPE
        )
        # Probes are tiny, and threads that compete for a core make them many times slower.
        environment = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **os.environ}
        environment[reaper.VARIABLE] = mark
        command = [*(host or host_command(None, log.parent)), adapter]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
            )
        # A pipe cannot be read with a timeout on Windows, so a thread does the reading.
        self.replies: queue.Queue[Reply] = queue.Queue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, call: Call) -> Reply:
        assert self.process.stdin is not None
        with suppress(OSError):  # a dead host is reported below, with its last words
            self.process.stdin.write(pack(call))
            self.process.stdin.flush()
        deadline = time.monotonic() + self.timeout
        while self.alive and time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self.replies.get(timeout=0.1)
        if self.alive:
            self.kill()
            raise Timeout(
                f"{call.name}() did not return within {self.timeout:g} s. If it is slow and not "
                "stuck, raise --max-seconds.",
                self._last_words(),
            )
        self.kill()
        code = self.process.returncode
        raise Crash(f"The process died in {call.name}() with exit code {code}.", self._last_words())

    def close(self) -> None:
        """Let the host run its exit handlers, then end whatever is left."""
        assert self.process.stdin is not None
        family = self._family()
        with suppress(OSError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self._end(family)

    def kill(self) -> None:
        self._end(self._family())

    def _family(self) -> list[psutil.Process]:
        if self.alive:
            with suppress(psutil.Error):
                host = psutil.Process(self.process.pid)
                return [host, *host.children(recursive=True)]
        return []

    def _end(self, family: list[psutil.Process]) -> None:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        if self.reaper.returncode is None:
            self.reaper.communicate()
        self.process.wait()

    def _read_replies(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                try:
                    self.replies.put(pickle.load(pipe))
                except (ImportError, AttributeError) as error:
                    message = f"The answer is no plain number or array: {error}"
                    self.replies.put(Reply("raised", (["TypeError"], message, "")))

    def _last_words(self) -> str:
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        return "\n".join(lines[-30:])

"""Runs the user's command with the recorder in it, receives its records, and ends it."""

import contextlib
import io
import json
import math
import os
import pickle
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from minirl.audit.recorder import records
from minirl.errors import SettingsError

STARTUP = Path(records.__file__).parent / "startup"
ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",  # so that the end of its output is there when it is killed
    "TORCHDYNAMO_DISABLE": "1",  # compiled code would hide its operations
    "PYTORCH_JIT": "0",
    "MPLBACKEND": "Agg",  # no windows
    "SDL_VIDEODRIVER": "dummy",
}
TAIL_LINES = 20


class Message(NamedTuple):
    process: int  # a thread counts as one
    nanoseconds: int
    record: Any


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """The script has the recorder under a name of its own."""
        is_record = module.endswith("_recorder.records")
        return getattr(records, name) if is_record else super().find_class(module, name)


class Script:
    """A context manager. On leaving it, every process of the script is dead."""

    def __init__(self, command: Sequence[str], env: str | None, seed: int) -> None:
        _refuse_isolated_python(command)
        self.command, self.env, self.seed = list(command), env, seed
        self.connections: list[Connection] = []
        self.heard_until: dict[Connection, int] = {}
        self.closing = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # A short name, since the script's sockets lie below it, and their paths are limited.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="audit-"))
            self.scratch = Path(folder).resolve()
            self.listener = stack.enter_context(Listener(backlog=128))
            accepting = threading.Thread(target=self._accept, daemon=True)
            accepting.start()
            stack.callback(self._hang_up, accepting)
            self.process = self._start()
            stack.callback(self._kill)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.cleanup.close()

    def receive(self, timeout: float, before: float = math.inf) -> Iterator[Message]:
        """At most one message from each process that has been heard only up to `before`."""
        behind = [c for c in self.connections if self.heard_until.get(c, 0) <= before]
        if not behind:  # on Windows, `wait` would return at once
            time.sleep(timeout)
        ready = wait(behind, timeout) if behind else []
        for connection in (each for each in behind if each in ready):
            try:
                data = connection.recv_bytes()
            except (EOFError, OSError):
                self.connections.remove(connection)
                continue
            message = Message(*_Unpickler(io.BytesIO(data)).load())
            self.heard_until[connection] = message.nanoseconds
            yield message

    def catch_up(self, until: int) -> Iterator[Message]:
        """All that was sent by then, such as the steps that a learner has just learned from."""
        while messages := list(self.receive(0, until)):
            yield from messages

    def skim(self) -> None:
        """From now on, record only how the weights change."""
        (self.scratch / "skim").touch()

    @property
    def exit_code(self) -> int | None:
        return self.process.poll()

    def runs_python(self) -> bool:
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("python") and sum(process.cpu_times()[:2]) > 1:
                    return True
        return False

    def tail(self) -> str:
        text = (self.scratch / "output").read_text(errors="replace")
        return "\n".join(text.strip().splitlines()[-TAIL_LINES:])

    def _start(self) -> subprocess.Popen[bytes]:
        orders = records.Orders(str(self.listener.address), str(self.scratch), self.seed, self.env)
        self.orders = json.dumps(orders._asdict())
        (self.scratch / "tmp").mkdir()
        paths = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
        ours = {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(self.scratch / "tmp")}
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **ENVIRONMENT, **ours}
        with (self.scratch / "output").open("wb") as output:
            try:
                return subprocess.Popen(
                    self.command,
                    env={**environment, records.VARIABLE: self.orders},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C must not reach handlers that save
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # on Windows
                )
            except OSError as error:
                raise SettingsError(
                    f"cannot run {self.command[0]}: {error.strerror}. After `--`, give the whole "
                    "command that trains, as in `minirl audit -- python train.py`"
                ) from None

    def _accept(self) -> None:
        while not self.closing:
            self.connections.append(self.listener.accept())

    def _hang_up(self, accepting: threading.Thread) -> None:
        self.closing = True
        with Client(self.listener.address):  # wakes the thread
            accepting.join()
        for connection in self.connections:
            connection.close()

    def _kill(self) -> None:
        """With SIGKILL, so that no `finally` runs. The loop catches children started meanwhile."""
        while processes := self._processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()
            psutil.wait_procs(processes, timeout=0.05)

    def _processes(self) -> list[psutil.Process]:
        """Its descendants, and orphans, which are known by their session or their environment."""
        found = []
        if self.process.poll() is None:
            leader = psutil.Process(self.process.pid)
            found = [leader, *leader.children(recursive=True)]
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                in_session = hasattr(os, "getsid") and os.getsid(process.pid) == self.process.pid
                is_ours = in_session or process.environ().get(records.VARIABLE) == self.orders
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def _refuse_isolated_python(command: Sequence[str]) -> None:
    """Such a Python would run the script without the recorder, and so with its files unguarded."""
    in_options = False
    for word in command:
        if in_options and re.fullmatch(r"-[bBdiOPqsuvx]*[IES][A-Za-z]*", word):
            raise SettingsError(
                f"with `{word}`, Python does not load the audit's recorder. Leave that option out"
            )
        is_python = bool(re.fullmatch(r"python[\d.]*(\.exe)?", Path(word).name))
        in_options = is_python or (in_options and word.startswith("-") and word not in ("-m", "-c"))

"""Runs the user's command, guarded and with the recorder in it, and receives its records."""

import contextlib
import io
import json
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
from rich.text import Text

from minirl.audit import supervisor
from minirl.audit.guards import guarded
from minirl.audit.recorder import records
from minirl.audit.recorder.guard import programs
from minirl.audit.recorder.guard.shadows import Shadows
from minirl.errors import MinirlError, SettingsError

STARTUP = Path(records.__file__).parent / "startup"
ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",  # so that the end of its output is there when it is killed
    "TORCHDYNAMO_DISABLE": "1",  # compiled code would hide its operations
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 has three digits, and the judges need six
    "MPLBACKEND": "Agg",  # no windows
    "SDL_VIDEODRIVER": "dummy",
}
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1" if os.name == "nt" else ""}  # Windows has no empty variable
# Other programs write to these, and libraries are loaded from them.
SCRATCH_FOLDERS = ("TMPDIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "UV_CACHE_DIR")
TAIL_BYTES, TAIL_LINES, TAIL_WIDTH = 65_536, 20, 200


class Request(NamedTuple):
    """What to run, and how."""

    command: Sequence[str]
    env: str | None = None  # as `--env`
    seed: int = 0
    gpu: bool = False
    guard: str | None = None  # by default, the best that works
    attachment: bytes = b""  # the command finds it in $TMPDIR/attachment
    plays: bool = False  # as in `records.Orders`
    terminates: bool = True  # likewise
    whole_episodes: bool = False  # whether they have their real length until the first update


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

    def __init__(self, request: Request) -> None:
        if option := programs.isolating_option(request.command):
            raise SettingsError(
                f"with `{option}`, Python does not load the audit's recorder. Leave that option out"
            )
        self.request = request
        self.exit_code: int | None = None
        self.connections: list[Connection] = []
        self.heard_until: dict[Connection, int] = {}
        self.closing = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.callback(self._hang_up)  # last, or the script would have time to react
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # Ctrl-C must not reach handlers that save
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # on Windows
            )
            stack.enter_context(self.supervisor)  # which waits for it to have cleaned up
            stack.callback(self._tell_supervisor, "")
            if (scratch := self._hear_supervisor()) is None:
                raise MinirlError("the audit's scratch folder could not be made")
            self.scratch = Path(scratch)
            address = None if os.name == "nt" else str(self.scratch / "socket")
            self.listener = stack.enter_context(Listener(address, backlog=128))
            accepting = threading.Thread(target=self._accept, daemon=True)
            accepting.start()
            stack.callback(self._stop_accepting, accepting)
            self._start()
            threading.Thread(target=self._await_exit, daemon=True).start()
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

    def tell(self, file: str, holds: bool = True) -> None:
        """One of the files of `records`."""
        if holds:
            (self.scratch / file).touch()
        else:
            (self.scratch / file).unlink(missing_ok=True)

    def runs_python(self) -> bool:
        for process in psutil.Process(self.supervisor.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("python") and sum(process.cpu_times()[:2]) > 1:
                    return True
        return False

    def output(self) -> str:
        """The end of what it printed, with the paths that the user knows."""
        with (self.scratch / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = file.read(TAIL_BYTES).decode(errors="replace")
        return text.replace(Shadows(str(self.scratch)).shadow(os.getcwd()), os.getcwd())

    def _start(self) -> None:
        request, temporary = self.request, self.scratch / "tmp"
        temporary.mkdir()
        (temporary / "attachment").write_bytes(request.attachment)
        self.tell(records.WHOLE_EPISODES_FILE, request.whole_episodes)
        launch = guarded(request.command, self.scratch, request.guard)
        self.guard = launch.guard
        address, scratch = str(self.listener.address), str(self.scratch)
        orders = records.Orders(
            address,
            scratch,
            request.seed,
            request.env,
            launch.guard,
            launch.read_only,
            request.plays,
            request.terminates,
        )
        paths = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **ENVIRONMENT}
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PWD": launch.folder}
        environment |= dict.fromkeys(SCRATCH_FOLDERS, str(temporary))
        environment |= {} if request.gpu else NO_GPU
        environment[records.VARIABLE] = json.dumps(orders._asdict())
        self._tell_supervisor(json.dumps([launch.command, launch.folder, environment]))

    def _tell_supervisor(self, line: str) -> None:
        assert self.supervisor.stdin
        with contextlib.suppress(OSError):
            self.supervisor.stdin.write(line.encode() + b"\n")

    def _hear_supervisor(self) -> Any:
        assert self.supervisor.stdout
        return json.loads(self.supervisor.stdout.readline() or "null")

    def _await_exit(self) -> None:
        with contextlib.suppress(ValueError):  # the pipe is closed, as the audit is over
            self.exit_code = self._hear_supervisor()

    def _accept(self) -> None:
        while not self.closing:
            self.connections.append(self.listener.accept())

    def _stop_accepting(self, accepting: threading.Thread) -> None:
        self.closing = True
        with Client(self.listener.address):  # wakes the thread
            accepting.join()

    def _hang_up(self) -> None:
        for connection in self.connections:
            connection.close()


def tail(output: str) -> str:
    """A few short lines, without colours, control characters or a progress bar's earlier states."""
    lines = []
    for line in output.rstrip().split("\n")[-TAIL_LINES:]:
        plain = Text.from_ansi(line.rstrip("\r").rpartition("\r")[2]).plain.expandtabs()
        printable = "".join(filter(str.isprintable, plain))
        lines.append(printable if len(printable) <= TAIL_WIDTH else f"{printable[:TAIL_WIDTH]}...")
    return "\n".join(lines).strip()

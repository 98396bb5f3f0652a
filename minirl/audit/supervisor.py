"""The script's parent, which outlives the audit to clean up: `python supervisor.py`.

It prints the name of a new scratch folder, reads a command as JSON, and prints that command's exit
code when it ends. At the next line, or when the audit dies and so closes the pipe, it kills every
process of the command and removes the folder.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "MINIRL_SUPERVISOR"  # of the environment, where it outlasts a process's parent
PR_SET_CHILD_SUBREAPER = 36
LONGEST_TMPDIR = 30  # the script's sockets lie below it, and their paths have at most 103 bytes


def run(scratch: Path, command: list[str], folder: str, environment: dict[str, str]) -> None:
    with (scratch / "output").open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment | {MARK: str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # A script's `kill 0` must not reach the supervisor.
                process_group=None if os.name == "nt" else 0,
            )
        except OSError as error:
            output.write(f"cannot run {command[0]}: {error.strerror}".encode())
            tell(127)
        else:
            threading.Thread(target=lambda: tell(process.wait()), daemon=True).start()


def tell(news: object) -> None:
    with suppress(OSError):  # the audit is gone
        os.write(sys.stdout.fileno(), json.dumps(news).encode() + b"\n")


def alive(scratch: Path) -> list[psutil.Process]:
    descendants, found = psutil.Process().children(recursive=True), []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = process in descendants or process.environ().get(MARK) == str(scratch)
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_all(scratch: Path) -> None:
    """With SIGKILL, so that no `finally` runs. The loop catches children started meanwhile."""
    while processes := alive(scratch):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)


def main() -> None:
    for name in "SIGINT", "SIGTERM", "SIGHUP":  # handled, as the script would inherit SIG_IGN
        signal.signal(getattr(signal, name, signal.SIGINT), lambda *_: None)
    if sys.platform == "linux":  # an orphan becomes its child, whatever the orphan's environment
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    is_long = os.name == "posix" and len(os.path.realpath(tempfile.gettempdir())) > LONGEST_TMPDIR
    with tempfile.TemporaryDirectory(prefix="audit-", dir="/tmp" if is_long else None) as folder:
        scratch = Path(folder).resolve() / "s"  # a guard is tried on a file beside it
        scratch.mkdir()
        try:
            tell(str(scratch))
            if order := sys.stdin.readline().strip():
                run(scratch, *json.loads(order))
                sys.stdin.readline()
        finally:
            kill_all(scratch)


if __name__ == "__main__":
    main()

"""Keeps the script from the user's files, with the best guard that this system has.

Under an overlay, the script sees the disk as it is, and the kernel keeps its changes apart. Under
any other guard it works in a copy of its folder, `recorder/guard/` redirects what Python changes
elsewhere, and the system, if it can, refuses all else.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from minirl.audit.recorder.guard import programs
from minirl.audit.recorder.guard.shadows import Shadows
from minirl.errors import SettingsError

# Best first, and as the report words them.
GUARDS = {
    "overlay": "an overlay of the disk",
    "landlock": "Landlock, in a copy of the working folder",
    "sandbox-exec": "sandbox-exec, in a copy of the working folder",
    "copy": "a copy of the working folder, with no program but Python",
}
MACOS_PROFILE = """(version 1) (allow default) (deny file-write*)
(allow file-write* (subpath (param "SCRATCH")) (subpath "/dev"))"""


class Launch(NamedTuple):
    """How to start a command under a guard."""

    guard: str
    command: list[str]
    folder: str
    read_only: list[str]  # folders that the copy only links to


def guarded(command: Sequence[str], scratch: Path, wanted: str | None) -> Launch:
    guard, prefix = _choose(scratch, wanted)
    folder, program = os.getcwd(), shutil.which(command[0])
    if program is None:
        raise SettingsError(
            f"cannot run {command[0]}: there is no such program. After `--`, give the whole "
            "command that trains, as in `minirl audit -- python train.py`"
        )
    if guard == "overlay":
        return Launch(guard, [*prefix, *command], folder, [])

    shadows = Shadows(str(scratch))
    if shadows.is_exempt(folder):
        raise SettingsError(f"the files in {folder} cannot be guarded. Run from another folder")
    if guard == "copy" and not programs.is_python(program):
        raise SettingsError(
            f"{command[0]} is not run, since it is no Python, and only the system can keep another "
            "program from your files. Give the Python command itself, as in `minirl audit -- "
            "python train.py`, or use Linux or WSL"
        )
    tools = shadows.copy_folder(folder)
    read_only = [] if guard == "copy" else tools
    for path in read_only:  # for a launcher that calls .venv/bin/python
        os.symlink(path, shadows.shadow(path))
    words = [_in_copy(word, shadows) for word in [program, *command[1:]]]
    return Launch(guard, [*prefix, *words], shadows.shadow(folder), read_only)


def _choose(scratch: Path, wanted: str | None) -> tuple[str, list[str]]:
    problem = "it belongs to another system"
    for guard, prefix in _prefixes(scratch):
        if wanted in (None, guard) and not (problem := _try(prefix, scratch) if prefix else ""):
            return guard, prefix
    raise SettingsError(
        f"the guard `{wanted}` does not work here: {problem}. Leave that option out"
    )


def _prefixes(scratch: Path) -> Iterator[tuple[str, list[str]]]:
    """Each is a command that sets its guard up, and then runs the words that follow it."""
    python, here = [sys.executable, "-E", "-P"], Path(__file__).parent  # without the recorder
    if sys.platform == "linux":
        overlay = [*python, str(here / "overlay.py"), str(scratch)]
        if os.getuid() == 0:  # in a user namespace, root could not read other users' files
            yield "overlay", ["unshare", "--mount", *overlay]
        oneself = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
        yield "overlay", ["unshare", "--map-root-user", "--mount", *overlay, *oneself]
        yield "landlock", [*python, str(here / "landlocked.py"), str(scratch)]
    if sys.platform == "darwin":
        yield "sandbox-exec", ["sandbox-exec", "-D", f"SCRATCH={scratch}", "-p", MACOS_PROFILE]
    yield "copy", []


def _try(prefix: list[str], scratch: Path) -> str:
    """What is wrong with a guard, if it does not let one write through and stop another."""
    outside, inside = scratch.parent / "canary", scratch / "canary"
    writes = ["sh", "-c", 'echo > "$0"; echo > "$1"', str(outside), str(inside)]
    try:
        done = subprocess.run([*prefix, *writes], capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"{prefix[0]}: {error.strerror}"
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2] or f"{prefix[0]} failed"
    return "" if inside.exists() and not outside.exists() else "it did not keep a write apart"


def _in_copy(word: str, shadows: Shadows) -> str:
    """A word that names a file names its copy, or else the real one, wherever the script runs."""
    if not os.path.isfile(word):
        return word
    path = shadows.resolve(word, follow=False)
    if not os.path.exists(shadows.shadow(path)):
        return path
    return shadows.shadow(path) if os.path.isabs(word) else word

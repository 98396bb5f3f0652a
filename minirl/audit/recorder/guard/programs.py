"""Which programs load the recorder. With no guard from the system, no other may start."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from ..records import VARIABLE

# Python's audit events, each with the places of the program, its words and its environment.
STARTS = {"subprocess.Popen": (0, 1, 3), "os.exec": (0, 1, 2), "os.posix_spawn": (0, 1, 2)}
STARTS["os.spawn"] = 1, 2, 3
SHELLS = {"os.system", "os.startfile"}
STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")


def _is_interpreter(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?(\.exe)?", os.path.basename(word)))


def isolating_option(command: Sequence[str]) -> str | None:
    """The option, if there is one, with which a Python in the command ignores PYTHONPATH."""
    in_options = False
    for before, word in zip(["", *command], command):
        if in_options and re.fullmatch(r"-[bBdiOPqRsuvx]*[IES][A-Za-z]*", word):
            return word
        is_option = (word.startswith("-") and word not in ("-m", "-c")) or before in ("-W", "-X")
        in_options = _is_interpreter(word) or (in_options and is_option)
    return None


def is_python(program: str) -> bool:
    """Or a script of Python's, such as torchrun."""
    if _is_interpreter(program):
        return True
    with open(program, "rb") as file:
        first, mark, line = file.readline(500).decode(errors="replace").partition("#!")
    words = line.split() if mark and not first else []
    return any(map(_is_interpreter, words[:2])) and not isolating_option(words)


def _refuse_foreign_programs(event: str, args: tuple[Any, ...]) -> None:
    """With the error that a library expects of a program which it can do without."""
    if event in STARTS:
        program, words, environment = (args[place] for place in STARTS[event])
        words = shlex.split(words, posix=False) if isinstance(words, str) else words  # on Windows
        words = [os.fsdecode(word).strip('"') for word in words]
        found = shutil.which(os.fsdecode(program or words[0]))
        environment = os.environ if environment is None else environment
        has_recorder = VARIABLE in environment and STARTUP in environment.get("PYTHONPATH", "")
        if found and is_python(found) and has_recorder and not isolating_option(words):
            return
    elif event in SHELLS:
        words = [os.fsdecode(args[0])]
    else:
        return
    raise PermissionError(
        f"minirl audit cannot keep `{' '.join(words)[:60]}` from your files on this system. "
        "Leave it out for the audit, or use Linux or WSL"
    )


def install() -> None:
    sys.addaudithook(_refuse_foreign_programs)

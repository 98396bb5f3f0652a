"""What a result came from: the code, the libraries, the day and the machine."""

import glob
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from minirl.nightly.jobs import OF_A_COMMAND, OF_THE_TRAINER, NightlyJob
from minirl.store.folder import VERSIONS
from minirl.store.runfiles import names_code
from minirl.testing.suites import suite_path
from minirl.version import VERSION

PACKAGE = Path(__file__).parents[1]
OPTIONAL = "ale-py", "pettingzoo", "stable-baselines3", "sb3-contrib"
VENV = "pyvenv.cfg"
NAMING_FILES = "algorithm", "env", "eval_env", "encoder", "model", "start_from"
LIST_VERSIONS = """
import importlib.metadata, sys
packages = importlib.metadata.distributions()
print(sys.version, sorted(f"{each.metadata['Name']} {each.version}" for each in packages))
"""


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[
        :16
    ]


@cache
def code_fingerprint() -> str:
    """Of minirl, its suites and its libraries' versions. Each job adds its own definition."""
    versions = dict(VERSIONS)
    for name in OPTIONAL:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    sources = {
        f"{root.name}/{path.relative_to(root).as_posix()}": digest(path.read_bytes().hex())
        for root in (PACKAGE, suite_path("nightly"), suite_path("conformance"))
        for path in root.rglob("*")
        if path.suffix in (".py", ".toml", ".txt") and path.name != "jobs.toml"
    }
    return digest([versions, sources])


def job_fingerprint(job: NightlyJob, out: Path) -> str | None:
    """Of all that a seed's outcome depends on. None where that cannot be known."""
    fields = "command", "settings", "threshold", "gpus", *OF_A_COMMAND, *OF_THE_TRAINER
    parts = [code_fingerprint(), {name: getattr(job, name) for name in fields}]
    named = [str(job.settings[name]) for name in NAMING_FILES if name in job.settings]
    own = [name for name in named if names_code(name) and not name.startswith("minirl.")]
    is_all_minirl = job.settings and not own and "start_from" not in job.settings
    if job.depends_on is None and not is_all_minirl:
        return None
    program = program_of(job) if job.command else sys.executable
    if job.depends_on is not None:
        words = [word.rpartition("=")[2] for word in (*(job.command or ())[1:], *named)]
        mentioned = [Path(job.home, re.sub(r"\.py:\w+$", ".py", word)) for word in words]
        files = {file for file in files_under(Path(job.home), out) if file.suffix == ".py"}
        files |= {*filter(os.path.isfile, [*mentioned, Path(program or "")])}
        files |= {file for pattern in job.depends_on for file in matching(job, pattern, out)}
        parts.append({_relative(file, job.home): _file_digest(file) for file in files})
    versions = _versions_around(program)
    return digest([*parts, versions]) if versions else None


def program_of(job: NightlyJob) -> str | None:
    name = (job.command or [""])[0]
    return shutil.which(os.path.join(job.home, name) if os.path.dirname(name) else name)


def matching(job: NightlyJob, pattern: str, out: Path | None = None) -> list[Path]:
    """The files that match, and all in the folders that do."""
    paths = (Path(job.home, name) for name in glob.glob(pattern, root_dir=job.home, recursive=True))
    return [
        file for path in paths for file in (files_under(path, out) if path.is_dir() else [path])
    ]


def files_under(top: Path, out: Path | None) -> Iterator[Path]:
    """Through links too, but not in hidden folders, virtual environments or the night's own."""
    seen = {top.resolve(), out}
    for folder, inner, names in os.walk(top, followlinks=True):
        yield from filter(Path.is_file, (Path(folder, name) for name in names))
        for name in list(inner):
            path = Path(folder, name).resolve()
            if name.startswith((".", "__pycache__")) or path in seen or (path / VENV).exists():
                inner.remove(name)
            seen.add(path)


def _relative(file: Path, home: str) -> str:
    """Without the drives, since Windows has no relative path from one to another."""
    return os.path.relpath(*(os.path.splitdrive(os.path.abspath(path))[1] for path in (file, home)))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _versions_around(program: str | None) -> str | None:
    """Python's and every package's, if the program is a Python or was installed by one."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        python = Path(program or "")
        if not python.name.startswith("python"):
            with python.open("rb") as file:
                python = Path(os.fsdecode(file.readline(500).removeprefix(b"#!").strip()))
        if python.name.startswith("python") and python.is_absolute():
            return subprocess.check_output([python, "-c", LIST_VERSIONS], text=True, timeout=120)
    return None


def commit(home: str) -> str:
    """Of the jobs' own repository. A wheel has only a version, whichever one it lies in."""
    if Path(home).is_relative_to(PACKAGE):
        return f"version {VERSION}"
    with suppress(OSError, subprocess.CalledProcessError):
        command = "git", "describe", "--always", "--dirty", "--exclude=*"
        described = subprocess.check_output(command, cwd=home, stderr=subprocess.DEVNULL, text=True)
        return described.strip()
    return "unknown"


def hardware(gpus: int) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # Linux leaves the processor's name out of `platform`
        described = Path("/proc/cpuinfo").read_text().split("model name")[1]
        processor = described.splitlines()[0].partition(":")[2].strip()
    cards = f", {gpus} x {torch.cuda.get_device_name()}" if gpus else ""
    return f"{os.cpu_count()} cores of {processor}{cards}"


def stamp(gpus: int, home: str) -> dict[str, Any]:
    return {"date": date.today().isoformat(), "commit": commit(home), "hardware": hardware(gpus)}

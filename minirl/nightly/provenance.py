"""What a result came from: the code, the libraries, the day and the machine."""

import hashlib
import json
import os
import platform
import subprocess
from contextlib import suppress
from datetime import date
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from minirl.store.folder import VERSIONS
from minirl.testing.suites import suite_path
from minirl.version import VERSION

PACKAGE = Path(__file__).parents[1]
OPTIONAL = "ale-py", "pettingzoo", "stable-baselines3", "sb3-contrib"


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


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


@cache
def commit() -> str:
    """An installed wheel has only a version, whatever repository it lies in."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = "git", "describe", "--always", "--dirty", "--exclude=*"
            return subprocess.check_output(command, cwd=PACKAGE, text=True).strip()
    return f"version {VERSION}"


def hardware(gpus: int) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # Linux leaves the processor's name out of `platform`
        described = Path("/proc/cpuinfo").read_text().split("model name")[1]
        processor = described.splitlines()[0].partition(":")[2].strip()
    cards = f", {gpus} x {torch.cuda.get_device_name()}" if gpus else ""
    return f"{os.cpu_count()} cores of {processor}{cards}"


def stamp(gpus: int) -> dict[str, Any]:
    return {"date": date.today().isoformat(), "commit": commit(), "hardware": hardware(gpus)}

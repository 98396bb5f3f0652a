"""Refusing a size at once, instead of running out of memory later."""

from pathlib import Path

import psutil

from minirl.errors import SettingsError

PROCESS_BYTES = 150_000_000  # about the least that a process takes once it has imported torch


def require_memory(needed: float, what: str, fix: str) -> None:
    if needed > (available := available_memory()):
        raise SettingsError(
            f"{what} would need {needed / 1e9:,.1f} GB of memory, "
            f"and {available / 1e9:,.1f} GB are available: {fix}"
        )


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    try:  # a container may be allowed less than its host has
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return available

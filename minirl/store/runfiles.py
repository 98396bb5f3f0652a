"""Reading the text files of a run: settings and metrics. This needs no torch."""

import ast
import json
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirl.core.schedules import parse_schedule
from minirl.errors import CheckpointError, SettingsError

SETTINGS, METRICS, HISTORY = "settings.toml", "metrics.jsonl", "history.jsonl"
PYTHON = "python:"  # before a value that is stored as a Python literal
ADDRESS = " at 0x[0-9a-fA-F]+"

# The settings that an older run's record lacks, with the values that it was trained with.
ADDED_SETTINGS: dict[str, Any] = {
    "channel_axis": "none",
    "info_keys": [],
    "eval_greedy": True,
    "eval_max_steps": 200_000,
    "keep_checkpoints": "none",
    "compile": False,
    "average_steps": "none",
}


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML file as any editor saves it: UTF-8 or UTF-16, with or without a BOM, LF or CRLF."""
    try:
        raw = path.read_bytes()
        settings = tomllib.loads(path.read_text(json.detect_encoding(raw)))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SettingsError(f"{path} is not UTF-8 (line {line}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and a path with backslashes single ones: 'C:\\runs'"
        raise SettingsError(f"{path} is not valid TOML: {error}. {hint}") from None
    settings.pop("versions", None)  # a record, not a setting
    return {name.replace("-", "_"): value for name, value in settings.items()}


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, spelt so that those which mean the same are equal."""

    def respell(value: Any) -> Any:
        if isinstance(value, dict):  # an env's arguments, in which objects are known by their type
            return {
                k: re.sub(ADDRESS, "", x) if isinstance(x, str) else x for k, x in value.items()
            }
        with suppress(SettingsError):
            return str(parse_schedule(value)) if str(value).startswith("linear:") else value
        return value

    return {name: respell(value) for name, value in {**ADDED_SETTINGS, **settings}.items()}


def read_metrics(folder: Path) -> list[dict[str, float]]:
    try:
        return read_lines(folder / METRICS, "steps")
    except OSError:
        raise CheckpointError(f"{folder} is not a run folder: it has no {METRICS}") from None


def read_lines(path: Path, key: str) -> list[dict[str, Any]]:
    """The JSON objects in it that have this key."""
    lines = []
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        with suppress(json.JSONDecodeError):  # a run that was killed may leave half a line
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and key in line]


def store_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An env's arguments for TOML, which would turn a tuple into a list and has no None."""

    def survives(value: Any) -> bool:
        if type(value) is str:
            return value != "none" and not value.startswith(PYTHON)
        return (
            all(map(survives, value)) if type(value) is list else type(value) in (bool, int, float)
        )

    return {key: x if survives(x) else f"{PYTHON}{x!r}" for key, x in kwargs.items()}


def restore_kwargs(stored: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `store_kwargs`, with the `given` arguments on top."""
    left = {key: value for key, value in table(stored).items() if key not in given}
    return {key: restore_kwarg(key, value) for key, value in left.items()} | dict(given)


def restore_kwarg(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(PYTHON)):
        return None if value == "none" else value
    try:
        return ast.literal_eval(value.removeprefix(PYTHON))
    except (ValueError, SyntaxError):
        raise SettingsError(
            f"the env's argument {name} was {value.removeprefix(PYTHON)}, which cannot be read "
            f"back: give it again, as --env-kwargs {name}=... or from Python"
        ) from None


def table(env_kwargs: Any) -> dict[str, Any]:
    if not isinstance(env_kwargs, Mapping):
        raise SettingsError("env_kwargs must be a table, as in env_kwargs = { size = 8 }")
    return dict(env_kwargs)


def names_code(reference: str) -> bool:
    """Whether following the reference would import something. A registered id does not."""
    return ":" in reference or reference.endswith(".py")


def bare_name(reference: Any) -> str:
    """A reference without its file or module, which may have moved."""
    return str(reference).rpartition(":")[2]

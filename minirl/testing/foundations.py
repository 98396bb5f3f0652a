"""Which checks each check rests on, as foundations.toml declares it."""

import tomllib
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@cache
def rests_on(check: str) -> tuple[str, ...]:
    """Its own line counts before a wildcard's. A check without a line rests on nothing."""
    lines = TABLE["checks"]
    key = next((key for key in [check, *lines] if key in lines and fnmatchcase(check, key)), "")
    return tuple(name for name in dict.fromkeys(_expand(lines.get(key, ""))) if name != check)


def beneath(check: str, stops_at: Callable[[str], bool] = lambda _: False) -> set[str]:
    """The check, what it rests on, what those rest on, and so on."""
    found, frontier = {check}, [check]
    while frontier:
        new = {name for name in rests_on(frontier.pop()) if not stops_at(name)} - found
        found |= new
        frontier += new
    return found


def _expand(line: str) -> list[str]:
    groups = TABLE["groups"]
    return [
        name
        for word in line.split()
        for name in (_expand(groups[word]) if word in groups else [word])
    ]

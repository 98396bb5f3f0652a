"""Which jobs a night runs, and about how long each takes."""

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

MINUTES = tomllib.loads(Path(__file__).with_name("minutes.toml").read_text(encoding="utf-8"))


def profile_of(item):
    mark = item.get_closest_marker("profile")
    return (mark.args[0], mark.kwargs.get("gpus", 0)) if mark else ("cpu", 0)


def whose_turn_it_is(items, night):
    """Those that run every night, and those of one turn."""
    turns = {item: mark.args[0] for item in items if (mark := item.get_closest_marker("turn"))}
    names = sorted(set(turns.values()))
    return [i for i in items if i not in turns or turns[i] == names[night.toordinal() % len(names)]]


def expected_minutes(name):
    plain = name.removeprefix("test_").replace("[", " ").removesuffix("]")
    return next((x for pattern, x in MINUTES.items() if fnmatchcase(plain, pattern)), None)


def listing(items):
    minutes = {item.nodeid: expected_minutes(item.name) for item in items}
    lines = [f"{name:<88} {'?' if x is None else x:>4} min" for name, x in minutes.items()]
    hours = sum(filter(None, minutes.values())) / 60
    return "\n".join([*lines, f"{len(items)} jobs, about {hours:.1f} hours. Times are estimates."])

"""Looks at the variables of the script that steps an env. They are hints, which the judges test."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from . import journal
from .records import Site

REWARD = re.compile(r"(?!.*(ep|total|sum|running|best|av|mean|list))(r|r_.|.*_r|.*rew.*)", re.I)
LIBRARIES = {"gym", "gymnasium", "torch", "runpy", "threading", __package__}
DEPTH = 4


def callers() -> list[FrameType]:
    """The script's own frames, from the innermost."""
    found: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(found) < DEPTH:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            found.append(frame)
        frame = frame.f_back
    return found


def site() -> Site | None:
    return next(map(journal.site_of, callers()), None)


def rewards(frames: list[FrameType], place: int) -> dict[str, float]:
    """Those that are named as a reward is. Of an array, the env at that place has one element."""
    found = {}
    for frame in frames:
        for name in _named_as_rewards(frame.f_code):
            value = frame.f_locals.get(name)
            if isinstance(value, (int, float)) or hasattr(value, "dtype"):
                with suppress(Exception):  # it is not a few numbers
                    numbers = np.asarray(value, float).ravel()
                    found[name] = float(numbers[place % len(numbers)])
    return found


@cache
def _named_as_rewards(code: CodeType) -> list[str]:
    return list(filter(REWARD.fullmatch, {*code.co_varnames, *code.co_cellvars, *code.co_names}))


def may_count(length: int, limit: float) -> bool:
    """Whether the script has the env's limit in it, and a variable with this episode's length."""
    frames = callers()
    things = [x for frame in frames for x in (*frame.f_locals.values(), *frame.f_globals.values())]
    numbers = {x for frame in frames for x in frame.f_code.co_consts if type(x) in (int, float)}
    counts = set()
    for _ in range(3):  # as deep as `self.args.steps`
        counts |= {thing for thing in things if type(thing) in (int, float)}
        things = [part for thing in things for part in _parts(thing)]
    return bool({length, length + 1} & counts and {limit - 1, limit} & (numbers | counts))


def _parts(thing: Any) -> list[Any]:
    if callable(thing) or type(thing) is type(sys) or hasattr(type(thing), "unwrapped"):
        return []
    with suppress(Exception):  # it has none
        if hasattr(type(thing), "tolist"):
            return list(thing.reshape(-1)[:1].tolist())
        if type(thing) is list:
            return thing[:1]
        return list((thing if type(thing) is dict else vars(thing)).values())[:200]
    return []

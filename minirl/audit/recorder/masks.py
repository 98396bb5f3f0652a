"""Whether an env has action masks, where it offers them, and the scripted ones."""

from __future__ import annotations

import inspect
import random
import re
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

METHOD = re.compile(r"(get_)?((valid_|legal_)?actions?_)masks?")
INFO_KEY = "action_mask"
FORBIDDEN_CHANCE = 0.3


def methods(env: Any) -> list[str]:
    kind = type(env)
    return [name for name in filter(METHOD.fullmatch, dir(kind)) if callable(getattr(kind, name))]


@cache
def is_in_source(env_class: type, key: str) -> bool:
    """Whether the env may put that key into its info. Without running it, only that can tell."""
    for kind in env_class.__mro__:
        with suppress(OSError, TypeError):
            is_own = kind.__module__ not in ("builtins", "typing", "gym.core", "gymnasium.core")
            if is_own and re.search(f"[\"']{key}[\"']|{key}=", inspect.getsource(kind)):
                return True
    return False


def draw(sizes: tuple[int, ...], chance: random.Random) -> NDArray[Any]:
    """[actions]: whether each is legal. Each part of an action keeps at least one choice."""
    legal = []
    for size in sizes:
        kept = chance.randrange(size)
        legal += [action == kept or chance.random() > FORBIDDEN_CHANCE for action in range(size)]
    return np.array(legal)

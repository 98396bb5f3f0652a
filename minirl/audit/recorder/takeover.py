"""Finds the envs that the script makes, and hands each to the scripted env.

Nothing here wraps the building of a class: some libraries read the frame below a class's body.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType
from typing import Any

from . import journal
from .imports import after_import

LIBRARIES = sys.prefix, sys.base_prefix, "<frozen"  # how the names of their files start


def take_over(env: Any) -> None:
    from .env import ScriptedEnv  # it needs numpy, which the script has imported by now

    ScriptedEnv.replace(env)


def _take_over_made_envs(registration: Any) -> None:
    make, make_vec = registration.make, getattr(registration, "make_vec", None)

    @functools.wraps(make)
    def scripted_make(*args: Any, **kwargs: Any) -> Any:
        env = make(*args, **kwargs)
        take_over(env)
        return env

    def scripted_make_vec(
        id: Any, num_envs: int = 1, vectorization_mode: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A native vector env has no single envs to take over, so those are made in its place."""
        assert make_vec is not None
        if getattr(vectorization_mode, "value", vectorization_mode) not in ("sync", "async"):
            vectorization_mode = "sync"
        if not hasattr(registration, "VectorizeMode"):  # before 1.0, it does not call `make`
            kwargs["wrappers"] = [_taken_over, *(kwargs.get("wrappers") or ())]
        return make_vec(id, num_envs, vectorization_mode, *args, **kwargs)

    registration.make = scripted_make
    if make_vec:
        registration.make_vec = scripted_make_vec


def _taken_over(env: Any) -> Any:
    take_over(env)
    return env


class _Named:
    """The class or factory of `--env`, written as NAME, module:NAME or file.py:NAME.

    It may be defined in the script itself, which is never imported. So a class is caught as its
    body ends, and a factory as it returns.
    """

    def __init__(self, spec: str) -> None:
        self.where, _, self.name = spec.rpartition(":" if ":" in spec else ".")
        if self.where.endswith(".py"):
            self.where = journal.SHADOWS.original(os.path.abspath(self.where))

    def is_home(self, namespace: dict[str, Any]) -> bool:
        file = journal.SHADOWS.original(os.path.abspath(namespace.get("__file__", "")))
        stem, module = os.path.splitext(os.path.basename(file))[0], namespace.get("__name__", "")
        return self.where in ("", file, stem) or f"{module}.".startswith(f"{self.where}.")

    def on_call(self, frame: FrameType, event: str, value: Any) -> Any:
        if frame.f_code.co_name != self.name or not self.is_home(frame.f_globals):
            return None
        if event == "return" and _is_class_body(frame.f_code):
            may_be_namesake = not self.where and frame.f_code.co_filename.startswith(LIBRARIES)
            frame.f_locals["__minirl_env__"] = _Claim(may_be_namesake)
        elif event == "return" and hasattr(value, "step"):
            take_over(value)
        return self.on_call

    def on_import(self, module: Any) -> None:
        """A factory may have been made under another name, as PettingZoo's are."""
        make = getattr(module, self.name, None)
        if isinstance(make, FunctionType) and make.__code__.co_name != self.name:
            setattr(module, self.name, lambda *args, **kwargs: _taken_over(make(*args, **kwargs)))


class _Claim:
    """Put into a class's body, it scripts the instances once the class's bases are known."""

    def __init__(self, may_be_namesake: bool) -> None:
        self.may_be_namesake = may_be_namesake  # as torch's `Match` is of a game's

    def __set_name__(self, cls: Any, name: str) -> None:
        delattr(cls, name)
        if not self.may_be_namesake or (hasattr(cls, "reset") and hasattr(cls, "step")):
            cls.__new__ = staticmethod(_new_scripted_env)


def _new_scripted_env(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    from .env import INTERFACE, ScriptedEnv

    if lacks := [name for name in ("reset", "step") if not hasattr(cls, name)]:
        journal.refuse(f"`{cls.__name__}` has no `{'` and no `'.join(lacks)}`", INTERFACE)
    env = object.__new__(cls)
    ScriptedEnv(env)
    return env


def _is_class_body(code: CodeType) -> bool:
    return not code.co_flags & CO_OPTIMIZED


def _note_games(code: CodeType) -> None:
    """Classes in this code that `--env` could name."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if _is_class_body(inner) and {"reset", "step"} <= set(inner.co_names):
                journal.remark("game", inner.co_name)
            _note_games(inner)


def _search_own_code(event: str, arguments: tuple[Any, ...]) -> None:
    code = arguments[0] if event == "exec" else None
    if isinstance(code, CodeType) and not code.co_filename.startswith(LIBRARIES):
        _note_games(code)


def install(named: str | None) -> None:
    if named is None:
        sys.addaudithook(_search_own_code)
        for gym in ("gym", "gymnasium"):
            after_import(f"{gym}.envs.registration", _take_over_made_envs)
        return
    finder = _Named(named)
    after_import(finder.where, finder.on_import)
    threading.settrace(finder.on_call)
    sys.settrace(finder.on_call)

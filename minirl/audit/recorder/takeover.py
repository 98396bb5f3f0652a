"""Finds the envs that the script makes, and hands each to the scripted env."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import threading
from types import FrameType, FunctionType
from typing import Any

from . import journal
from .imports import after_import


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

    It may be defined in the script itself, which is never imported. So a class is caught as it is
    built, and a factory as it returns.
    """

    def __init__(self, spec: str) -> None:
        self.where, _, self.name = spec.rpartition(":" if ":" in spec else ".")
        if self.where.endswith(".py"):
            self.where = journal.SHADOWS.original(os.path.abspath(self.where))
        self.build_class = builtins.__build_class__

    def is_home(self, namespace: dict[str, Any]) -> bool:
        file = journal.SHADOWS.original(os.path.abspath(namespace.get("__file__", "")))
        stem, module = os.path.splitext(os.path.basename(file))[0], namespace.get("__name__", "")
        return self.where in ("", file, stem) or f"{module}.".startswith(f"{self.where}.")

    def on_class(self, body: Any, name: str, /, *bases: Any, **kwargs: Any) -> Any:
        built = self.build_class(body, name, *bases, **kwargs)
        if name == self.name and self.is_home(body.__globals__):
            built.__new__ = _new_scripted_env
        return built

    def on_call(self, frame: FrameType, event: str, value: Any) -> Any:
        if frame.f_code.co_name != self.name or not self.is_home(frame.f_globals):
            return None
        if event == "return" and hasattr(value, "step"):
            take_over(value)
        return self.on_call

    def on_import(self, module: Any) -> None:
        """A factory may have been made under another name, as PettingZoo's are."""
        make = getattr(module, self.name, None)
        if isinstance(make, FunctionType) and make.__code__.co_name != self.name:
            setattr(module, self.name, lambda *args, **kwargs: _taken_over(make(*args, **kwargs)))


def _new_scripted_env(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    from .env import INTERFACE, ScriptedEnv

    if lacks := [name for name in ("reset", "step") if not hasattr(cls, name)]:
        journal.refuse(f"`{cls.__name__}` has no `{'` and no `'.join(lacks)}`", INTERFACE)
    env = object.__new__(cls)
    ScriptedEnv(env)
    return env


def _note_games(build_class: Any, body: Any, name: str, /, *bases: Any, **kwargs: Any) -> Any:
    """Classes of the script's own that `--env` could name."""
    built = build_class(body, name, *bases, **kwargs)
    is_own = not body.__code__.co_filename.startswith((sys.prefix, sys.base_prefix, "<frozen"))
    if is_own and {"reset", "step"} <= getattr(built, "__dict__", {}).keys():
        journal.remark("game", name)
    return built


def install(named: str | None) -> None:
    if named is None:
        builtins.__build_class__ = functools.partial(_note_games, builtins.__build_class__)
        for gym in ("gym", "gymnasium"):
            after_import(f"{gym}.envs.registration", _take_over_made_envs)
        return
    finder = _Named(named)
    after_import(finder.where, finder.on_import)
    builtins.__build_class__ = finder.on_class
    threading.settrace(finder.on_call)
    sys.settrace(finder.on_call)

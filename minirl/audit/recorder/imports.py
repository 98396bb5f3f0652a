"""Runs a function just after a module is imported, without importing it any earlier."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.patches or name in self.searching:
            return None
        self.searching.add(name)  # so that the other finders answer
        try:
            spec = util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.patches[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patches: list[Patch]) -> None:
        self.loader, self.patches = loader, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        for patch in self.patches:
            patch(module)


_FINDER = _Finder()


def after_import(name: str, patch: Patch) -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if name in sys.modules:
        patch(sys.modules[name])
    _FINDER.patches.setdefault(name, []).append(patch)

"""Importing what the user names as `module:name` or `file.py:name`, and sending it on."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from minirl.errors import SettingsError
from minirl.system.paths import user_path


def import_module(name: str) -> ModuleType:
    """Import a module by its name, from the working directory too, or a file by its path."""
    if name.endswith(".py"):
        return _import_file(user_path(name).resolve())
    if not name or name.startswith(".") or set(name) & set("/\\"):
        raise SettingsError(f"{name!r} is not a module's name. A file's has to end in .py")
    _search_too(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SettingsError(f"cannot import {name!r}: {error}. Is it installed?") from None


def import_object(reference: str) -> Any:
    where, _, name = reference.rpartition(":")  # the last colon: a Windows path holds one too
    if not where or not name.isidentifier():
        raise SettingsError(f"{reference!r} must have the form module:name or file.py:name")
    module = import_module(where)
    if not hasattr(module, name):
        raise SettingsError(f"{where} defines nothing called {name!r}")
    return getattr(module, name)


def reference_to(thing: Any) -> str:
    """How to name `thing` in a record of the settings. A lambda's name cannot be imported."""
    if isinstance(thing, str):
        return thing
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}:{named.__qualname__}"


def fingerprint(kind: type) -> str:
    """A digest of a class's code, and of the functions and classes of its own file that it uses."""
    parts: list[object] = []
    pending: list[Any] = [kind]
    for thing in pending:  # which grows
        found: list[Any]
        if isinstance(thing, CodeType):
            constants = [x for x in thing.co_consts if not isinstance(x, CodeType)]
            parts += [thing.co_code, thing.co_names, constants]
            found = [x for x in thing.co_consts if isinstance(x, CodeType)]
        elif isinstance(thing, type):
            parts.append([base.__name__ for base in thing.__bases__])
            members = [member for _, member in sorted(vars(thing).items())]
            found = [*thing.__bases__, *(getattr(member, "func", member) for member in members)]
        else:
            found = [thing.__code__, *map(thing.__globals__.get, thing.__code__.co_names)]
        for other in found:
            is_code = inspect.isfunction(other) or isinstance(other, type)
            is_own = is_code and other.__module__ == kind.__module__
            if (is_own or isinstance(other, CodeType)) and other not in pending:
                pending.append(other)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def pickled(thing: Any) -> bytes:
    """`thing` for another process, with any code that that process could not import."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(thing)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle sends a cached function by name, and PettingZoo's tutorial caches the spaces."""

    def reducer_override(self, thing: Any) -> Any:
        # Not only in __main__: an actor passes on to its env workers what it was sent itself.
        if isinstance(thing, functools._lru_cache_wrapper) and not _importable(thing.__module__):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        if isinstance(thing, functools.cached_property):  # before Python 3.12, it holds a lock
            return functools.cached_property, (thing.func,), {"attrname": thing.attrname}
        return super().reducer_override(thing)


def _importable(module: str) -> bool:
    sent_whole = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return module in sys.modules and module not in sent_whole


def _cached(function: Any, parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SettingsError(f"there is no file {path}")
    # The name depends on the content, so an edited file is read again and no module is shadowed.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"{path.stem.replace('.', '_')}_{digest}"
    if name not in sys.modules:
        _search_too(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # other processes cannot import that name
    return sys.modules[name]


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

"""Sends the script's file functions to the shadows, where no overlay does so."""

from __future__ import annotations

import builtins
import functools
import genericpath
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ..imports import after_import
from ..journal import SHADOWS

PREFIXES = {os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix)}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These write from native code, where the copy stops only a relative path. Each has a module, a
# name in it, and the place and the name of its argument.
NATIVE_WRITERS = [
    ("torch", "_C.PyTorchFileWriter", 0, ""),
    ("torch", "_C.ScriptModule.save", 1, "filename"),
    ("torch", "jit.load", 0, "f"),  # which must find what was saved
    ("torch", "autograd.profiler.profile.export_chrome_trace", 1, "path"),
    ("torch", "distributed.FileStore.__init__", 1, "file_name"),
    ("safetensors._safetensors_rust", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("cv2", "VideoWriter", 0, "filename"),
    ("h5py", "File.__init__", 1, "name"),
    ("pyarrow", "OSFile", 0, "path"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.dataset", "write_dataset", 1, "base_dir"),
    ("pygame.image", "save", 1, "file"),
]
_state = threading.local()


class Redirected:
    """Stands for a function whose first argument is a path, and calls `handler` in its place.

    It is not a function itself, because pathlib up to 3.10 would bind one as a method.
    """

    def __init__(self, real: Any, handler: Callable[..., Any], keyword: str = "path") -> None:
        self.real, self.handler, self.keyword = real, handler, keyword
        self.__name__ = real.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args and self.keyword in kwargs:
            args = (kwargs.pop(self.keyword),)
        is_path = not args or (isinstance(args[0], (str, bytes, os.PathLike)) and args[0] != "")
        if not is_path or getattr(_state, "inside", False):
            return self.real(*args, **kwargs)
        _state.inside = True
        try:
            return self.handler(self.real, *args, **kwargs)
        except OSError as error:
            if error.filename and args:
                error.filename = os.fspath(args[0])  # the script's own name for it
            raise
        finally:
            _state.inside = False


def _resolve(path: Any, follow: bool = True, dir_fd: int | None = None) -> str:
    folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    return SHADOWS.resolve(os.path.join(folder, os.fsdecode(path)), follow)


def _open(real: Any, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener") or len(args) == 6:  # an opener calls `os.open`, maybe on another path
        _state.inside = False
        return real(path, mode, *args, **kwargs)
    where = _resolve(path)
    where = (
        SHADOWS.writing(where, "w" not in mode) if {*mode} & {*"wax+"} else SHADOWS.reading(where)
    )
    file = real(where, mode, *args, **kwargs)
    raw = getattr(file, "buffer", file)
    getattr(raw, "raw", raw).name = os.fspath(path)
    return file


def _os_open(real: Any, path: Any, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> Any:
    where = _resolve(path, dir_fd=dir_fd)
    if flags & WRITE_FLAGS:
        return real(SHADOWS.writing(where), flags, mode)
    return real(SHADOWS.reading(where), flags, mode)


def _through(place: Callable[[str], str], follow: bool = True) -> Callable[..., Any]:
    """A handler that calls the real function on `place(path)`."""

    def handler(real: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        where = _resolve(path, kwargs.get("follow_symlinks", follow), dir_fd)
        return real(place(where), *args, **kwargs)

    return handler


def _reading(follow: bool = True) -> Callable[..., Any]:
    """Importing torch looks at many thousands of paths in Python's own folders."""
    through = _through(SHADOWS.reading, follow)

    def handler(real: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.path.join(os.fsdecode(args[0]), "") if args else ""
        for prefix in PREFIXES:
            if path.startswith(prefix) and ".." not in path and SHADOWS.is_untouched(prefix):
                return real(*args, **kwargs)
        return through(real, *args, **kwargs)

    return handler


def _chdir(real: Any, path: Any) -> None:
    """Into a copy, so that native code's relative paths stay harmless."""
    folder = _resolve(path)
    if not os.path.isdir(SHADOWS.reading(folder)):
        real(SHADOWS.reading(folder))  # for its error
    SHADOWS.copy_folder(folder)
    real(SHADOWS.writing(folder))


def _remove(real: Any, path: Any, dir_fd: int | None = None) -> None:
    SHADOWS.remove(_resolve(path, False, dir_fd), folder=real.__name__ == "rmdir")


def _rename(real: Any, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    SHADOWS.rename(_resolve(src, False, src_dir_fd), _resolve(dst, False, dst_dir_fd))


def _link(real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    real(SHADOWS.writing(_resolve(src)), SHADOWS.creating(_resolve(dst, False)))


def _symlink(real: Any, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
    link = SHADOWS.creating(_resolve(dst, False, dir_fd))
    real(SHADOWS.link_to(os.fsdecode(src)), link, *args, **kwargs)


class _Entry:
    """An `os.DirEntry`, under the path that the script asked for."""

    def __init__(self, entry: os.DirEntry[str], folder: Any) -> None:
        self.entry = entry
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Scan:
    def __init__(self, real: Any, path: Any = ".") -> None:
        self.entries = iter([_Entry(e, os.fspath(path)) for e in SHADOWS.entries(_resolve(path))])

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __enter__(self) -> _Scan:
        return self

    def close(self, *error: Any) -> None:
        """The folder has been read whole."""

    __exit__ = close


def _listdir(real: Any, path: Any = ".") -> list[Any]:
    return [entry.name for entry in _Scan(real, path)]


def _connect(real: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    name, mark, query = os.fsdecode(database).partition("?")
    scheme = "file:" if name.startswith("file:") else ""
    if ":memory:" not in name and "mode=memory" not in query:
        name = scheme + SHADOWS.writing(_resolve(name[len(scheme) :]))
    return real(name + mark + query, *args, **kwargs)


HANDLERS: dict[str, Callable[..., Any]] = {
    "stat access listxattr getxattr": _reading(),
    "lstat readlink": _reading(follow=False),
    "chdir": _chdir,
    "chmod chown utime truncate setxattr removexattr": _through(SHADOWS.writing),
    "mkdir mkfifo": _through(SHADOWS.creating, follow=False),
    "remove unlink rmdir": _remove,
    "rename replace": _rename,
    "link": _link,
    "symlink": _symlink,
    "open": _os_open,
    "scandir": _Scan,
    "listdir": _listdir,
}
CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate"}  # Python's audit events


def _refuse_other_writes(event: str, args: tuple[Any, ...]) -> None:
    """The last defence, against a route that is not redirected, such as `io.FileIO`."""
    writes = event in CHANGES or (event == "open" and args[2] & WRITE_FLAGS)
    if not writes or isinstance(args[0], int) or getattr(_state, "inside", False):
        return
    if event == "open" and sys._getframe(1).f_code is _open.__code__:
        return  # with an opener, which is judged by what it calls
    for path in args[: 2 if event == "os.rename" else 1]:
        if not SHADOWS.is_exempt(os.path.abspath(os.fsdecode(path))):
            raise PermissionError(f"minirl audit cannot redirect this change to {path}")


def _redirect(owner: Any, name: str, handler: Callable[..., Any], keyword: str = "path") -> None:
    if hasattr(owner, name):
        real = getattr(owner, name)
        setattr(owner, name, Redirected(real, handler, keyword))
        if real in os.supports_follow_symlinks:  # shutil asks
            os.supports_follow_symlinks.add(getattr(owner, name))


def _redirect_native(dotted: str, place: int, keyword: str, module: Any) -> None:
    *owners, name = dotted.split(".")
    with suppress(AttributeError):  # of another version
        owner = functools.reduce(getattr, owners, module)
        real = getattr(owner, name)

        @functools.wraps(real)
        def writer(*args: Any, **kwargs: Any) -> Any:
            given, words = [*args], {a for a in (*args, *kwargs.values()) if isinstance(a, str)}
            place_of = SHADOWS.reading if words & {"r", "rb"} else SHADOWS.writing
            redirected = Redirected(_unchanged, _through(place_of))
            if keyword in kwargs:
                kwargs[keyword] = redirected(kwargs[keyword])
            elif place < len(given):
                given[place] = redirected(given[place])
            return real(*given, **kwargs)

        setattr(owner, name, writer)


def _unchanged(path_or_file: Any) -> Any:
    return path_or_file


class _BeyondTheCopy:
    """Finds a module that the copy lacks, as after `sys.path.append("..")`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        folders = [SHADOWS.original(os.path.abspath(folder)) for folder in path or sys.path]
        return PathFinder.find_spec(name, folders)


def _shadow_with_folder(real: Any, path: Any) -> str:
    shadow = SHADOWS.shadow(_resolve(path))
    os.makedirs(os.path.dirname(shadow), exist_ok=True)
    return shadow


def _redirect_filelock(module: Any) -> None:
    real, shadow_of = module.BaseFileLock.__init__, Redirected(os.fspath, _shadow_with_folder)

    @functools.wraps(real)
    def initialize(self: Any, lock_file: Any, *args: Any, **kwargs: Any) -> None:
        real(self, shadow_of(lock_file), *args, **kwargs)

    module.BaseFileLock.__init__ = initialize


def install() -> None:
    for names, handler in HANDLERS.items():
        for name in names.split():
            _redirect(os, name, handler, "src" if handler in (_rename, _link, _symlink) else "path")
    for owner in (builtins, io):
        _redirect(owner, "open", _open, "file")
    if sys.platform == "win32":  # its native shortcuts would go past the shadows
        for name in ("exists", "isdir", "isfile", "islink", "lexists"):
            setattr(os.path, name, getattr(genericpath, name, getattr(os.path, name)))
        vars(importlib.import_module("_winapi")).pop("CopyFile2", None)
        after_import("filelock", _redirect_filelock)
    for module, *writer in NATIVE_WRITERS:
        after_import(module, functools.partial(_redirect_native, *writer))  # type: ignore[arg-type]
    after_import(
        "sqlite3.dbapi2", lambda module: _redirect(module, "connect", _connect, "database")
    )
    sys.meta_path.append(_BeyondTheCopy)
    sys.addaudithook(_refuse_other_writes)
    if not SHADOWS.is_exempt(os.getcwd()):  # its parent has started it in a real folder
        os.chdir(os.getcwd())

"""A copy-on-write view of the disk: changes go to a scratch folder, and reads see them there.

A path's *shadow* is its place in that folder. Deleting a real file only leaves a mark that hides
it. Shadows and marks are on disk, so all of the script's processes share one view.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import PurePath

# Devices and kernel files are not the user's data, and cannot be copied.
SYSTEM = ("/dev/", "/proc/", "/sys/", "\\\\.\\")
MAX_LINKS = 40
# A copy of a folder has this many entries at most, and files above SMALL up to BUDGET in all.
MAX_ENTRIES, SMALL, BUDGET = 10_000, 2**18, 2**28


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Shadows:
    """Its methods take paths from `resolve`, and need the file functions to be the real ones."""

    def __init__(self, scratch: str, read_only: Sequence[str] = ()) -> None:
        """`read_only` are folders that are left to the system's guard."""
        self.exempt = (*(folder + os.sep for folder in (scratch, *read_only)), *SYSTEM)
        self.shadows, self.marks = os.path.join(scratch, "files"), os.path.join(scratch, "hidden")

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """The absolute path, through the links of this view. `follow` is for the last part."""
        path = os.path.join(os.getcwd(), path)
        if path.startswith(SYSTEM):
            return path
        path = self.original(path)  # `getcwd` and `scandir` give shadows
        folder, name = os.path.split(path.rstrip(os.sep) or path)
        if not name:
            return path
        path = os.path.normpath(os.path.join(self.resolve(folder, True, links), name))
        may_be_link = follow and (os.path.islink(path) or os.path.islink(self.shadow(path)))
        if may_be_link and os.path.islink(self.reading(path)):
            if links > MAX_LINKS:
                raise _error(errno.ELOOP, path)
            target = os.path.join(os.path.dirname(path), os.readlink(self.reading(path)))
            return self.resolve(target, True, links + 1)
        return path

    def is_untouched(self, folder: str) -> bool:
        """Whether nothing was written below it."""
        return self.is_exempt(folder) or not os.access(self.shadow(folder), os.F_OK)

    def is_exempt(self, path: str) -> bool:
        return (path + os.sep).startswith(self.exempt)

    def shadow(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        folder = os.path.join(self.shadows, drive.upper().encode().hex()) if drive else self.shadows
        return path if self.is_exempt(path) else folder + rest

    def original(self, path: str) -> str:
        """On Windows, each drive has a folder of its own among the shadows."""
        if not (path + os.sep).startswith(self.shadows + os.sep):
            return path
        rest = path[len(self.shadows) + 1 :]
        drive, _, rest = rest.partition(os.sep) if os.name == "nt" else ("", "", rest)
        return bytes.fromhex(drive).decode() + os.sep + rest

    def reading(self, path: str) -> str:
        """Where the path's content is."""
        shadow = self.shadow(path)
        if self._is_hidden(path):
            return shadow
        only_a_holder = os.path.isdir(shadow) and os.path.isdir(path)
        return shadow if os.path.lexists(shadow) and not only_a_holder else path

    def writing(self, path: str, keep: bool = True) -> str:
        """Where to change the path. With `keep`, its content is copied there first."""
        source, shadow = self.reading(path), self.shadow(path)
        if self.is_exempt(path) or _is_special(source):
            return source
        if not os.path.isdir(self.reading(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        if source != shadow and keep and os.path.islink(source):
            os.symlink(self.link_to(os.readlink(source)), shadow)
        elif source != shadow and os.path.isdir(source) and not os.path.islink(source):
            os.makedirs(shadow, exist_ok=True)
        elif source != shadow and keep and os.path.lexists(source):
            import shutil  # not before the file functions are replaced

            shutil.copy2(source, shadow)
        return shadow

    def link_to(self, target: str) -> str:
        """A link must not lead native code from the shadows to a real file."""
        return self.shadow(self.resolve(target)) if os.path.isabs(target) else target

    def copy_folder(self, folder: str) -> list[str]:
        """Gives shadows to its files and to what its links lead to, the nearest first.

        Native code sees only those. Returns the tools' own folders, which are left out.
        """
        if os.path.isdir(done := self._mark(folder) + "-copied"):
            return []
        os.makedirs(done, exist_ok=True)
        queue, seen, copied, tools, budget = [folder], {folder}, set(), [], BUDGET
        for path in itertools.islice(queue, MAX_ENTRIES):
            if path != folder and _is_tool(path):
                tools.append(path)
                continue
            with suppress(OSError):  # what cannot be read is left out
                source, further = self.reading(path), []
                size = os.lstat(source).st_size
                if self.is_exempt(path) or size > max(SMALL, budget):
                    continue
                budget -= size
                self.writing(path)
                if os.path.islink(source):
                    further = [self.resolve(path)]
                elif os.path.isdir(source):
                    further = [os.path.join(path, entry.name) for entry in self.entries(path)]
                queue += [other for other in further if other not in seen]
                seen.update(further)
                copied.add(path)
        # What is whole hides its original, which must not come back when `rm` removes the copy.
        partial = {str(parent) for path in seen - copied for parent in PurePath(path).parents}
        whole = copied - partial
        for path in whole:
            if os.path.dirname(path) not in whole:
                self._hide(path)
        return tools

    def creating(self, path: str) -> str:
        if os.path.lexists(self.reading(path)):
            raise _error(errno.EEXIST, path)
        return self.writing(path)

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in os.scandir(self.reading(folder))}
        if not self.is_exempt(folder):
            found = {n: e for n, e in found.items() if not self._is_hidden(os.path.join(folder, n))}
            if os.path.isdir(self.shadow(folder)):
                found.update((entry.name, entry) for entry in os.scandir(self.shadow(folder)))
        return list(found.values())

    def remove(self, path: str, folder: bool) -> None:
        is_folder = stat.S_ISDIR(os.lstat(self.reading(path)).st_mode)
        if is_folder != folder:
            raise _error(errno.EISDIR if is_folder else errno.ENOTDIR, path)
        if folder and self.entries(path):
            raise _error(errno.ENOTEMPTY, path)
        if os.path.lexists(self.shadow(path)):
            (os.rmdir if folder else os.remove)(self.shadow(path))
        self._hide(path)

    def rename(self, source: str, target: str) -> None:
        os.lstat(self.reading(source))
        if source != target:
            self._copy_tree(source)
            os.replace(self.shadow(source), self.writing(target, keep=False))
            self._hide(source)
            self._hide(target)

    def _copy_tree(self, path: str) -> None:
        shadow = self.writing(path)
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            for entry in self.entries(path):
                self._copy_tree(os.path.join(path, entry.name))

    def _mark(self, path: str) -> str:
        return os.path.join(self.marks, sha256(os.fsencode(path)).hexdigest())

    def _hide(self, path: str) -> None:
        if os.path.lexists(path) and not self.is_exempt(path):
            os.makedirs(self._mark(path), exist_ok=True)

    def _is_hidden(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return os.path.isdir(self._mark(path)) or (folder != path and self._is_hidden(folder))


def _is_tool(path: str) -> bool:
    """Git's folder, or a Python environment."""
    has_python = any(os.path.exists(os.path.join(path, n)) for n in ("pyvenv.cfg", "conda-meta"))
    return not os.path.islink(path) and (has_python or os.path.basename(path) == ".git")


def _is_special(path: str) -> bool:
    """A pipe or a socket."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))

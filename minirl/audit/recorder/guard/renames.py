"""An overlay refuses to rename a folder of the real disk, or to move a file to another overlay.

It gives the error of a move between disks. Programs such as `mv` then copy, and so does this.
"""

from __future__ import annotations

import errno
import functools
import os
from typing import Any


def _rename(real: Any, src: Any, dst: Any, **folders: Any) -> None:
    try:
        real(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
        _move(src, dst)


def _move(src: Any, dst: Any) -> None:
    import shutil  # not at every Python's start

    is_folder = os.path.isdir(src) and not os.path.islink(src)
    if os.path.lexists(dst):
        (os.rmdir if is_folder else os.remove)(dst)
    if is_folder:
        shutil.copytree(src, dst, symlinks=True)
        shutil.rmtree(src)
    else:
        shutil.copy2(src, dst, follow_symlinks=False)
        os.remove(src)


def install() -> None:
    # No plain functions, which pathlib up to 3.10 would bind as methods.
    os.rename = functools.partial(_rename, os.rename)
    os.replace = functools.partial(_rename, os.replace)

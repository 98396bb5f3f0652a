"""The paths that a user gives: reading them, and finding out early that one cannot be written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minirl.errors import MinirlError, SettingsError


def user_path(path: str | os.PathLike[str]) -> Path:
    """No shell expands the `~` in `--out=~/runs`, in a file or in Python."""
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"a path is needed, not {path!r}")
    return Path(os.path.expanduser(path))


def require_writable(path: Path, is_folder: bool = False) -> None:
    """Leaves no trace, so a missing folder is tried by the nearest one that exists."""
    try:
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if nearest == path and path.is_dir() != is_folder:
            wanted, found = ("folder", "file") if is_folder else ("file", "folder")
            raise SettingsError(
                f"{path} is a {found}, and a {wanted} is needed: choose another path"
            )
        if nearest == path and not is_folder:
            path.open("ab").close()
        else:
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}. Choose another path") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the file's folder, and words a failure such as a full disk."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MinirlError(f"cannot write {path}: {error.strerror}") from None

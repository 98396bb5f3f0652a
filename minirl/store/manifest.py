"""The list of the files that minirl has written in a run folder. It deletes no others."""

from collections.abc import Iterable
from pathlib import Path

from minirl.store.checkpoint import PARTIAL

MANIFEST = ".written"


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / MANIFEST

    def add(self, paths: Iterable[Path]) -> None:
        """Before they are written, so that a kill leaves no file unaccounted for."""
        with open(self.path, "a", encoding="utf-8") as file:
            file.writelines(f"{self._name(path)}\n" for path in paths)

    def own(self, paths: Iterable[Path]) -> list[Path]:
        names = set(self._names())
        return [path for path in paths if self._name(path).removesuffix(PARTIAL) in names]

    def delete(self, paths: Iterable[Path]) -> None:
        """Those of them that minirl wrote."""
        deleted = self.own(paths)
        for path in deleted:
            path.unlink(missing_ok=True)
        self.forget(deleted)

    def forget(self, paths: Iterable[Path]) -> None:
        if gone := set(map(self._name, paths)):
            left = "".join(f"{name}\n" for name in self._names() if name not in gone)
            self.path.write_text(left, encoding="utf-8")

    def _names(self) -> list[str]:
        return self.path.read_text("utf-8", "replace").splitlines() if self.path.exists() else []

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

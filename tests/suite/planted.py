"""Planted faults: small text patches, applied to a temporary copy of SB3 or of minirl.

Each table in faults/*.toml is one fault. It has `file`, `old` and `new`, and under `caught` the
cells that must fail, each with the diagnosis it must get. `ci = true` puts it in the CI sample.
"""

import importlib.util
import os
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from minirl.testing.bench import Bench
from minirl.testing.checks import all_checks, run


@dataclass(frozen=True)
class Planted:
    name: str
    file: str  # from the package's name on
    old: str  # is replaced wherever it occurs
    new: str
    caught: dict[str, str]  # "check[case]" -> diagnosis
    ci: bool = False

    def __str__(self):
        return self.name

    @property
    def package(self):
        return self.file.partition("/")[0]

    @property
    def site(self):
        """The folder in which the real package lies."""
        return Path(importlib.util.find_spec(self.package).origin).parents[1]

    def patched_source(self):
        source = (self.site / self.file).read_text(encoding="utf-8")
        assert self.old in source, f"{self.file} no longer holds the text that {self} replaces"
        return source.replace(self.old, self.new)

    def plant(self, folder):
        """Copy the package into `folder`, with the fault. Put that folder on PYTHONPATH."""
        shutil.copytree(self.site / self.package, folder / self.package)
        (folder / self.file).write_text(self.patched_source(), encoding="utf-8")
        return folder

    def results(self, folder, seed=0):
        """{cell: Result} of the cells that should catch the fault."""
        path = [str(self.plant(folder / "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        bench = Bench("reference" if self.package == "minirl" else "sb3", folder, "cpu", 300)
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
            try:
                return {cell: run(*CELLS[cell], bench, seed) for cell in self.caught}
            finally:
                bench.close()


CELLS = {f"{check.name}[{case}]": (check, case) for check in all_checks() for case in check.cases}
FAULTS = [
    Planted(name, **table)
    for path in sorted(Path(__file__).with_name("faults").glob("*.toml"))
    for name, table in tomllib.loads(path.read_text(encoding="utf-8")).items()
]

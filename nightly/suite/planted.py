"""Planted faults: small text patches, applied to a temporary copy of SB3 or of minirl.

Each table in faults/*.toml is one fault. It has `file`, `old` and `new`, and under `caught` the
cells that must fail, each with the diagnosis it must get. `ci = true` puts it in the CI sample.
`also_true` has the names that other cells may give it. They are model-labelled.
"""

import importlib.util
import os
import shutil
import tomllib
from collections.abc import Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from minirl.testing.checks import all_checks, run
from minirl.testing.host.bench import Bench
from minirl.testing.known import read_known, reason_for
from minirl.testing.verdicts import BAD

SB3_RELEASE = "2.9.2"  # whose source the patches quote. The adapter takes older ones too.


@dataclass(frozen=True)
class Patch:
    name: str
    file: str  # from the package's name on
    old: str  # is replaced wherever it occurs
    new: str

    def __str__(self):
        return self.name

    @property
    def package(self):
        return self.file.partition("/")[0]

    @property
    def adapter(self):
        return "reference" if self.package == "minirl" else "sb3"

    @property
    def site(self):
        """The folder in which the real package lies."""
        return Path(importlib.util.find_spec(self.package).origin).parents[1]

    def patched_source(self):
        source = (self.site / self.file).read_text(encoding="utf-8")
        fix = "update the patch" if self.package == "minirl" else f"install SB3 {SB3_RELEASE}"
        assert self.old in source, f"{self.file} lacks the text that {self} replaces: {fix}"
        return source.replace(self.old, self.new)

    def plant(self, folder):
        """Copy the package into `folder`, with the fault. Put that folder on PYTHONPATH."""
        shutil.copytree(self.site / self.package, folder / self.package)
        (folder / self.file).write_text(self.patched_source(), encoding="utf-8")
        return folder

    @contextmanager
    def bench(self, folder):
        path = [str(self.plant(folder / "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        with (
            mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)),
            closing(Bench(self.adapter, folder, "cpu", 300)) as bench,
        ):
            yield bench

    def cells(self, cases):
        """Those of these cases, without any that SB3 itself fails. Likely ones come first."""
        cells = [
            (check, case)
            for check, case in CELLS.values()
            if str(case) in cases
            if self.package == "minirl" or not reason_for(SB3_KNOWN, check.name, str(case))
        ]
        cells.sort(key=lambda cell: (cases.index(str(cell[1])), cell[1] not in cell[0].quick))
        return cells

    def column(self, folder, cases, also=(), seed=0):
        """The Results of these cases' quick cells, and `also` of those named."""
        quick = [(check, case) for check, case in self.cells(cases) if case in check.quick]
        cells = [cell for name, cell in CELLS.items() if name in also or cell in quick]
        with self.bench(folder) as bench:
            return [run(check, case, bench, seed) for check, case in cells]

    def first_failure(self, folder, cases, seed=0, skip=()):
        """The first Result that would fail a run of these cases, or None."""
        skipped = [CELLS[name] for name in skip]
        cells = [cell for cell in self.cells(cases) if cell not in skipped]
        with self.bench(folder) as bench:
            results = (run(check, case, bench, seed) for check, case in cells)
            failure = next((result for result in results if result.verdict in BAD), None)
        if failure:
            self.rule_out_false_alarm(folder, failure.cell, seed)
        return failure

    def rule_out_false_alarm(self, folder, cell, seed=0):
        """A cell that fails without the fault too has caught nothing."""
        (folder := folder / "control").mkdir()
        with closing(Bench(self.adapter, folder, "cpu", 300)) as bench:
            result = run(*CELLS[cell], bench, seed)
        assert result.verdict not in BAD, f"{cell} fails on {self.adapter} without {self} too"


@dataclass(frozen=True)
class Planted(Patch):
    caught: dict[str, str]  # "check[case]" -> diagnosis
    ci: bool = False
    also_true: Sequence[str] = ()  # other diagnoses that describe it rightly

    @property
    def case(self):
        return str(CELLS[next(iter(self.caught))][1])

    def results(self, folder, seed=0):
        """{cell: Result} of the cells that should catch the fault."""
        with self.bench(folder) as bench:
            return {cell: run(*CELLS[cell], bench, seed) for cell in self.caught}


@dataclass(frozen=True)
class Blind(Patch):
    """Written without sight of the checks, so it names none."""

    what: str
    cases: list[str]  # that reach the patched code
    report: str | None = None  # of a bug like it


@dataclass(frozen=True)
class Reported(Patch):
    """A bug from a public report, which the suite once missed or misnamed."""

    report: str
    cell: str  # that has the rule which it breaks

    def result(self, folder, seed=0):
        with self.bench(folder) as bench:
            return run(*CELLS[self.cell], bench, seed)


def read(kind, *paths):
    tables = [tomllib.loads(path.read_text(encoding="utf-8")) for path in sorted(paths)]
    return [kind(name, **table) for each in tables for name, table in each.items()]


HERE = Path(__file__).parent
CELLS = {f"{check.name}[{case}]": (check, case) for check in all_checks() for case in check.cases}
FAULTS = read(Planted, *HERE.glob("faults/*.toml"))
BLIND_FAULTS = read(Blind, *HERE.glob("blind_faults/*.toml"))
REPORTED_FAULTS = read(Reported, HERE / "reported.toml")
SB3_KNOWN = read_known(HERE / "sb3_known.txt")

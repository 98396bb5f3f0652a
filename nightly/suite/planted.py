"""Planted faults: small text patches, applied to a temporary copy of SB3 or of minirl.

Each table in faults/*.toml is one fault. It has `file`, `old` and `new`, and may have `more` such
pairs. Under `caught` are the checks that must fail, and under `audited` the rules that the audit
must fail, each with its diagnosis. `ci = true` puts it in the CI sample. `also_true` has the names
that other cells may give it. They are model-labelled.
"""

import importlib.util
import os
import shutil
import tomllib
from collections.abc import Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from minirl.rules.known import read_known
from minirl.rules.result import BAD
from minirl.testing import checks
from minirl.testing.cells import plan
from minirl.testing.options import CheckOptions
from minirl.testing.run import Run

SB3_RELEASE = "2.9.2"  # whose source the patches quote. The adapter takes older ones too.


@dataclass(frozen=True)
class Patch:
    name: str
    file: str  # from the package's name on
    old: str  # is replaced wherever it occurs
    new: str
    more: Sequence[Sequence[str]] = field(default=(), kw_only=True)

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
        for old, new in (self.old, self.new), *self.more:
            assert old in source, f"{self.file} lacks the text that {self} replaces: {fix}"
            source = source.replace(old, new)
        return source

    def plant(self, folder):
        """Copy the package into `folder`, with the fault. Put that folder on PYTHONPATH."""
        shutil.copytree(self.site / self.package, folder / self.package)
        (folder / self.file).write_text(self.patched_source(), encoding="utf-8")
        return folder

    @contextmanager
    def run(self, folder, cells, evidence="auto"):
        """Of these cells, on the copy with the fault."""
        path = [str(self.plant(folder / "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        with (
            mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)),
            new_run(self.adapter, folder, cells, evidence) as run,
        ):
            yield run

    def cells(self, cases, among):
        """Those of these cases, without any that SB3 itself fails."""
        return [
            cell
            for case in cases
            for cell in among.values()
            if str(cell.case) == case
            if self.package == "minirl" or not any(k.covers(cell.rule.name, case) for k in KNOWN)
        ]

    def column(self, folder, case, also=()):
        """The report on a case's quick cells, and `also` on those named."""
        cells = {str(cell): cell for cell in self.cells([case], QUICK_CELLS)}
        cells |= {name: CELLS[name] for name in also}
        with self.run(folder, [cells[name] for name in CELLS if name in cells]) as run:
            run.finish()
            return run.report()

    def first_failure(self, folder, cases):
        """The first Result that would fail a nightly run of these cases, or None."""
        cells = self.cells(cases, CELLS)
        with self.run(folder, cells, "both") as run:
            failure = next((r for r in map(run.result, cells) if is_wrong(r)), None)
        if failure:
            self.rule_out_false_alarm(folder, failure.cell)
        return failure

    def rule_out_false_alarm(self, folder, cell):
        """A cell that fails without the fault too has caught nothing."""
        with new_run(self.adapter, folder / "control", [CELLS[cell]], "both") as run:
            result = run.result(CELLS[cell])
        assert not is_wrong(result), f"{cell} fails on {self.adapter} without {self} too"


@dataclass(frozen=True)
class Planted(Patch):
    caught: dict[str, str] = field(default_factory=dict)  # "check[case]" -> diagnosis
    audited: dict[str, str] = field(default_factory=dict)  # "rule[case]" -> the audit's diagnosis
    ci: bool = False
    also_true: Sequence[str] = ()  # other diagnoses that describe it rightly

    @property
    def expected(self):
        return self.caught | self.audited

    @property
    def own_cells(self):
        probed = [f"{check.rule}[{case}]" for check, case in map(CHECKS.get, self.caught)]
        return [*probed, *self.audited]

    def results(self, folder):
        """A Result for each key of `expected`."""
        with self.run(folder, [CELLS[name] for name in self.audited]) as run:
            probed = {name: checks.run(*CHECKS[name], run.bench, seed=0) for name in self.caught}
            return probed | {name: run.result(CELLS[name]) for name in self.audited}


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

    def result(self, folder):
        with self.run(folder, [CELLS[self.cell]]) as run:
            return run.result(CELLS[self.cell])


def new_run(adapter, folder, cells, evidence):
    return closing(Run(CheckOptions(adapter=adapter, evidence=evidence), cells, folder / "run"))


def is_wrong(result):
    return result.verdict in BAD or result.is_obstacle


def read(kind, *paths):
    tables = [tomllib.loads(path.read_text(encoding="utf-8")) for path in sorted(paths)]
    return [kind(name, **table) for each in tables for name, table in each.items()]


HERE = Path(__file__).parent
CHECKS = {f"{c.name}[{case}]": (c, case) for c in checks.all_checks() for case in c.cases}
CELLS = {str(cell): cell for cell in plan(CheckOptions())}
QUICK_CELLS = {str(cell): cell for cell in plan(CheckOptions(quick=True))}
FAULTS = read(Planted, *HERE.glob("faults/*.toml"))
BLIND_FAULTS = read(Blind, *HERE.glob("blind_faults/*.toml"))
REPORTED_FAULTS = read(Reported, HERE / "reported.toml")
KNOWN = read_known(HERE / "sb3_known.txt")

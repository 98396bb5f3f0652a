"""The checks in pytest: `check_tests`, and the options of `pytest conformance`."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from minirl.errors import SettingsError
from minirl.rules.options import FLAGS, FORMATS, ReportFiles
from minirl.rules.outcomes import end_test, require_whole_run
from minirl.rules.report import Report
from minirl.testing.cells import Cell, plan
from minirl.testing.options import ADAPTER_HELP, CHECK_FLAGS, CheckOptions
from minirl.testing.run import Run

PREFIX = "minirl_"  # of the options' names, apart from pytest's own
given: dict[str, Any] = {}  # on pytest's command line


def check_tests(adapter: str | Path = "reference", **options: Any) -> type:
    """`test_check = check_tests("my_adapter.py")` is one test for each rule and case.

    `options` are those of `minirl check`, such as `quick=True`, and `select` for `-k`. One test
    fails for each cause.
    """
    outputs = ReportFiles(options, inputs=[str(adapter)])
    taken = {each.name for each in fields(CheckOptions) if each.init} - {"adapter", "workers"}
    if unknown := options.keys() - taken:
        raise SettingsError(
            f"check_tests takes no `{min(unknown)}`, only {', '.join(sorted({*taken, *FORMATS}))}"
        )
    settings = CheckOptions(adapter=adapter, **options)

    class Tests:
        __test__ = True

        @pytest.fixture(scope="session")
        @staticmethod
        def run(
            request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
        ) -> Iterator[Run]:
            items: list[Any] = [i for i in request.session.items if getattr(i, "cls", 0) is Tests]
            folder = tmp_path_factory.getbasetemp()
            if hasattr(request.config, "workerinput"):  # xdist's workers share the one above
                folder = folder.parent
            folder /= f"check-{hashlib.sha256(items[0].nodeid.encode()).hexdigest()[:8]}"
            with suppress(FileExistsError):  # only the first worker to get here
                folder.mkdir()
                outputs.void()
            cells = [item.callspec.params["cell"] for item in items]
            order = {str(cell): position for position, cell in enumerate(planned)}
            with closing(Run(settings, sorted(cells, key=lambda c: order[str(c)]), folder)) as run:
                yield run

    planned = plan(settings)
    for rule, cells in groupby(planned, lambda cell: cell.rule):
        test = _test_of(list(cells), outputs)
        vars(test)[rule.topic] = True  # `-k` matches a function's attributes
        setattr(Tests, f"test_{rule.name}", test)
    return Tests


def _test_of(cells: Sequence[Cell], outputs: ReportFiles) -> Callable[..., None]:
    # With xdist's `--dist loadgroup`, no worker then waits for another's audit of a case.
    grouped = [
        pytest.param(c, id=str(c.case), marks=pytest.mark.xdist_group(str(c.case))) for c in cells
    ]

    @pytest.mark.parametrize("cell", grouped)
    def test(self: object, cell: Cell, run: Run) -> None:
        result, is_last = run.result(cell), cell is run.cells[-1]
        report = Report("", [result] if result else [])
        if report.problems or is_last:  # whether a failure is a cause depends on all the others
            run.finish()
            outputs.write(report := run.report())
        if is_last:
            require_whole_run(report)
        if result is None:
            pytest.skip("the adapter cannot be loaded")
        end_test(report, next(other for other in report.results if other.cell == result.cell))

    return test


def pytest_addoption(parser: pytest.Parser) -> None:
    """Pytest has its own -k and --junitxml, and the pytest-html plugin owns --html."""
    flags = {flag: spec for flag, spec in (FLAGS | CHECK_FLAGS).items() if flag != "-k"}
    flags |= {"--adapter": dict(help=ADAPTER_HELP), "--json": dict(metavar="FILE")}
    flags |= {"--html-report": dict(metavar="FILE")}
    for flag, spec in flags.items():
        name = flag[2:].removesuffix("-report").replace("-", "_")
        parser.getgroup("conformance").addoption(flag, dest=PREFIX + name, default=None, **spec)


def pytest_configure(config: pytest.Config) -> None:
    given.clear()
    for name, value in vars(config.option).items():
        if name.startswith(PREFIX) and value is not None:
            given[name.removeprefix(PREFIX)] = value
    if not (config.option.collectonly or hasattr(config, "workerinput")):
        try:
            ReportFiles(dict(given), inputs=[given.get("adapter")]).void()
        except SettingsError as error:
            raise pytest.UsageError(str(error)) from None

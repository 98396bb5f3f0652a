"""The pytest plugin: `-p minirl.testing.plugin`. It touches only tests made by `@check`."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict

import pytest

from minirl.testing.checks import Check, run
from minirl.testing.collector import PROPERTY, Collector
from minirl.testing.host.bench import Bench, BrokenAdapter
from minirl.testing.known import Known, reason_for
from minirl.testing.options import OPTIONS, Options
from minirl.testing.protocol import Case
from minirl.testing.reports import summary
from minirl.testing.verdicts import BAD, Result

LOST = "The cell gave no result: its pytest process failed, or died."
OPTIONS_KEY = pytest.StashKey[Options]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("conformance_progress", "show the time left, and no dots", "bool", False)
    group = parser.getgroup("conformance")
    group.addoption(
        "--adapter",
        default="reference",
        help="a built-in adapter's name, or a Python file (default: reference)",
    )
    for flag, spec in OPTIONS.items():
        # The pytest-html plugin owns --html, so ours has a longer name under plain pytest.
        group.addoption({"--html": "--html-report"}.get(flag, flag), **spec)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "conformance(check): a check of the conformance suite")
    try:
        config.stash[OPTIONS_KEY] = Options.parse(config.option)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    if not hasattr(config, "workerinput"):  # not an xdist worker
        config.pluginmanager.register(Collector(config.stash[OPTIONS_KEY]))


def _cell(item: pytest.Item) -> tuple[Check, Case] | None:
    marker = item.get_closest_marker("conformance")
    if marker is None or not isinstance(item, pytest.Function):
        return None
    case = item.callspec.params["case"]
    assert isinstance(case, Case)
    return marker.args[0], case


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Apply --quick, put the audit first, and keep checks together that can share a training."""
    quick = config.stash[OPTIONS_KEY].quick
    groups: dict[object, list[pytest.Item]] = {}
    for item in sorted(items, key=lambda item: not ((cell := _cell(item)) and cell[0].exact)):
        if (cell := _cell(item)) is None:
            groups[item] = [item]
            continue
        check, case = cell
        if quick and case not in check.quick:
            config.hook.pytest_deselected(items=[item])
            continue
        # This stands unless the check replaces it, so no accident can make a cell vanish.
        _report(item, Result(check.name, str(case), "crash", check.rule, diagnosis=LOST))
        group = f"{check.topic}.{case}"
        groups.setdefault(group, []).append(item)
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group))
    items[:] = [item for group in groups.values() for item in group]


@pytest.fixture(scope="session")
def conformance_bench(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Bench]:
    options = pytestconfig.stash[OPTIONS_KEY]
    folder = tmp_path_factory.mktemp("conformance")
    settings = options.device, options.case_timeout, options.model, options.python
    bench = Bench(options.adapter_location, folder, *settings)
    yield bench
    bench.close()


@pytest.fixture
def examine(request: pytest.FixtureRequest, conformance_bench: Bench) -> Callable[..., None]:
    """Runs a check for a case, and turns its verdict into pytest's outcome."""
    options = request.config.stash[OPTIONS_KEY]

    def examine(check: Check, case: Case) -> None:
        try:
            result = run(check, case, conformance_bench, options.seed, options.quick)
        except BrokenAdapter as crash:
            request.session.shouldfail = "the adapter cannot be loaded"
            result = Result(check.name, str(case), "crash", check.rule)
            result.diagnosis, result.details = str(crash), crash.details or None
        else:
            _apply_known(result, options.known)
        result.rerun = _rerun_command(options, result)
        _report(request.node, result)
        if result.verdict == "unsupported":
            pytest.skip(str(result.diagnosis))
        if result.verdict == "known":
            pytest.xfail(str(result.known))
        if result.verdict in BAD:
            pytest.fail(summary.as_text(result), pytrace=False)

    return examine


def _report(item: pytest.Item, result: Result) -> None:
    others = [pair for pair in item.user_properties if pair[0] != PROPERTY]
    item.user_properties[:] = [*others, (PROPERTY, json.dumps(asdict(result)))]


def _apply_known(result: Result, known: list[Known]) -> None:
    result.known = reason_for(known, result.check, result.case)
    if result.known and result.verdict in BAD:
        result.verdict = "known"


def _rerun_command(options: Options, result: Result) -> str:
    words = ["minirl", "check", options.adapter, "-k", f"test_{result.check}[{result.case}]"]
    words += ["--seed", str(options.seed)] if options.seed else []
    words += ["--device", options.device] if options.device != "cpu" else []
    words += ["--model", options.model] if options.model else []
    words += ["--python", options.python] if options.python else []
    # Double quotes work in every shell, Windows' included.
    return " ".join(word if word == shlex.quote(word) else f'"{word}"' for word in words)

"""Profiles, the output folder, and the report. `minirl nightly` passes these options."""

from pathlib import Path

import pytest
import torch

from minirl.errors import MinirlError
from minirl.nightly.convergence import hardware
from minirl.nightly.jobs import PROFILES
from minirl.nightly.report import read_report, write_report


def pytest_addoption(parser):
    # `make bench` runs the benchmarks as a profile of their own: nothing may run beside them.
    parser.addoption("--profile", choices=[*PROFILES, "bench"], default="cpu")
    parser.addoption("--out", type=Path, default=Path("runs", "nightly"))
    parser.addoption("--smoke", action="store_true")


def pytest_configure(config):
    config.addinivalue_line("markers", "profile(name, gpus=0): where a job belongs; default: cpu")
    out, smoke = config.option.out, config.option.smoke
    try:
        earlier = read_report(out)
    except MinirlError as error:
        raise pytest.UsageError(str(error)) from None
    if earlier.get("smoke", smoke) != smoke:
        raise pytest.UsageError(f"{out} holds a {'full' if smoke else 'smoke'} run: change --out")


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if profile_of(item)[0] != config.option.profile]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


def profile_of(item):
    mark = item.get_closest_marker("profile")
    return (mark.args[0], mark.kwargs.get("gpus", 0)) if mark else ("cpu", 0)


def pytest_runtestloop(session):
    option = session.config.option
    needed = max((profile_of(item)[1] for item in session.items), default=0)
    found = torch.cuda.device_count()
    if needed > found and not (option.smoke or option.collectonly):
        pytest.exit(
            f"the {option.profile} profile needs {needed} GPU(s), and {found} found. "
            "--smoke tries its jobs on the CPU, and proves no convergence",
            returncode=pytest.ExitCode.TESTS_FAILED,
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The report is written after every job, so that an interrupted run has one too."""
    report, option = (yield), item.config.option
    if report.when == "call" or report.failed:
        verdict = "unfinished" if hasattr(report, "wasxfail") else report.outcome
        gpus = 0 if option.smoke else profile_of(item)[1]
        result = {"verdict": verdict, "minutes": report.duration / 60, "hardware": hardware(gpus)}
        result |= {"message": call.excinfo.exconly(tryshort=True) if call.excinfo else ""}
        write_report(option.out, option.smoke, {item.name: result | dict(item.user_properties)})
    return report


def pytest_terminal_summary(terminalreporter, config):
    for report in terminalreporter.stats.get("passed", []):
        if figures := [(k, x) for k, x in report.user_properties if k not in ("job", "outcomes")]:
            terminalreporter.line(report.head_line, bold=True)
            for name, value in figures:
                terminalreporter.line(f"  {name}: {value}")
    if (config.option.out / "report.html").exists() and not config.option.collectonly:
        terminalreporter.line(f"report: {config.option.out / 'report.html'}, and results.md")
    if config.option.smoke:
        terminalreporter.section("smoke run: this proves no convergence", "!", yellow=True)


@pytest.fixture
def out(pytestconfig):
    return pytestconfig.option.out


@pytest.fixture
def smoke(pytestconfig):
    return pytestconfig.option.smoke


@pytest.fixture
def note(request):
    """`note(name=value)` puts figures into the JSON, the web page and the JUnit file."""
    return lambda **figures: request.node.user_properties.extend(figures.items())

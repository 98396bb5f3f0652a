"""The options that `minirl nightly` passes, the choice of tonight's jobs, and their fixtures."""

from datetime import date
from pathlib import Path

import pytest
import torch

from minirl.errors import MinirlError
from minirl.nightly.history import read_history
from minirl.nightly.jobs import PROFILES
from minirl.nightly.report import read_report
from nightly import schedule
from nightly.recording import Recorder

NIGHT = pytest.StashKey[date]()


def pytest_addoption(parser):
    # `make bench` runs the benchmarks as a profile of their own: nothing may run beside them.
    parser.addoption("--profile", choices=[*PROFILES, "bench"], default="cpu")
    parser.addoption("--out", type=Path, default=Path("runs", "nightly"))
    parser.addoption("--history", type=Path)
    parser.addoption("--smoke", action="store_true")
    parser.addoption("--all", action="store_true")


def pytest_configure(config):
    config.addinivalue_line("markers", "profile(name, gpus=0): where a job belongs; default: cpu")
    config.addinivalue_line("markers", "turn(name): jobs of one name run together, by turns")
    out, smoke = config.option.out, config.option.smoke
    history = config.option.history or out / "history.jsonl"
    try:
        earlier, _ = read_report(out), read_history(history)
    except MinirlError as error:
        raise pytest.UsageError(str(error)) from None
    # An earlier release wrote no report until a job had ended.
    was_smoke = earlier.get("smoke", smoke and not any(out.glob("*/seed-*")))
    if was_smoke != smoke:
        raise pytest.UsageError(f"{out} holds a {'full' if smoke else 'smoke'} run: change --out")
    # An interrupted night goes on with its own game.
    goes_on = earlier.get("trouble") and "night" in earlier
    night = date.fromisoformat(earlier["night"]) if goes_on else date.today()
    config.stash[NIGHT] = night
    if not config.option.collectonly:
        config.pluginmanager.register(Recorder(out, smoke, history, night))


def pytest_collection_modifyitems(config, items):
    option = config.option
    chosen = [item for item in items if schedule.profile_of(item)[0] == option.profile]
    if not (option.all or option.keyword or option.smoke):
        chosen = schedule.whose_turn_it_is(chosen, config.stash[NIGHT])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


def pytest_runtest_setup(item):
    """Without all of the profile's GPUs, no job starts."""
    option = item.config.option
    needed = max(schedule.profile_of(each)[1] for each in item.session.items)
    if needed > (found := torch.cuda.device_count()) and not option.smoke:
        pytest.skip(
            f"the {option.profile} profile needs {needed} GPU(s), and {found} found. "
            "--smoke tries its jobs on the CPU, and proves no convergence"
        )


def pytest_collection_finish(session):
    if session.config.option.collectonly and session.items:
        session.config.get_terminal_writer().line(schedule.listing(session.items))


@pytest.fixture
def out(pytestconfig):
    return pytestconfig.option.out


@pytest.fixture
def smoke(pytestconfig):
    return pytestconfig.option.smoke


@pytest.fixture
def nightly_options(out, smoke, pytestconfig):
    """One seed at a time, since speeds are compared. The `Recorder` reports on all the tests."""
    history = pytestconfig.option.history
    return dict(out=out, smoke=smoke, history=history, parallel=1, reports=False)


@pytest.fixture
def note(request):
    """`note(name=value)` puts figures into the JSON and the web page."""
    return lambda **figures: request.node.user_properties.extend(figures.items())

"""Programs that were written against the first release keep working, unedited.

fixtures/release1/ has its algorithm files and its reference adapter, as users copied them. Its
api.txt has a line for each of that release's public names, with the parameters of a callable.
"""

import inspect
import re
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

import minirl
from minirl import compat
from minirl.training import find_config_class
from tests.helpers import ALGORITHMS, Wander, learner_for, same_weights, small, train
from tests.suite.running import minirl_check, python

RELEASE = Path(__file__).parent / "fixtures" / "release1"
PEERS = re.compile("rllib|tianshou|torchrl")  # which `make test` does not install


def names_by_module():
    found = {}
    for line in (RELEASE / "api.txt").read_text(encoding="utf-8").splitlines():
        module, name, *parameters = line.split()
        found.setdefault(module, {})[name] = parameters
    return found


@pytest.mark.parametrize("module", [name for name in names_by_module() if not PEERS.search(name)])
def test_every_name_is_there_and_takes_the_same_arguments(module, monkeypatch):
    monkeypatch.setattr("multiprocessing.set_start_method", lambda method: None)
    for name, parameters in names_by_module()[module].items():
        thing = import_module(module)
        for part in name.split("."):
            thing = getattr(thing, part)
        if parameters:
            now = inspect.signature(thing).parameters
            kinds = {one: now[one].kind for one in now}
            in_order = [one for one in now if kinds[one] != inspect.Parameter.KEYWORD_ONLY]
            old = [one for one in parameters if one in in_order]
            assert set(parameters) <= set(now), name
            assert in_order[: len(old)] == old, name


def test_every_moved_module_exists():
    root = Path(minirl.__file__).parent
    for new in compat.MOVED_MODULES.values():
        assert (root / f"{new.replace('.', '/')}.py").is_file()


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_old_copy_learns_what_todays_file_does(algorithm, recurrent, tmp_path):
    extras = {"appo": {"normalize_advantages": True}}.get(algorithm, {})
    config, env = small(algorithm, recurrent=recurrent, **extras), partial(Wander, masked=True)
    copied = find_config_class(str(RELEASE / f"{algorithm}.py"))(**config.to_dict())
    assert same_weights(train(copied, env, out=tmp_path), train(config, env))
    assert same_weights(minirl.load(tmp_path), train(config, env))


def test_an_old_copy_of_an_adapter_is_checked(tmp_path):
    shutil.copy(RELEASE / "reference.py", tmp_path / "mine.py")
    outcome = minirl_check(tmp_path, "mine.py", "-k", "test_truncation[dqn] or test_gae_formula")
    assert outcome.code == 0, outcome.output


def test_the_runs_old_calls():
    with learner_for(small("ppo", lr=minirl.Linear(1, 0)), Wander, steps=100) as learner:
        run = learner.run
        rows = run.collector.collect(8)
        run.record([(0, rows)])
        assert run.steps == rows["valid"][:-1].sum()
        assert run.multiples_passed(10, after=10) == list(range(20, run.steps + 1, 10))
        assert type(run).now(run, run.config.lr) == 1
        assert run.scale_rewards.count == run.steps
        assert run.env_opener(threads=1)().columns == 4


def test_old_ways_to_reach_a_module(tmp_path):
    script = """
import sys, minirl.cli
assert "torch" not in sys.modules
import minirl.core
from minirl.core import checkpoint
from minirl.core.networks import *
assert minirl.core.run is sys.modules["minirl.runner.run"]
assert checkpoint.__name__ == checkpoint.__spec__.name == "minirl.store.checkpoint"
assert (QNetwork, ActorCritic) == tuple(checkpoint.NETWORKS.values())[::-1]
"""
    outcome = python(tmp_path, "-c", script)
    assert outcome.code == 0, outcome.output
    assert python(tmp_path, "-m", "minirl.testing.catalogue").output.startswith("# The checks")


def test_minirl_itself_uses_no_old_name():
    old = "|".join(re.escape(f"minirl.{name}") for name in compat.MOVED_MODULES)
    for path in Path(minirl.__file__).parent.rglob("*.py"):
        assert not re.search(rf"({old})\b", path.read_text(encoding="utf-8")), path

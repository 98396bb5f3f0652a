"""No evidence is not a pass, and no run that loses a cell reports success, in any format."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from minirl.testing.checks import all_checks, run
from minirl.testing.host.bench import Bench
from tests.suite.running import OPTIONS, minirl_check, python

TWO_CELLS = "-k", "test_discount[dqn] or test_time_limit[dqn]"
IDLE = """
from minirl.testing.protocol import EXTRAS
extras = set(EXTRAS)
def unsupported(case): return None
class Agent:
    def act(self, history, greedy): return 0
    def value(self, history): return 0.0
    def probabilities(self, history): return [0.5, 0.5]
    q_values = probabilities
    def evaluate(self, make_env, episodes): return 0.0
    def add(self, steps): pass
    def sample(self, count): return []
    def set_priorities(self, draws, priorities): pass
def train(task): return Agent()
replay = train
"""


def test_an_adapter_that_does_nothing_passes_nothing(tmp_path):
    (tmp_path / "idle.py").write_text(IDLE)
    with closing(Bench(str(tmp_path / "idle.py"), tmp_path, "cpu", 60)) as bench:
        results = [run(c, c.cases[-1], bench, 0) for c in all_checks()]
    assert {result.verdict for result in results} == {"crash", "unsupported"}
    assert all("at fault" in r.diagnosis for r in results if r.verdict == "crash")


def test_an_evaluation_that_plays_nothing_is_no_evidence(tmp_path, adapter):
    idle = adapter("Agent.evaluate = lambda self, make_env, episodes: 10.5")
    outcome = minirl_check(tmp_path, idle, "-k", "test_evaluated_return[dqn]")
    assert "evaluate() took no step" in outcome.cells["evaluated_return[dqn]"]["diagnosis"]


SECOND_CELL = """
    import signal, time, psutil
    learn = train
    def train(task):
        if "C" in task.make_env.probe.states:
            {}
        return learn(task)
"""
SIGNAL = "psutil.Process().parent().send_signal(signal.{}); time.sleep(3)"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.mark.parametrize(
    ("addition", "options", "words"),
    [
        pytest.param("", ["--require", "3"], "2 passed, and --require asks for 3", id="too few"),
        pytest.param("def unsupported(case): return 'no'", [], "Nothing passed", id="none"),
        pytest.param("import no_such_library", [], "Cannot use", id="no adapter"),
        *(
            pytest.param(
                SECOND_CELL.format(SIGNAL.format(name)), [], "1 never ran", id=name, marks=posix
            )
            for name in ("SIGINT", "SIGTERM")
        ),
    ],
)
def test_no_format_reports_success(tmp_path, adapter, addition, options, words):
    files = ["--html", "r.html", "--junitxml", "r.xml"]
    command = "-m", "minirl", *OPTIONS, adapter(addition), *TWO_CELLS, *files, *options
    outcome = python(tmp_path, *command)
    assert outcome.code == outcome.report["exit_code"] == 3
    assert words in " ".join(outcome.output.split())
    assert words in (tmp_path / "r.html").read_text(encoding="utf-8")
    junit = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert int(junit.get("failures")) + int(junit.get("errors")) > 0


SHELL = {
    "PYTEST_ADDOPTS": "--collect-only --setup-plan --version -k nothing",
    "PYTEST_PLUGINS": "quitter",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_XDIST_WORKER": "gw0",
}


def test_the_cells_of_a_process_that_dies_are_not_lost(tmp_path, adapter):
    """The first process waits until the other has taken a cell, and has been killed by it."""
    addition = """
        import pathlib, psutil, time
        learn, parent = train, psutil.Process().parent()
        def train(task):
            if "minirl.testing.run" in parent.cmdline():
                pathlib.Path("killed").touch()
                parent.kill()
            while not pathlib.Path("killed").exists():
                time.sleep(0.05)
            return learn(task)
    """
    cells = "test_discount[dqn] or test_n_step_length[dqn]"
    outcome = minirl_check(tmp_path, adapter(addition), "-k", cells, "-n2")
    assert (tmp_path / "killed").exists()
    assert len(outcome.verdicts) == 2


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_keeps_the_shells_pytest_variables_from_its_targets(tmp_path):
    (tmp_path / "show.mk").write_text("show:\n\t@env")
    command = ["make", "-f", Path(__file__).parents[2] / "Makefile", "-f", "show.mk", "show"]
    seen = subprocess.check_output(command, cwd=tmp_path, env=os.environ | SHELL, text=True)
    assert not [name for name in SHELL if f"{name}=" in seen]


@posix
def test_a_run_that_is_killed_leaves_no_earlier_success_behind(tmp_path, adapter):
    command = ["-m", "minirl", *OPTIONS, *TWO_CELLS, "--json=r.json", "--junitxml=r.xml"]
    assert python(tmp_path, *command, adapter(), "--require=2").code == 0
    python(tmp_path, *command, adapter(SECOND_CELL.format(SIGNAL.format("SIGKILL"))))
    assert json.loads((tmp_path / "r.json").read_text())["exit_code"] == 3
    assert "has not finished" in (tmp_path / "r.xml").read_text()


def test_an_adapters_mistake_is_a_crash_and_loses_no_cell(tmp_path, adapter):
    mistaken = adapter("extras = {'watch'}; Agent.snapshots = lambda self: [[(1, [[0]], [[0]])]]")
    outcome = minirl_check(tmp_path, mistaken, "-k", "test_reward[dqn] or test_target_refresh[dqn]")
    assert outcome.verdicts == {"reward[dqn]": "pass", "target_refresh[dqn]": "crash"}
    assert outcome.code == 3


SHORT = """
    from dataclasses import replace
    learn = train
    def train(task): return learn(replace(task, steps={}))
"""


@pytest.mark.parametrize(
    ("addition", "checks", "diagnosis"),
    [
        ("", ["envs_made", "old_data_expires"], "the task's num_envs is not followed"),
        (SHORT.format(4), ["discount", "step_budget"], "the task's steps are not followed"),
        (SHORT.format("task.steps // 200"), ["step_budget"], "steps are miscounted"),
    ],
    ids=["envs", "steps", "miscounted"],
)
def test_a_dropped_setting_is_reported_as_that(tmp_path, adapter, addition, checks, diagnosis):
    declared = 'fixed = {"num_envs": 1}' if addition else ""
    selection = " or ".join(f"test_{check}[dqn]" for check in checks)
    outcome = minirl_check(tmp_path, adapter(addition, declared), "-k", selection)
    assert [cause["diagnosis"] for cause in outcome.report["causes"]] == [diagnosis]
    assert f"{checks[0]}[dqn]" in outcome.report["causes"][0]["cells"]


def test_a_fixed_setting_is_used_or_leaves_the_cell_unsupported(tmp_path, adapter):
    addition = """
        from dataclasses import replace
        fixed, learn = {"gamma": 0.7, "num_envs": 1}, train
        def train(task): return learn(replace(task, gamma=0.7))
    """
    checks = ["discount", "envs_made", "n_step_length", "delayed_reward", "envs_explore_apart"]
    selection = " or ".join(f"test_{check}[dqn]" for check in checks)
    outcome = minirl_check(tmp_path, adapter(addition), "-k", selection)
    assert outcome.code == 0, outcome.output
    assert outcome.cells["discount[dqn]"]["expected"]["Q(A)"] == pytest.approx(2 * 0.7**2)
    assert outcome.cells["n_step_length[dqn]"]["diagnosis"] == "the trainer's gamma is fixed"
    assert outcome.cells["envs_explore_apart[dqn]"]["verdict"] == "unsupported"
    assert f"{len(outcome.verdicts)} of 5 cells were judged" in outcome.output


def test_a_miss_with_the_trainers_own_settings_is_not_held_against_it(tmp_path, adapter):
    """At its gamma, waiting is right in both states. The check's answer is for gamma 0.5."""
    addition = 'fixed = {"gamma": 0.9, "num_envs": 1}'
    outcome = minirl_check(tmp_path, adapter(addition), "-k", "test_delayed_reward[dqn]")
    assert "the trainer's own gamma" in outcome.cells["delayed_reward[dqn]"]["diagnosis"]


BOX_ONLY = """
    import gymnasium
    def unsupported(case): return None if case == Case("ppo") else "no"
    fixed = {"num_envs": 1}
    def train(task):
        env, values = task.make_env(), defaultdict(float)
        assert isinstance(env.action_space, gymnasium.spaces.Box), "only continuous actions"
        seen, _ = env.reset(seed=task.seed)
        for _ in range(task.steps):
            following, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            future = 0 if terminated or truncated else values[following.tobytes()]
            values[seen.tobytes()] += 0.2 * (reward + task.gamma * future - values[seen.tobytes()])
            seen = env.reset()[0] if terminated or truncated else following
        Agent.value = lambda self, history: self.table[history[-1].tobytes()]
        return Agent(values)
"""


def test_a_trainer_with_only_box_actions_gets_the_checks_that_need_no_others(tmp_path, adapter):
    cells = "test_discount[ppo] or test_time_limit[ppo] or test_action_in_space[ppo]"
    outcome = minirl_check(tmp_path, adapter(BOX_ONLY), "-k", cells)
    assert outcome.verdicts == {"discount[ppo]": "pass", "time_limit[ppo]": "fail"}
    assert outcome.report["causes"][0]["diagnosis"] == "truncation treated as termination"
    assert "takes only Box actions" in outcome.cells["action_in_space[ppo]"]["diagnosis"]


def test_another_python_needs_only_numpy_and_gymnasium(tmp_path, adapter):
    """MINIRL_OLD_PYTHON names an older one to try. Otherwise this one is stripped to those."""
    other = os.environ.get("MINIRL_OLD_PYTHON") or bare_python(tmp_path / "bare")
    addition = "import importlib.util; assert importlib.util.find_spec('pytest') is None"
    cells = "test_time_limit[dqn] or test_observes_matrix[dqn] or test_observes_discrete[dqn]"
    outcome = minirl_check(tmp_path, adapter(addition), "--python", other, "-k", cells)
    assert outcome.code == 0, outcome.output
    assert len(outcome.verdicts) == 3
    assert "torch" not in outcome.report["versions"]
    assert "--python" in outcome.cells["time_limit[dqn]"]["rerun"]


def bare_python(folder, packages=("numpy", "gymnasium")):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = next(folder.rglob("site-packages"))
    needed = [*packages, "cloudpickle", "farama_notifications", "typing_extensions"]
    for path in Path(np.__file__).parents[1].iterdir():
        if path.name.lower().startswith(tuple(needed)):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, site / path.name)
    return shutil.which("python", path=str(folder / ("Scripts" if os.name == "nt" else "bin")))


def test_a_python_that_cannot_host_an_adapter_is_explained(tmp_path):
    for other, words in (bare_python(tmp_path, []), "has no numpy"), ("nope", "did not run"):
        assert words in " ".join(minirl_check(tmp_path, "--python", other).output.split())

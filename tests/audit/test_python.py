"""Auditing a function, as the manual shows it, and the audit's cells in `minirl check`."""

import re
import threading

import gymnasium as gym
import pytest

from minirl.audit import EnvFactory, audit
from minirl.errors import MinirlError, SettingsError
from nightly.audit.planted import HERE
from tests.suite.running import minirl_check, python

MANUAL = (HERE.parents[1] / "docs" / "checking.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', MANUAL, re.DOTALL))


def test_the_manuals_tests_fail_for_its_one_fault(tmp_path):
    for name in "my_a2c.py", "test_my_a2c.py":
        (tmp_path / name).write_text(BLOCKS[name])
    outcome = python(tmp_path, "-m", "pytest", "-q", "-rfp", "--tb=short", "test_my_a2c.py")
    failed, passed = (
        set(re.findall(rf"^{word} \S+\[(\w+)\]", outcome.output, re.M))
        for word in ("FAILED", "PASSED")
    )
    assert failed == {"time_limit"}, outcome.output
    assert passed > {"algorithm", "termination", "advantage_sign", "expect_gamma"}
    assert all(line in outcome.output for line in BLOCKS["failure"].splitlines())


def test_a_function_that_crashes_never_passes():
    report = audit(lambda make_env: make_env().reset() and 1 / 0)
    assert report.exit_code == 3
    assert "ZeroDivisionError" in report.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(train="train.py"), "must be a function"),
        (dict(action_space=4), "a gymnasium space"),
        (dict(action_space=gym.spaces.Box(0, 1), masked=True), "masks need Discrete"),
        (dict(algorithm="dreamer"), "one of ppo"),
        (dict(expect={"gama": 1}), "Did you mean gamma?"),
        (dict(train=lambda make_env, lock=threading.Lock(): None), "cannot be sent"),  # noqa: B008
    ],
)
def test_bad_arguments_are_explained(options, words):
    with pytest.raises(SettingsError, match=re.escape(words)):
        audit(**{"train": print} | options)


def test_the_scripted_env_runs_only_in_an_audit():
    with pytest.raises(MinirlError, match="only within an audit"):
        EnvFactory(gym.spaces.Box(0, 1), gym.spaces.Discrete(2))()


def test_the_check_expects_the_tasks_settings(tmp_path):
    source = (HERE.parents[1] / "minirl" / "ppo.py").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(source.replace("config.lam", "0.5"), encoding="utf-8")
    outcome = minirl_check(tmp_path, "mine.py", "-k", "[ppo-masked-recurrent]", "--evidence=audit")
    [cause] = outcome.report["causes"]
    assert cause["cells"] == ["settings[ppo-masked-recurrent]"]
    assert cause["observed"] == "gae_lambda = 0.5"


def test_the_check_leaves_another_framework_to_the_probes(tmp_path):
    adapter = HERE.parents[1] / "tests" / "suite" / "table_adapter.py"
    cells = "test_termination[dqn] or test_value_loss[dqn]"
    outcome = minirl_check(tmp_path, adapter, "-k", cells, "--evidence=auto")
    assert outcome.code == 0
    assert outcome.verdicts == {"termination[dqn]": "pass", "value_loss[dqn]": "unread"}
    assert "trains with torch" in outcome.cells["value_loss[dqn]"]["diagnosis"]

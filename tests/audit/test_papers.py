"""A user's own paper: the manual's, others on saved recordings, and the mistakes in one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minirl.audit import recording
from minirl.audit.recorder import records
from minirl.audit.report import results_of
from minirl.audit.session import as_paper, judge
from minirl.errors import SettingsError
from nightly.audit.choices import CHOICES
from nightly.audit.planted import assert_clean, audit, write_trainer
from nightly.audit.recordings import FOLDER

MANUAL = (Path(__file__).parents[2] / "docs" / "papers.md").read_text("utf-8")
BLOCKS = dict(re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', MANUAL, re.DOTALL | re.MULTILINE))
IMPORTS = "from minirl.audit.papers import *\n"


def audit_munchausen(folder, script, *options):
    (folder / "train.py").write_text(script)
    (folder / "munchausen.py").write_text(BLOCKS["munchausen.py"])
    return audit(folder, options=["--paper=munchausen.py", *options])


def test_the_manuals_paper_finds_the_bug(tmp_path):
    report = audit_munchausen(tmp_path, BLOCKS["train.py"])
    (cause,) = report["causes"]
    assert f"FAIL {cause['rule']}: {cause['diagnosis']}" in BLOCKS["failure"]
    assert f"right      {cause['expected']}" in BLOCKS["failure"]
    assert cause["observed"].endswith("rows at the value's head differ from Munchausen")
    assert not {"gamma", "tau", "alpha"} & report["settings"].keys()


def test_the_manuals_fix_passes(tmp_path):
    old, new = (line[1:] for line in BLOCKS["fix"].splitlines())
    report = audit_munchausen(tmp_path, BLOCKS["train.py"].replace(old, new), "--expect=tau=0.05")
    assert_clean(report, "dqn", gamma=0.98, tau=0.05, alpha=0.8)


def test_a_term_on_the_stored_action_is_read_in_the_policys_units(tmp_path):
    cloning = "(0.3 * ((actor(obs) - action) / HALF).square().sum(1) - critics[0]("
    trainer = CHOICES["actions-stored-as-tensors"]
    edits = [
        *trainer.edits,
        ("(-critics[0](obs, actor(obs)).mean())", cloning + "obs, actor(obs))).mean()"),
    ]
    write_trainer(tmp_path, trainer.trainer, edits)
    (tmp_path / "paper.py").write_text(IMPORTS + CLONING)
    assert_clean(audit(tmp_path, options=["--paper=paper.py"]), "td3", bc_coef=0.3, paper="Mine")


def load(folder, source, encoding="utf-8"):
    (path := folder / "paper.py").write_text(IMPORTS + source, encoding)
    return as_paper(path)


def hold(name, paper):
    """-> the rules that did not pass, and the settings."""
    judgement = judge(recording.load(next(FOLDER.glob(f"{name}.*"))), None, paper)
    problems = {r.rule: r.diagnosis for r in results_of(judgement) if r.verdict != "pass"}
    return problems, {f.name: f.value for f in judgement.findings if hasattr(f, "value")}


FROM_NOTHING = """
class Mine(Paper):
    def target(self, step):
        return step.reward + self.gamma * ~step.terminated * step.next.target_q.amax(1)
"""
# With a shift of the rewards, and its opposite at a termination, this would fit.
CONSTANT_TOO_MANY = """
class Mine(DQN):
    def next_value(self, step):
        return super().next_value(step) + 0.2
"""
CLONING = """
class Mine(TD3):
    def policy_loss(self, step):
        return super().policy_loss(step) | {"bc": (step.policy - step.action).square().sum(1)}
"""
EXTRA_TERM = """
class Mine(A2C):
    def policy_loss(self, step):
        return super().policy_loss(step) | {"size": step.policy.mean.square().sum(1)}
"""


@pytest.mark.parametrize(
    ("name", "source", "problems"),
    [
        ("sb3-dqn", FROM_NOTHING.replace("self.gamma", "0.5"), ["ordinary_target"]),
        ("sb3-dqn", CONSTANT_TOO_MANY, ["ordinary_target"]),
        ("sb3-a2c", "class Mine(A2C):\n    gamma = 0.5", ["ordinary_target"]),
        ("sb3-a2c", EXTRA_TERM, ["loss_terms"]),
        ("sb3-a2c", EXTRA_TERM + "    optional_terms = 'entropy', 'size'", []),
        ("sb3-a2c", "class Mine(DQN): ...", ["algorithm"]),
    ],
    ids=["wrong", "constant", "fixed setting", "silent term", "optional term", "another kind"],
)
def test_papers_of_other_forms(name, source, problems, tmp_path):
    assert list(hold(name, load(tmp_path, source))[0]) == problems


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("class Mine(DQN)\n    pass", "SyntaxError"),
        ("\nimport no_such_module", "paper.py:3: ModuleNotFoundError"),
        ("def target(step): ...", "must define one paper"),
        ("class A(DQN): ...\nclass B(DQN): ...", "and has 2"),
        ("class Mine(Paper): ...", "needs one of the functions target, value_loss, policy_loss"),
        ("class Mine(DQN):\n    def next_values(self, step): ...", "Did you mean `next_value`?"),
        ("class Mine(DQN):\n    tau = number(1)", "defines `tau`, which nothing uses"),
        ("class Mine(DQN):\n    epsilon = number(1)", "has a setting `epsilon` of its own"),
        ("class Mine(DQN):\n    gamma = number(2, 0, 1)", "paper.py:3: ValueError: write number("),
        ("class Mine(DQN):\n    def target(self, s): s.rewards", "paper.py:3: `target` raised Att"),
        ("class Mine(DQN):\n    def target(self, s): return s.q", "rows, not shape ["),
        ("class Mine(DQN):\n    def target(self, s): ...", "rows, not None"),
    ],
)
def test_a_mistake_in_a_paper_is_explained(source, words, tmp_path):
    with pytest.raises(SettingsError, match=re.escape(words)):
        hold("sb3-dqn", load(tmp_path, source))


def test_a_paper_that_starts_from_nothing_fits_however_it_was_saved(tmp_path):
    paper = load(tmp_path, FROM_NOTHING.replace("\n", "\r\n") + "# für mich", "utf-8-sig")
    problems, settings = hold("sb3-dqn", paper)
    assert (problems, settings["gamma"]) == ({}, 0.97)


def test_a_lagging_puppet_gives_a_row_one_answer_within_an_update(tmp_path, monkeypatch):
    """Munchausen's target network sees a row twice: as a step's own, and as the next one."""
    orders = records.Orders("", str(tmp_path), 0, None, "overlay", [], False, True)
    monkeypatch.setenv(records.VARIABLE, json.dumps(orders._asdict()))
    source = """
import numpy as np
from minirl.audit.recorder.puppet import Puppet, Version
puppet, asked = Puppet(), (np.arange(50, dtype=np.uint64), 2, Version(1, 2, 3.0, False))
puppet.lagging = True
first = puppet.answers(*asked)
assert (puppet.answers(*asked) == first).all()
puppet.settle()
assert (puppet.answers(*asked) != first).any()
"""
    subprocess.run([sys.executable, "-c", source], check=True)

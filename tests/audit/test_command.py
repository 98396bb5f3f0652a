"""The command's options, its messages, and the report's forms."""

import contextvars
import json
import math
import sys

import pytest

from minirl.audit import recording
from minirl.audit import report as reports
from minirl.audit.deadline import DEADLINE, OutOfTime
from minirl.audit.expectations import parse_expectation
from minirl.audit.findings import ANYTHING, Judgement, Result, Setting
from minirl.audit.session import Outcome, judge
from minirl.cli import main
from minirl.errors import SettingsError
from minirl.rules import rules_of
from minirl.rules.options import Options
from minirl.rules.settings import SETTINGS
from nightly.audit.planted import FAULTS, HERE, audit, write_trainer
from nightly.audit.recordings import FOLDER
from nightly.audit.sources import edited

OWN_ENV = """
class Maze:
    observation_space, action_space = gym.spaces.Box(-5, 5, (4,)), gym.spaces.Discrete(2)
    reset = step = None  # they never run


def make_maze():
    return Maze()


def mlp("""
PLAY = "env = gym.make('CartPole-v1'); env.reset()\nwhile True: env.step(0)"
SHORT = "env = gym.make('CartPole-v1'); env.reset(); env.step(0)"


def report_of(*findings, expect=(), features=(), **options):
    given = {finding.name for finding in findings}
    rest = [Result(rule, "pass") for rule in rules_of("ppo", features) if rule not in given]
    outcome = Outcome(Judgement("ppo", [*findings, *rest], frozenset(features)), 100, 10)
    expected = list(map(parse_expectation, expect))
    return reports.report_of(["train"], outcome, Options(**options), expected)


def test_a_run_with_every_option(tmp_path):
    own_env = [("\ndef mlp(", OWN_ENV), ("gym.make(ENV)", "make_maze()")]
    write_trainer(tmp_path, "vector_ppo", own_env + FAULTS["time-limit-as-termination"].edits)
    (tmp_path / "known.txt").write_text("time_limit ppo  # the limit is part of the task\n")
    options = "--algorithm ppo --env train.py:Maze --known known.txt --html out/a.html --expect "
    report = audit(tmp_path, options=(options + "gamma=0.97 clip=0.25 gae_lambda=0.95").split())
    assert [cause["rules"] for cause in report["causes"]] == [["expect_gae_lambda"]]
    assert report["causes"][0]["observed"] == "gae_lambda = 0.9"
    assert report["devices"] == ["cpu"]
    assert "updates, on cpu" in report["text"]
    assert "the limit is part of the task" in report["text"]
    assert "gae_lambda is not what you expect" in (tmp_path / "out" / "a.html").read_text()


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("print('[red]last words'); 1 / 0", [], ["crashed", "[red]last words", "ZeroDivision"]),
        ("print('done')", [], ["never played in an env", "--env", "done"]),
        ("pass", ["--env=Maze"], ["never played in an env made by `Maze`"]),
        (f"import gymnasium as gym; {PLAY}", [], ["no torch network", "minirl check"]),
        ("import time; time.sleep(60)", ["--max-seconds=3"], ["still running at --max-seconds 3"]),
        ("class Snake: reset = step = print", [], ["--env Snake"]),
        ("class Snake: reset = print\nSnake()", ["--env=Snake"], ["`Snake` has no `step`"]),
        (
            "class A: step = None\ndef make(): return A()\nprint(type(make().step).__name__)",
            ["--env=make"],
            ["method"],
        ),
        (f"import torch, gymnasium as gym; torch.nn.Linear(4, 2); {SHORT}", [], ["only evaluates"]),
    ],
    ids=["crash", "no env", "bad env", "no torch", "hang", "game", "no step", "factory", "eval"],
)
def test_a_script_that_cannot_be_read_never_passes(source, options, words, tmp_path):
    report = audit(tmp_path, options=options, command=[sys.executable, "-c", source])
    assert report["exit_code"] == 3
    assert all(word in report["text"] for word in words), report["text"]


def test_an_old_torch_is_refused(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.1.2'")
    report = audit(tmp_path, command=[sys.executable, "-c", "import torch"])
    assert report["exit_code"] == 3
    assert "torch 2.1.2 is too old" in report["text"]


@pytest.mark.parametrize("options", [[], ["--env=Maze"]])
def test_a_class_body_still_sees_the_frame_that_defines_it(options, tmp_path):
    """The `overrides` package reads a class's bases from there, and Tianshou uses it."""
    source = "import sys\nclass A: print('defined in', sys._getframe(1).f_code.co_name)"
    report = audit(tmp_path, options=options, command=[sys.executable, "-c", source])
    assert "defined in <module>" in report["text"]


def test_a_librarys_class_of_the_envs_name_is_left_alone(tmp_path):
    source = """import fractions
class Fraction: reset = step = None
print(fractions.Fraction(2, 4), Fraction.__new__.__name__)"""
    report = audit(tmp_path, options=["--env=Fraction"], command=[sys.executable, "-c", source])
    assert "1/2 _new_scripted_env" in report["text"]


def test_a_factory_is_found_under_another_name(tmp_path):
    source = "class A: step = None\ndef build(): return A()\nmake = build"
    (tmp_path / "game.py").write_text(source)
    command = sys.executable, "-c", "import game; print(type(game.make().step).__name__)"
    assert "method" in audit(tmp_path, options=["--env=game:make"], command=command)["text"]


def test_a_papers_own_setting_may_be_listed_as_known(tmp_path):
    (known := tmp_path / "known.txt").write_text("expect_softness dqn")
    assert Options(known=known, own_settings=["softness"]).accepted[0].rule == "expect_softness"
    with pytest.raises(SettingsError, match="matches nothing"):
        Options(known=known)


@pytest.mark.parametrize("mode", [None, "async"])
def test_vector_envs_are_taken_over(mode, tmp_path):
    """CartPole itself pays 1 for every step."""
    source = f"""
import gymnasium as gym
envs = gym.make_vec("CartPole-v1", 2, {mode!r})
envs.reset()
print("paid", {{1.0}} & {{reward for _ in range(3) for reward in envs.step([0, 1])[1]}})
"""
    report = audit(tmp_path, command=[sys.executable, "-c", source])
    assert report["steps"] >= 4
    assert "paid set()" in report["text"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("python train.py", "put `--`"),
        ("--env-id A -- python train.py", "`--env-id` is no option"),
        ("-- no-such-program", "cannot run no-such-program"),
        ("--expect gama=1 -- python", "Did you mean gamma?"),
        ("--expect gamma -- python", "NAME=VALUE"),
        ("--expect gamma=nan -- python", "a number, none"),
        ("--expect loss=1 -- python", "squared, huber"),
        ("nothing.ipynb", "cannot be read as a notebook"),
        ("--paper nothing.py -- python", "there is no file"),
        ("--json known.txt -- python known.txt", "is an input"),
    ],
)
def test_bad_options_are_explained(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["audit", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_notebook_is_told_the_cell_and_the_line(tmp_path):
    source = edited("rainbow_dqn", FAULTS["q-time-limit-as-termination"].edits)
    setup, update = source.split("def update(")
    cells = [("markdown", "# DQN"), ("code", f"%matplotlib inline\n!touch ran\n{setup}")]
    cells += [("code", "%%bash\nexit 1"), ("code", f"def update({update}")]
    cells = [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]
    (tmp_path / "train.ipynb").write_text(json.dumps({"cells": cells}), "utf-8-sig")
    [cause] = audit(tmp_path, command=["train.ipynb"])["causes"]
    assert cause["where"] == "train.ipynb, cell 3, line 6"
    assert cause["line"] == "goal = reward + discount * future"
    assert "Python or numpy" in cause["trail"]


def test_the_deadline_ends_the_judging():
    world = recording.load(next(FOLDER.glob("sb3-dqn.*")))
    context = contextvars.copy_context()
    context.run(DEADLINE.set, 0)
    with pytest.raises(OutOfTime):
        context.run(judge, world, None)


def test_exit_codes(tmp_path):
    failure, obstacle = Result("row_use", "fail"), Result("gae", "unread")
    assert report_of().exit_code == 0
    assert report_of(Result("row_use", "unread")).exit_code == 0
    assert report_of(obstacle).exit_code == 3
    assert report_of(obstacle, failure).exit_code == 1
    assert report_of(failure, select="not row_use").exit_code == 0
    assert report_of(Setting("gamma", 0.9), expect=["gamma=0.5"], select="gae").exit_code == 1
    for case, code in {"*": 0, "ppo": 0, "ppo-masked": 0, "a2c": 1, "ppo-recurrent": 1}.items():
        (known := tmp_path / "known.txt").write_text(f"row_use {case}")
        assert report_of(failure, features=["masks"], known=known).exit_code == code


@pytest.mark.parametrize(
    ("setting", "expectation", "code"),
    [
        (Setting("gamma", 0.99), "gamma=0.99", 0),
        (Setting("gamma", 0.99), "gamma=0.9901", 1),
        (Setting("clip", 0.2, bounds=(0.199, 0.202)), "clip=0.201", 0),
        (Setting("clip", 0.2, bounds=(0.199, 0.202)), "clip=0.21", 1),
        (Setting("value_clip", None), "value_clip=0.2", 1),
        (Setting("value_clip", None), "value_clip=None", 0),
        (Setting("double_q", False), "double_q=true", 1),
        (Setting("gamma", 0.99), "n_step=3", 3),
        (Setting("buffer_size", 900, hidden=(900, math.inf)), "buffer_size=50000", 3),
        (Setting("buffer_size", 900, hidden=(900, math.inf)), "buffer_size=500", 1),
        (Setting("loss", "squared", hidden=ANYTHING), "loss=huber", 3),
        (Setting("loss", "squared", hidden=ANYTHING), "loss=squared", 0),
    ],
)
def test_expectations(setting, expectation, code):
    assert report_of(setting, expect=[expectation]).exit_code == code


def test_one_diagnosis_is_one_cause_and_the_worst_comes_first():
    names = {"row_use": "small", "time_limit": "large", "gae": "large"}
    report = report_of(*(Result(rule, "fail", diagnosis=name) for rule, name in names.items()))
    assert [cause["rules"] for cause in report.as_json()["causes"]] == [
        ["time_limit", "gae"],
        ["row_use"],
    ]


def test_the_manual_names_every_setting():
    manual = (HERE.parents[1] / "docs" / "checking.md").read_text(encoding="utf-8")
    assert [name for name in SETTINGS if f"`{name}`" not in manual] == []


def test_a_report_option_that_is_taken_for_a_flag_costs_no_file(tmp_path):
    (script := tmp_path / "train.py").write_text("mine")
    assert main(["audit", "--html", str(script)]) == 2
    assert script.read_text() == "mine"

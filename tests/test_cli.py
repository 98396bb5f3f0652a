"""`minirl train`, `eval` and `plot`, as a user types them."""

import codecs
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import minirl
from minirl.cli import main, plot
from minirl.store.runfiles import read_metrics
from tests.helpers import ALGORITHMS, MINIRL, same_weights

TINY = "--env CartPole-v1 --steps 100 --rollout-length 8 --device cpu"
SETTINGS = (
    'algorithm = "ppo"\nenv = "CartPole-v1"\nsteps = 1e2\nrollout_length = 8 # é\nlr = 0.01\n'
)
OWN_CODE = """
import gymnasium, torch

def make(limit=5):
    return gymnasium.make("CartPole-v1", max_episode_steps=limit)

class Encoder(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 8)
"""
ECHO = """
import gymnasium

def make(**kwargs):
    with open("seen", "a") as file:
        print(kwargs, file=file)
    return gymnasium.make("CartPole-v1")
"""
SWAPPED = """
import gymnasium

def make():
    env = gymnasium.make("CartPole-v1")
    env.step = lambda action: ([0, 0, 0, 0], 1, False, {"lives": 3}, False)
    return env
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Returns what it printed, after checking the exit code."""
    monkeypatch.chdir(tmp_path)

    def run(command, code=0):
        assert main(command.split()) == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def saved_settings(folder):
    return tomllib.loads(Path(folder, "settings.toml").read_text())


def test_help_needs_no_torch():
    script = "import sys, minirl.cli as c; c.main(['--help']); assert 'torch' not in sys.modules"
    assert b"nightly" in subprocess.check_output([sys.executable, "-c", script])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_has_a_flag_with_help(algorithm, capsys):
    with pytest.raises(SystemExit):
        main(["train", algorithm, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for name in getattr(minirl, algorithm.upper())().to_dict():
        assert f"--{name.replace('_', '-')} " in text
    assert "X [" not in text  # a flag whose help is only its default


def test_train_then_eval(run):
    run(f"train ppo {TINY} --out a")
    result = json.loads(run("eval a --episodes 3 --json"))
    assert result["returns"] == minirl.evaluate(minirl.load("a"), "CartPole-v1", 3).returns
    assert result["mean_return"] == np.mean(result["returns"])


def test_flags_override_the_file_and_the_saved_settings_repeat_the_run(run):
    Path("s.toml").write_text(SETTINGS, encoding="utf-8")
    run("train --config s.toml --lr linear:0.02,0 --hidden-sizes 8 8 --steps 1_50 --out a")
    saved = saved_settings("a")
    assert (saved["lr"], saved["hidden_sizes"], saved["steps"]) == ("linear:0.02,0.0", [8, 8], 150)
    assert saved["rollout_length"] == 8
    assert {"torch", "gymnasium", "minirl-conformance"} <= saved["versions"].keys()
    run("train --config a/settings.toml --out b")
    assert same_weights(minirl.load("a"), minirl.load("b"))


def test_files_from_windows_editors_load_the_same_or_say_why_not(run):
    windows = SETTINGS.replace("\n", "\r\n")
    spellings = [SETTINGS.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")]
    for number, raw in enumerate(spellings):
        Path("s.toml").write_bytes(raw)
        run(f"train --config s.toml --out {number}")
        assert saved_settings(str(number)) == saved_settings("0")
    Path("s.toml").write_bytes(windows.encode("cp1252"))
    assert "not UTF-8 (line 4)" in run("train --config s.toml", code=2)
    Path("s.toml").write_text('out = "C:\\Users"')
    assert "backslashes" in run("train --config s.toml", code=2)


def test_all_mistakes_are_listed_together_before_anything_is_written(run):
    flags = "--gamma 2 --burn-in 3 --buffer-size 10 --seed -1 --out a"
    printed = run(f"train dqn --env CartPole-v1 {flags}", code=2)
    for part in ("--steps", "gamma must", "burn_in has no effect", "'capacity'", "seed must"):
        assert part in printed
    assert not Path("a").exists()


def test_a_run_is_never_overwritten_unasked(run):
    run(f"train ppo {TINY} --out a")
    before = Path("a/checkpoint.pt").read_bytes()
    assert "--resume" in run(f"train ppo {TINY} --out a --seed 1", code=1)
    assert Path("a/checkpoint.pt").read_bytes() == before
    run("train --resume --out a --steps 300")
    assert read_metrics(Path("a"))[-1]["steps"] >= 300


def test_own_env_and_encoder_are_imported_only_when_they_are_named_again(run):
    Path("own_code.py").write_text(OWN_CODE)
    env, encoder = "--env own_code.py:make", "--encoder own_code.py:Encoder"
    run(f"train dqn {env} --env-kwargs limit=3 {encoder} --steps 50 --out a")
    assert "--encoder" in run(f"eval a {env}", code=1)
    assert "own_code.py:make" in run(f"eval a {encoder}", code=2)
    assert "never imported unasked" in run("train --resume --out a", code=2)
    assert json.loads(run(f"eval a {env} {encoder}"))["mean_length"] == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_of_an_algorithm_trains_with_its_edits_and_its_checkpoint_loads(algorithm, run):
    source = Path(minirl.__file__).with_name(f"{algorithm}.py").read_text(encoding="utf-8")
    edited = source.replace(
        "    gamma: Fraction", "    extra: Count = 1  # new\n    gamma: Fraction"
    )
    edited = edited.replace(
        "run.iterations():\n", "run.iterations():\n        run.log(x=config.extra)\n"
    )
    copy = Path(f"my_{algorithm}.py")
    copy.write_text(edited, encoding="utf-8")
    run(f"train {copy} {TINY} --extra 7 --out a")
    assert read_metrics(Path("a"))[-1]["x"] == 7
    copy.unlink()
    assert json.loads(run("eval a --episodes 1"))["mean_return"] > 0


def test_progress_is_plain_in_a_log(run):
    devices, line = run(f"train ppo {TINY}").splitlines()
    assert devices == "Training with one learner on cpu"
    assert line.startswith("100%")
    assert line.isprintable()


@pytest.mark.nightly
def test_a_copy_reaches_other_learners_and_only_the_first_reports(tmp_path):
    (tmp_path / "mine.py").write_bytes(Path(minirl.__file__).with_name("ppo.py").read_bytes())
    command = [*MINIRL, "train", "mine.py", *TINY.split(), "--learners=2", "--device=cpu"]
    log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT).decode()
    devices, line = log.splitlines()
    assert devices == "Training with 2 learners on cpu, over gloo"
    assert line.startswith("100%")
    assert line.isprintable()


def test_plot_puts_seeds_in_one_band_and_names_what_differs(run):
    for name, flags in {"a": "--seed 0", "b": "--seed 1", "c": "--gamma 0.5"}.items():
        run(f"train ppo {TINY} --steps 400 --log-every-steps 1 {flags} --out runs/{name}")
    groups = plot.group_by_settings(sorted(Path("runs").iterdir()), "mean_return")
    sizes = {label: len(curves) for label, curves in groups.items()}
    assert sizes == {"ppo on CartPole-v1, gamma=0.99": 2, "ppo on CartPole-v1, gamma=0.5": 1}
    run("plot runs --out curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "What is logged" in run("plot runs --metric reward", code=2)


def test_the_band_is_the_range_of_the_runs_that_got_so_far():
    curves = [np.array([[0, 10, 20], [0, 2, 4.0]]), np.array([[0, 10], [2, 6.0]])]
    assert plot.band(curves).tolist() == [[0, 10, 20], [0, 2, 4], [1, 4, 4], [2, 6, 4]]


@pytest.mark.parametrize(
    ("missing", "command", "extra"),
    [
        ("matplotlib.figure", "plot a", "plot"),
        ("ale_py", "train ppo --env ALE/Unregistered-v5 --steps 1", "atari"),
    ],
)
def test_a_missing_extra_says_what_to_install(missing, command, extra, run, monkeypatch, capsys):
    run(f"train ppo {TINY} --steps 400 --out a")
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(command.split()) != 0
    assert f".[{extra}]" in capsys.readouterr().err


def test_env_arguments_come_back_as_they_were_given(run):
    Path("echo.py").write_text(ECHO)
    run("train ppo --env echo.py:make --env-kwargs a=(1,[3]) b={1:None} c='none' --steps 1 --out a")
    run("eval a --env echo.py:make --episodes 1")
    run("train --resume --env echo.py:make --out a --steps 2000")
    assert set(Path("seen").read_text().splitlines()) == {
        "{'a': (1, [3]), 'b': {1: None}, 'c': 'none'}"
    }

    minirl.train(minirl.PPO(), "echo.py:make", 1, env_kwargs={"a": np.ones(2)}, out="b")
    assert "give it again" in run("eval b --env echo.py:make", code=2)
    run("eval b --env echo.py:make --env-kwargs a=1 --episodes 1")


def test_a_run_that_died_on_its_first_step_leaves_the_folder_free(run):
    Path("swapped.py").write_text(SWAPPED)
    assert "info last" in run("train ppo --env swapped.py:make --steps 1 --out a", code=1)
    run(f"train ppo {TINY} --out a")


def test_mistaken_resumes_and_untrained_policies_are_explained(run):
    assert "no checkpoint to resume" in run("train --resume --out a", code=1)
    assert "untrained" in run(f"train dqn {TINY} --out a")
    assert "is a run of dqn" in run("train ppo --resume --out a", code=2)
    assert "nothing is left to do" in run("train --resume --out a --steps 10")
    assert "CartPole-v1?" in run("train ppo --env CartPole --steps 1", code=2)
    printed = run(f"train ppo {TINY} --out= --seed 1e30", code=2)
    assert "out must" in printed
    assert "seed must" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train ppo --steps 9 --env ./envs/maze:Maze", "has to end in .py"),
        ("train ppo --steps 9 --env :Maze", "module:name or file.py:name"),
        ("train ppo --steps 9 --env ALE/Pong-v5 --conv-layers 9,4,2 99999999,4,2", "GB of memory"),
        ("train ppo --steps 9 --env CartPole-v1 --out file/run", "cannot write"),
        ("nightly --smoke --out file", "a folder is needed"),
        ("plot . --out file/curves.png", "cannot write"),
        ("audit --json file/a.json -- python", "cannot write"),
        ("check --json file/a.json", "cannot write"),
        ("check --junitxml .", "a file is needed"),
    ],
)
def test_a_mistake_gets_a_message_before_the_work(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(command.split()))
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "env.py").write_text("from tests.helpers import Wander")
    (home / "a.toml").write_text('env = "~/env.py:Wander"\nout = "~/a"\nrollout_length = 8')
    for command in (
        "train ppo --config=~/a.toml --steps=50 --keep-checkpoints=1",
        "train --resume --out=~/a --env=~/env.py:Wander --steps=150",
        "train ppo --config=~/a.toml --steps=50 --start-from=~/a --out=~/b",
        "eval ~/a --env=~/env.py:Wander",
        "plot ~/a --out=~/a.png",
        "new-adapter ~/adapter.py",
    ):
        assert main(command.split()) == 0
    [steps] = minirl.checkpoints("~/a")
    minirl.load("~/a", checkpoint=steps).save("~/a.pt")
    assert {"a", "b", "a.png", "a.pt", "adapter.py"} <= {path.name for path in home.iterdir()}
    assert list(tmp_path.iterdir()) == [home]

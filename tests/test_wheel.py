"""The wheel, installed in a new environment and used in an empty folder."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import nightly
from tests.test_docs import BLOCK

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The new environment's scripts. It borrows the dependencies from this one, and no more."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", ROOT]
    subprocess.run(build, check=True, capture_output=True)  # the sdist, and the wheel from that
    venv.create(folder / "env")
    paths = sysconfig.get_paths("venv", {"base": folder / "env", "platbase": folder / "env"})
    pip = [sys.executable, "-m", "pip", f"--python={folder / 'env'}", "install", "--no-deps"]
    subprocess.run([*pip, "--no-index", *folder.glob("*.whl")], check=True, capture_output=True)
    # A folder named in a .pth file has its own .pth files, such as the checkout's, left unread.
    Path(paths["purelib"], "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    return Path(paths["scripts"])


@pytest.fixture
def run(installed, tmp_path):
    # The user's own pytest settings must not reach the suites.
    (tmp_path / "conftest.py").write_text("raise RuntimeError")
    clean = {name: value for name, value in os.environ.items() if "PYT" not in name}

    clean["PATH"] = f"{installed}{os.pathsep}{clean['PATH']}"

    def run(program, *arguments, code=0):
        command = [installed / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    return run


def test_it_is_the_wheel_that_runs(run):
    assert str(ROOT / "minirl") not in run("python", "-c", "import minirl; print(minirl.__file__)")


def test_a_plain_copy_of_the_source_trains(tmp_path):
    hide_metadata = (
        "from importlib.metadata import Distribution as D; find = D.from_name; "
        "D.from_name = lambda name: find(name.replace('minirl', 'not-installed')); "
    )
    script = hide_metadata + "from minirl.cli import main; raise SystemExit(main())"
    arguments = ["train", "ppo", "--env=CartPole-v1", "--steps=1", f"--out={tmp_path}"]
    assert subprocess.call([sys.executable, "-c", script, *arguments], cwd=ROOT) == 0


@pytest.mark.nightly
def test_audit(run, tmp_path):
    """The script runs in another environment than the audit."""
    script = ROOT / "nightly" / "audit" / "trainers" / "rainbow_dqn.py"
    output = run("minirl", "audit", "--html=a.html", "--", sys.executable, script)
    assert output.startswith("DQN")
    assert "target_period" in (tmp_path / "a.html").read_text()


def test_check(run):
    assert "1 pass" in run("minirl", "check", "-k", "test_reward[ppo]")


@pytest.mark.parametrize("preset", ["ppo-cartpole", nightly("appo-cartpole")])
def test_train_and_eval(preset, run):
    run("minirl", "train", f"--preset={preset}", "--steps=500", "--out=a")
    assert json.loads(run("minirl", "eval", "a"))["mean_return"] > 0


@pytest.mark.nightly
def test_nightly(run, tmp_path):
    assert "1 passed" in run("minirl", "nightly", "--smoke", "-k", "dqn-cartpole", "--out=n")
    assert (tmp_path / "n" / "report.html").exists()


@pytest.mark.nightly
def test_the_page_on_the_gate_leads_from_a_script_to_a_pass_and_two_failures(run, tmp_path):
    page = (ROOT / "docs" / "gate.md").read_text(encoding="utf-8")
    blocks = {title: code for _, title, code in BLOCK.findall(page)}
    for name in "env.py", "train.py", "jobs.toml", "own.toml":
        (tmp_path / name).write_text(blocks[name])
    accept, night = (line.split() for line in re.findall(r"(?m)^\$ (.*)", page))
    assert f"run: {' '.join(night)}\n" in blocks["nightly.yml"]
    assert "now the baseline" in run(*accept)
    assert "PASSED match" in run(*night)
    for name in "env.py", "train.py":
        old, new = (line[1:] for line in blocks[f"break {name}"].splitlines())
        (tmp_path / name).write_text(blocks[name].replace(old, new))
        print(printed := run(*night, code=1))
        assert "learning speed failed" in printed
        (tmp_path / name).write_text(blocks[name])
    assert "PASSED match-ppo" in run("minirl", "nightly", "--jobs=own.toml")

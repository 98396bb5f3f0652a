"""`minirl nightly --jobs`: the file of jobs, any command as a job, and its verdicts."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import tomli_w

from minirl.cli import main
from minirl.nightly import provenance
from minirl.nightly.history import read_history
from minirl.nightly.jobs import read_jobs
from nightly.audit.planted import FAULTS, write_trainer
from nightly.kills import wait_until
from tests.helpers import MINIRL

# Its score rises to 100 by step 500 / SPEED, with a little noise.
TRAINER = """
import json, os, random, sys, time
from speed import NOISE, SPEED
seed, out = int(sys.argv[1]), sys.argv[2]
random.seed(f"{seed} {SPEED}")
offset, began = random.gauss(0, NOISE), time.time()
time.sleep(float(os.environ.get("NAP", 0)))
with open(f"{out}/log.jsonl", "w") as log:
    for step in range(10, 1001, 10):
        print(json.dumps(dict(step=step, score=min(100, SPEED * step / 5) + offset)), file=log)
seen = dict(words=sys.argv[3:], cards=os.environ["CUDA_VISIBLE_DEVICES"], span=[began, time.time()])
json.dump(seen, open(f"{out}/seen", "w"))
"""
HANGS = """
import subprocess, sys, time
sleeper = [sys.executable, "-c", "import time; time.sleep(99)"]
away, bare = subprocess.Popen(sleeper, start_new_session=True), subprocess.Popen(sleeper, env={})
print(away.pid, bare.pid, file=open("pid", "w"), flush=True)
time.sleep(99)
"""
COMMAND = [sys.executable, "-B", "train.py", "{seed}", "{out}"]
JOB = dict(command=COMMAND, scores="log.jsonl", score="score", seeds=3)
TRAINED = dict(algorithm="ppo", env="CartPole-v1", steps=300, rollout_length=8, log_every_steps=1)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A project with a trainer. The command is run from elsewhere."""
    (home := tmp_path / "my project").mkdir()
    (home / "train.py").write_text(TRAINER)
    set_speed(home, 1)
    monkeypatch.chdir(tmp_path)
    return home


def set_speed(home, speed, noise=1):
    (home / "speed.py").write_text(f"SPEED, NOISE = {speed}, {noise}")


def write_jobs(home, **jobs):
    (home / "jobs.toml").write_text(tomli_w.dumps({"jobs": jobs}))


def night(home, *flags):
    """-> the exit code, and the results by job."""
    code = main(["nightly", f"--jobs={home / 'jobs.toml'}", "--out=out", *flags])
    report = Path("out/results.json")
    return code, report.exists() and json.loads(report.read_text())["results"]


def commit(home):
    git = ["git", "-C", home, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ["init"], ["add", "."], ["commit", "--allow-empty", "-m", "a change"]:
        subprocess.run([*git, *words], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()


@pytest.mark.skipif(not shutil.which("git"), reason="makes commits")
def test_a_slow_decline_adds_up_and_every_report_names_its_commits(home, monkeypatch):
    """The area under the curve is 100 - 25 / SPEED, and a tenth of the rise is 9.8."""
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    write_jobs(home, a=JOB | dict(baseline="baselines/a.json", threshold=90))
    code, results = night(home)
    assert (code, results["a"]["outcomes"]) == (1, [])
    assert "run once with --accept" in results["a"]["message"]
    assert night(home, "--accept")[0] == 0
    accepted, commits, codes = (home / "baselines/a.json").read_text(), [], []
    assert len(json.loads(accepted)["seeds"]) == 6
    for speed in 0.9, 0.8, 0.6, 0.55:
        set_speed(home, speed)
        commits.append(commit(home))
        code, results = night(home)
        codes.append(code)
    assert codes == [0, 0, 1, 1]
    assert (home / "baselines/a.json").read_text() == accepted
    [failure] = ElementTree.parse("out/junit.xml").findall(".//failure")
    page, summary = Path("out/report.html").read_text(), Path("summary.md").read_text()
    for text in results["a"]["message"], failure.text, page, summary:
        assert "learning speed failed" in text
        assert "final score passed" in text
        assert f"last good commit is {commits[1]}" in text
        assert f"first bad one is {commits[2]}" in text
    assert page.count("<polyline") == 3
    assert "<polygon" in page


def test_a_baseline_holds_for_one_score_and_all_its_seeds_meet_the_threshold(home):
    gated = JOB | dict(baseline="a.json")
    write_jobs(home, a=gated)
    assert night(home, "--accept")[0] == 0
    write_jobs(home, a=gated | dict(score="step"), b=JOB | dict(threshold=1, min_steps=2000))
    messages = [result["message"] for result in night(home)[1].values()]
    assert all(map(str.__contains__, messages, ["of another score", "before min_steps"]))
    (home / "train.py").write_text(TRAINER.replace("+ offset", "- 20 * (seed > 2)"))
    write_jobs(home, a=gated | dict(threshold=90))
    assert "a missed 90" in night(home, "--accept")[1]["a"]["message"]


def test_no_report_replaces_a_file_of_the_users(home):
    write_jobs(home, a=JOB | dict(threshold=1))
    Path("out").mkdir()
    Path("out/results.md").write_text("mine")
    assert night(home) == (1, False)
    assert Path("out/results.md").read_text() == "mine"


def test_a_seed_is_not_reused_if_the_code_changed_while_it_ran(home):
    (home / "train.py").write_text(TRAINER + "open('speed.py', 'a').write(' ')")
    write_jobs(home, a=JOB | dict(threshold=90, seeds=1, depends_on=[]))
    for _ in range(2):
        set_speed(home, 1)
        assert "reused" not in night(home)[1]["a"]


def test_too_few_seeds_are_no_pass(home):
    write_jobs(home, a=JOB | dict(baseline="a.json", tolerance=0.001))
    assert night(home, "--accept")[0] == 0
    code, results = night(home)
    assert (code, results["a"]["verdict"], len(results["a"]["outcomes"])) == (3, "undecided", 6)
    assert "It would take about seeds = " in results["a"]["message"]
    assert len(ElementTree.parse("out/junit.xml").findall(".//failure")) == 1


def test_neither_a_miss_nor_another_file_becomes_a_baseline(home):
    missing, other = dict(baseline="a.json", threshold=200), dict(baseline="speed.py")
    write_jobs(home, a=JOB | missing, b=JOB | other)
    code, results = night(home, "--accept")
    assert code == 1
    assert "a missed 200" in results["a"]["message"]
    assert "is no baseline" in results["b"]["message"]
    assert not (home / "a.json").exists()
    assert (home / "speed.py").read_text().startswith("SPEED")


@pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
def test_a_result_is_reused_only_if_all_that_it_depends_on_is_known_and_the_same(home, monkeypatch):
    job = JOB | dict(threshold=90, seeds=1)
    (home / "data").mkdir()
    (home / "data" / "map.txt").write_text("a")
    (home.parent / "far").mkdir()
    (home / "near").symlink_to(home.parent / "far")
    (home / "loop").symlink_to(home)
    write_jobs(home, unknown=job, known=job | dict(depends_on=["data"]))

    def reused():
        return [name for name, result in night(home)[1].items() if result.get("reused")]

    assert [reused(), reused()] == [[], ["known"]]
    for change in (
        lambda: (home / "data" / "map.txt").write_text("b"),
        lambda: set_speed(home, 2),  # which depends_on does not list
        lambda: (home.parent / "far" / "env.py").write_text("behind a link"),
        lambda: monkeypatch.setattr(provenance, "_versions_around", lambda _: "newer"),
    ):
        change()
        assert [reused(), reused()] == [[], ["known"]]


@pytest.mark.skipif(sys.platform == "win32", reason="its programs have no first line")
def test_the_versions_are_those_of_the_commands_own_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (script := tmp_path / "bin" / "trainer").write_text(f"#!{tmp_path}/bin/python\n")
    [site] = tmp_path.glob("lib/*/site-packages")
    (site / "sim-1.5.dist-info").mkdir()
    (site / "sim-1.5.dist-info" / "METADATA").write_text("Name: sim\nVersion: 1.5\n")
    assert provenance._versions_around(str(script)).endswith("['sim 1.5']\n")
    assert provenance._versions_around("/bin/sh") is None


def test_the_trainer_fails_once_the_users_env_is_broken(home):
    source = "import gymnasium as gym\ndef make(): return gym.make('CartPole-v1')"
    (home / "env.py").write_text(source)
    job = dict(settings=TRAINED | dict(env="env.py:make"), seeds=1, episodes=1, threshold=5)
    write_jobs(home, a=job | dict(recent_episodes=3))
    assert night(home)[0] == 0
    (home / "env.py").write_text(source.replace("')", "', max_episode_steps=4)"))
    code, results = night(home)
    assert (code, results["a"]["outcomes"][0]["score"]) == (1, 4)


def test_one_jobs_trouble_stops_no_other_and_leaves_no_process(home):
    job, words = JOB | dict(threshold=90), ["a b", "$HOME; touch x", "{other}"]

    def running(source):
        return job | dict(command=[sys.executable, "-c", source, "{seed}", "{out}"])

    hangs, silent = running(HANGS) | dict(max_minutes=0.03), running("pass")
    sound = job | dict(command=[*COMMAND, *words])
    write_jobs(home, a=running("1 / 0"), b=hangs, c=job | dict(gpus=99), d=silent, e=sound)
    code, results = night(home)
    assert (code, results["e"]["verdict"]) == (1, "passed")
    reasons = "ZeroDivisionError", "after max_minutes = 0.03", "needs 99 GPU(s)", "no file in"
    assert all(map(str.__contains__, (results[name]["message"] for name in "abcd"), reasons))
    assert [path.name for path in Path("out/b").glob("*.log")] == ["seed-0.log"]
    wait_until(lambda: has_ended(home))
    assert json.loads(Path("out/e/seed-0/seen").read_text())["words"] == words


def has_ended(home):
    pids = set(map(int, (home / "pid").read_text().split()))
    running = (p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie")
    return pids.isdisjoint(process.pid for process in running)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_night_that_is_ended_leaves_no_process_and_no_pass(ending, home):
    command = [sys.executable, "-c", HANGS, "{seed}", "{out}"]
    write_jobs(home, a=JOB | dict(command=command, threshold=1), b=JOB | dict(threshold=1))
    with subprocess.Popen([*MINIRL, "nightly", "--jobs", home / "jobs.toml", "--out=out"]) as run:
        wait_until(lambda: (home / "pid").exists() and (home / "pid").read_text())
        getattr(run, ending)()
    assert run.returncode != 0
    wait_until(lambda: has_ended(home))
    assert len(ElementTree.parse("out/junit.xml").findall(".//failure")) == 2


def test_jobs_share_the_cards_and_no_card_is_given_twice(home, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "card")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setenv("NAP", "1")
    job = JOB | dict(threshold=90, seeds=2)
    write_jobs(home, one=job | dict(gpus=1), both=job | dict(gpus=2, seeds=1))
    assert night(home, "--parallel=3")[0] == 0
    seen = [json.loads(path.read_text()) for path in sorted(Path("out").glob("*/*/seen"))]
    assert [len(run["cards"].split(",")) for run in seen] == [2, 1, 1]
    for card in "47":
        spans = sorted(run["span"] for run in seen if card in run["cards"])
        assert all(before[1] <= after[0] for before, after in pairwise(spans))
    assert {run["cards"] for run in seen[1:]} == {"4", "7"}


def test_a_wrong_formula_fails_before_any_seed(home):
    write_trainer(home, "rainbow_dqn", FAULTS["q-time-limit-as-termination"].edits)
    command = [sys.executable, "-c", "import runpy, sys; del sys.argv[1:]; "]
    command[-1] += "runpy.run_path('train.py', run_name='__main__')"
    write_jobs(home, a=JOB | dict(command=[*command, "{seed}", "{out}"], threshold=1, audit=True))
    code, results = night(home)
    assert code == 1
    assert "time_limit: truncation treated as termination (train.py:" in results["a"]["message"]
    assert not list(Path("out/a").glob("seed-*"))


@pytest.mark.nightly
def test_the_trainer_is_audited_on_the_users_env(home):
    source = "from minirl.envs.tasks import CueRecall\nclass Mine(CueRecall): pass"
    (home / "env.py").write_text(source)
    settings = dict(algorithm="ppo", env="env.py:Mine", steps=5000, gamma=0.9)
    job = dict(settings=settings, seeds=1, threshold=0)
    write_jobs(home, a=job | dict(audit=True), b=job | dict(audit=["--expect", "gamma=0.5"]))
    results = night(home)[1]
    assert results["a"]["verdict"] == "passed", results["a"]["message"]
    assert "expect_gamma" in results["b"]["message"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(treshold=1), "no key 'treshold'; the nearest is 'threshold'"),
        (dict(threshold="high"), "threshold must be a number"),
        (dict(threshold=None), "a threshold, a baseline or both"),
        (dict(command="python train.py {seed} {out}"), "command must be a list of words"),
        (dict(command=["python", "{out}"]), "command must hold {seed}"),
        (dict(command=["no-such", "{seed}", "{out}"]), "no such program"),
        (dict(scores="../log.csv"), "scores must name files inside"),
        (dict(scores="**.csv"), "** must stand alone"),
        (dict(score=None), "score must name the tag"),
        (dict(audit=["--nonsense"]), "no option of `minirl audit`"),
        (dict(scales="nope"), "scales must name a job"),
        (dict(seeds=0), "seeds must be a count"),
        (dict(seeds=[1, 1]), "different numbers"),
        (dict(tolerance=0.2), "tolerance has no effect without baseline"),
        (dict(episodes=3), "episodes has no effect without settings"),
        (dict(depends_on=["nothing/*"]), "depends_on has 'nothing/*'"),
        (dict(like=["mine"]), "like must name another job"),
        (dict(home="/"), "no key 'home'"),
        (dict(settings=TRAINED), "either a command or the settings"),
    ],
)
def test_a_mistake_is_named_with_its_job_before_anything_runs(changes, words, home, capsys):
    job = {key: x for key, x in (JOB | dict(threshold=1) | changes).items() if x is not None}
    write_jobs(home, first=JOB | dict(threshold=1), mine=job)
    assert night(home) == (2, False)
    assert any("job mine: " in x and words in x for x in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(learning_rate=1), "the nearest is 'lr'"),
        (dict(env="CartPole-v9"), "is not registered"),
        (dict(model="net.py:Net"), "no such file"),
        (dict(seed=3), "seed is filled in"),
        (dict(device="auto"), "settings.device must be"),
    ],
)
def test_so_is_one_in_the_trainers_settings(settings, words, home, capsys):
    write_jobs(home, mine=dict(settings=TRAINED | settings, threshold=1))
    assert night(home) == (2, False)
    assert any("job mine: " in x and words in x for x in capsys.readouterr().err.splitlines())


def test_only_jobs_with_a_baseline_share_the_false_alarms(home):
    write_jobs(
        home, a=JOB | dict(baseline="a"), b=JOB | dict(baseline="b"), c=JOB | dict(threshold=1)
    )
    assert read_jobs(home / "jobs.toml")["a"].gated_jobs == 2


def test_the_history_of_an_earlier_release_opens_and_is_kept(home):
    old = dict(job="a", seed=0, date="2026-01-01", commit="abc", hardware="2 cores", score=500.0)
    old |= dict(fingerprint="0123", steps_to_threshold=None, steps_per_second=9.5)
    Path("history.jsonl").write_text(json.dumps(old) + "\n")
    write_jobs(home, a=JOB | dict(threshold=90, seeds=1))
    assert night(home, "--history=history.jsonl")[0] == 0
    assert read_history(Path("history.jsonl"))[0] == old
    assert "2026-01-01, abc, seed 0: never" in Path("out/report.html").read_text()


def test_one_line_makes_the_jobs_tests(home):
    write_jobs(
        home,
        good=JOB | dict(threshold=90),
        bad=JOB | dict(threshold=200),
        other=JOB | dict(threshold=1),
    )
    line = "from minirl.nightly import nightly_tests\ntest_job = nightly_tests('jobs.toml')"
    (home / "test_mine.py").write_text(line)
    command = [sys.executable, "-m", "pytest", "-k", "not other"]
    printed = subprocess.run(command, cwd=home, capture_output=True, text=True).stdout
    assert "FAILED test_mine.py::test_job[bad]" in printed
    assert "1 failed, 1 passed, 1 deselected" in printed
    assert [*json.loads((home / "runs/nightly/results.json").read_text())["results"]] == [
        "good",
        "bad",
    ]

"""`minirl nightly`: its profiles, its verdicts, and continuing after an interruption."""

import dataclasses
import itertools
import json
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import torch

import minirl.ppo
from minirl.cli import main
from minirl.errors import MinirlWarning, TrainingError
from minirl.nightly import charts, convergence, provenance
from minirl.nightly.history import add_to_history, read_history
from minirl.nightly.jobs import PROFILES, NightlyJob, nightly_jobs
from minirl.nightly.report import write_report
from minirl.store.runfiles import read_metrics
from nightly.checking import check_on
from nightly.kills import wait_until
from tests.helpers import MINIRL, nightly

SETTINGS = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 600, "rollout_length": 8}
JOB = NightlyJob(
    name="job",
    profile="cpu",
    settings=SETTINGS | {"log_every_steps": 1},
    seeds=[0],
    threshold=5,  # no CartPole episode is shorter
    source="<b>text</b>",
    stop_early=True,
    recent_episodes=3,
    episodes=2,
)


@pytest.fixture
def night(capfd, pytestconfig):
    """Runs `minirl nightly`: here, or in the whole matrix in a process of its own."""

    def night(*arguments):
        if pytestconfig.getoption("--whole-matrix"):
            return subprocess.run([*MINIRL, "nightly", *arguments], capture_output=True, text=True)
        code = main(["nightly", *arguments])
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return night


# Other tests have run what the rest would. In smoke, a job for four GPUs is the one for two.
EVERY_JOB = "not (kills or test_stops or 8_actors or test_the_audit or whole_matrix or 4-gpus)"
A_SAMPLE = "test_job and (ppo-cartpole or dqn-tic-tac-toe)"


@pytest.mark.parametrize(
    ("profile", "selection"),
    [("cpu", A_SAMPLE), *(nightly(profile, EVERY_JOB) for profile in PROFILES)],
    ids=["sample", *PROFILES],
)
def test_jobs_run_in_smoke_and_are_labelled_so(profile, selection, night, tmp_path):
    done = night("--smoke", f"--profile={profile}", f"--out={tmp_path}", "-k", selection)
    assert done.returncode == 0, done.stdout
    assert "proves no convergence" in done.stdout
    assert "proves no convergence" in (tmp_path / "report.html").read_text()
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    ran = {result["job"]["name"] for result in results.values() if "job" in result}
    jobs = [job for job in nightly_jobs().values() if job.profile == profile and job.gpus < 4]
    assert {job.name for job in jobs} <= ran if selection == EVERY_JOB else "ppo-cartpole" in ran
    assert all("cores of" in result["hardware"] for result in results.values())
    table = (tmp_path / "results.md").read_text()
    assert "proves no convergence" in table
    assert all(f"`{name.removeprefix('test_')}`" in table for name in results)
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")) == len(results)
    assert not (tmp_path / "history.jsonl").exists()
    assert all("scaling" in results[f"test_job[{job.name}]"] for job in jobs if job.scales)

    refused = night(f"--profile={profile}", f"--out={tmp_path}")
    assert "holds a smoke run" in refused.stderr


@pytest.mark.parametrize(
    ("verdict", "device", "is_green"),
    [
        ("pass", "cuda:0", True),
        ("unread", "cuda:0", False),
        ("pass", "cpu", False),
        ("pass", "", False),
    ],
)
def test_a_gpu_job_needs_each_rule_read_on_the_card(verdict, device, is_green, tmp_path):
    read = dict(rule="ratio", case="ppo", evidence="audit", verdict="pass", device="cuda:0")
    cells = [read | dict(rule="gae", verdict=verdict, device=device), read]

    def minirl_check(command):
        (tmp_path / "r.json").write_text(json.dumps({"results": cells, "evidence": "both"}))
        return 0

    outcome = nullcontext() if is_green else pytest.raises(AssertionError, match="gae")
    with patch("subprocess.call", minirl_check), outcome:
        check_on("cuda", [], tmp_path / "r", note=dict)


def test_a_night_in_which_no_job_ran_fails_whatever_the_shell_says(night, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    skipped = "--smoke", "--profile=gpu-quick", "-k", "part4 and ppo"
    done = night(*skipped, f"--out={tmp_path}")
    assert done.returncode != 0
    assert "2 skipped" in done.stdout
    assert "No job was run" in json.loads((tmp_path / "results.json").read_text())["trouble"]


@pytest.mark.parametrize("profile", PROFILES)
def test_every_job_has_a_time(profile, night):
    listed = night(f"--profile={profile}", "--list", "--all")
    assert listed.returncode == 0, listed.stdout
    assert re.findall(r"(\S+) +\? min", listed.stdout) == []


def test_every_job_has_valid_settings_and_a_small_smoke_test():
    for job in nightly_jobs().values():
        assert convergence.as_smoke_test(job).learners <= 2, job.name


def test_a_job_asks_for_gpus_only_if_it_trains_on_one():
    for job in nightly_jobs().values():
        assert bool(job.gpus) == ("cuda" in job.settings.get("device", "cpu")), job.name


@pytest.mark.skipif(torch.cuda.device_count() >= 4, reason="this machine has the GPUs")
def test_a_profile_without_its_gpus_fails_at_once(night, tmp_path):
    done = night("--profile=multi-gpu", f"--out={tmp_path}")
    assert done.returncode == 1
    reason = f"needs 4 GPU(s), and {torch.cuda.device_count()} found"
    assert reason in done.stdout
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert all(r["verdict"] == "skipped" and reason in r["message"] for r in results.values())
    assert reason in (tmp_path / "report.html").read_text()
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == len(results) > 9


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
def test_a_night_that_is_stopped_says_so_and_is_not_taken_over_by_smoke(night, tmp_path):
    arguments = "-k", "test_job and -cartpole", f"--out={tmp_path}"
    with subprocess.Popen([*MINIRL, "nightly", *arguments], stdout=subprocess.DEVNULL) as running:
        wait_until((tmp_path / "ppo-cartpole/seed-100/metrics.jsonl").exists)
        running.terminate()
    assert running.returncode != 0
    report = json.loads((tmp_path / "results.json").read_text())
    assert [result["verdict"] for result in report["results"].values()] == ["not run"] * 3
    assert report["trouble"] in (tmp_path / "results.md").read_text()
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 3
    assert "holds a full run" in night("--smoke", *arguments).stderr


def test_a_second_night_marks_what_it_reuses_and_adds_no_history(night, tmp_path):
    for is_reused in None, True:
        assert night("-k", "dqn-cue-recall-control", f"--out={tmp_path}").returncode == 0
        report = json.loads((tmp_path / "results.json").read_text())
        [result] = report["results"].values()
        assert (result.get("reused"), report["trouble"]) == (is_reused, None)
        assert result["commit"] in (page := (tmp_path / "report.html").read_text())
        assert ("Reused" in page) == bool(is_reused)
        assert len(read_history(tmp_path / "history.jsonl")) == 2  # its seed, and its verdict


def test_the_list_has_times_and_one_game_a_night(night):
    tonight, everything = (night("--profile=gpu", "--list", *more) for more in ([], ["--all"]))
    games = "breakout", "beamrider", "qbert", "spaceinvaders"
    assert sorted(tonight.stdout.count(game) for game in games) == [0, 0, 0, 2]
    assert [everything.stdout.count(game) for game in games] == [2] * 4
    assert tonight.stdout.count("pong") == everything.stdout.count("pong") > 0
    assert re.search(r"ppo-pong-84\] +\d+ min", tonight.stdout)


def test_the_history_shows_a_decline_and_a_miss(tmp_path):
    outcome, history = convergence.run_seed(JOB, 0, tmp_path), tmp_path / "history.jsonl"
    for day, steps in enumerate([100, 200, None], start=1):
        dated = dataclasses.replace(outcome, date=f"2030-01-0{day}", steps_to_threshold=steps)
        add_to_history(history, [dated])
    to_threshold, speed = charts.trends(read_history(history), JOB)
    assert [dot["x"] for dot in speed["dots"]] == [0, charts.WIDTH / 2, charts.WIDTH]
    heights = [charts.TREND_HEIGHT - dot["y"] for dot in to_threshold["dots"]]
    assert heights[1] == pytest.approx(2 * heights[0], abs=0.2)
    assert [dot["missed"] for dot in to_threshold["dots"]] == [False, False, True]
    control = dataclasses.replace(JOB, must_miss=True)  # for which a miss is no bad news
    assert charts.trends(read_history(history), control) == [speed]


def test_a_job_stops_at_its_threshold_and_one_out_of_reach_is_missed(tmp_path):
    easy = convergence.run_seed(JOB, 0, tmp_path)
    assert easy.meets(JOB)
    assert easy.steps < 600
    cautious = dataclasses.replace(JOB, name="cautious", margin=500)
    assert convergence.run_seed(cautious, 0, tmp_path).steps >= 600
    hard = dataclasses.replace(JOB, name="hard", threshold=501)
    missed = convergence.run_seed(hard, 0, tmp_path)
    assert missed.steps >= 600
    assert not missed.meets(hard)
    assert not dataclasses.replace(missed, score=501).meets(hard)  # it takes both
    assert not dataclasses.replace(missed, training_score=501).meets(hard)


@pytest.fixture
def saved_policy_scores(monkeypatch):
    """Scripts the saved policy's episodes, a list for each round. -> the seeds of those played."""

    def script(checks, final):
        seeds, rounds = [], {False: iter(checks), True: iter(final)}

        def play(job, policy, episodes, seed):
            seeds.extend(range(seed, seed + episodes))
            returns = next(rounds[seed >= convergence.EVALUATION_SEED])
            return SimpleNamespace(returns=returns, lengths=[50] * episodes)

        monkeypatch.setattr(convergence, "_play", play)
        return seeds

    return script


def test_a_job_trains_on_until_the_policy_itself_is_clear_of_the_threshold(
    saved_policy_scores, tmp_path
):
    seeds = saved_policy_scores(checks=[[0, 0], [1, 21], [20, 21]], final=[[8, 8]])
    outcome = convergence.run_seed(JOB, 0, tmp_path)
    checks = [line for line in read_metrics(tmp_path / "job/seed-0") if "checked_return" in line]
    assert [line["checked_return"] for line in checks] == [0, 11, 20.5]
    assert all(b["steps"] - a["steps"] >= 100 for a, b in itertools.pairwise(checks))
    assert (outcome.steps, outcome.score) == (checks[-1]["steps"], 8)
    assert len(set(seeds)) == len(seeds) == 8


def test_two_learners_share_the_games_of_a_check(tmp_path):
    settings = JOB.settings | {"learners": 2}
    job = dataclasses.replace(JOB, settings=settings, threshold=-1000, episodes=8)
    outcome, folder = convergence.run_seed(job, 0, tmp_path), tmp_path / "job/seed-0"
    assert outcome.steps < 600
    policy, first = minirl.load(folder), convergence.CHECK_SEED + outcome.steps
    shares = [minirl.evaluate(policy, "CartPole-v1", 4, seed=first + n).returns for n in (0, 4)]
    assert sum(shares[0]) != sum(shares[1])
    assert read_metrics(folder)[-1]["checked_return"] == sum(map(sum, shares)) / 8


@pytest.mark.parametrize(
    ("final", "meets", "words"),
    [
        # Student's t is 12.706 for one degree of freedom, 3.1824 for three, 2.36462 for seven.
        ([[20, 21]], True, "14.15 to 26.85, 2 episodes"),
        ([[8, 10], [8, 10]], True, "7.163 to 10.84, 4 episodes"),
        ([[0, 9]] * 4, False, "0.4782 to 8.522, 8 episodes"),
    ],
)
def test_the_saved_policy_plays_on_while_its_verdict_is_in_doubt(
    final, meets, words, saved_policy_scores, tmp_path
):
    seeds = saved_policy_scores(checks=[[9, 9]], final=final)
    outcome = convergence.run_seed(JOB, 0, tmp_path)
    assert outcome.meets(JOB) == meets
    assert f"(95% interval {words})" in str(outcome)
    assert len(set(seeds)) == len(seeds)


def test_a_job_gives_up_only_if_it_is_behind_its_milestone(tmp_path):
    for score, gives_up in (5, False), (400, True):
        job = dataclasses.replace(JOB, name=f"{score}", threshold=501, milestone=[300, score])
        outcome = convergence.run_seed(job, 0, tmp_path)
        assert outcome.steps >= 300
        assert (outcome.steps < 600) == gives_up


def test_an_interrupted_job_continues_and_a_finished_one_is_kept(tmp_path, monkeypatch, capsys):
    settings = JOB.settings | {"checkpoint_every_steps": 1}
    job = dataclasses.replace(JOB, settings=settings, stop_early=False)

    def crash(watch, run):
        if run.steps > 300:
            raise MemoryError

    monkeypatch.setattr(convergence._Watch, "__call__", crash)
    with pytest.raises(MemoryError):
        convergence.run_seed(job, 0, tmp_path)
    monkeypatch.undo()
    early = read_metrics(tmp_path / "job/seed-0")
    outcome = convergence.run_seed(job, 0, tmp_path)
    assert f"resuming at step {early[-1]['steps']}" in capsys.readouterr().err
    again = convergence.run_seed(job, 0, tmp_path)
    assert (again, again.reused, outcome.reused) == (outcome, True, False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "paused"])
@pytest.mark.parametrize("change", ["settings", "code", "own algorithm", "no fingerprint"])
def test_work_from_another_fingerprint_is_set_aside(
    change, is_finished, tmp_path, monkeypatch, capsys
):
    own = Path(shutil.copy(minirl.ppo.__file__, tmp_path / "my_ppo.py"))
    settings = JOB.settings | ({"algorithm": str(own)} if change == "own algorithm" else {})
    known = dict(home=str(tmp_path), depends_on=[]) if change == "own algorithm" else {}
    job = dataclasses.replace(JOB, settings=settings, stop_early=False, **known)
    first = convergence.run_seed(job, 0, tmp_path, None if is_finished else convergence.is_halfway)
    if change == "settings":
        job = dataclasses.replace(job, settings=settings | {"lr": 0})
    elif change == "code":
        monkeypatch.setattr(provenance, "code_fingerprint", lambda: "another")
    elif change == "own algorithm":
        own.write_bytes(own.read_bytes() + b"# edited")
    else:
        (tmp_path / "job/seed-0.fingerprint").unlink()
    with pytest.warns(MinirlWarning, match="other code or settings"):
        assert not convergence.run_seed(job, 0, tmp_path).reused
    assert "resuming" not in capsys.readouterr().err
    assert read_metrics(tmp_path / "job/seed-0-superseded-1")[-1]["steps"] == first.steps


def test_the_fingerprint_follows_the_source_and_the_versions(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "PACKAGE", tmp_path)
    compute, found = provenance.code_fingerprint.__wrapped__, []
    for source in "right", "right", "wrong":
        (tmp_path / "appo.py").write_text(source)
        found.append(compute())
    monkeypatch.setitem(provenance.VERSIONS, "torch", "0")
    assert found[0] == found[1] != found[2] != compute()


def test_a_smoke_test_leaves_the_real_run_alone(tmp_path):
    real = convergence.run_seed(JOB, 0, tmp_path)
    assert not convergence.run_seed(convergence.as_smoke_test(JOB), 0, tmp_path).reused
    again = convergence.run_seed(JOB, 0, tmp_path)
    assert (again, again.reused) == (real, True)


def test_a_paused_job_is_no_outcome_yet_and_goes_on(tmp_path, capsys):
    job = dataclasses.replace(JOB, stop_early=False)
    half = convergence.run_seed(job, 0, tmp_path, pause=convergence.is_halfway)
    assert not half.finished
    assert 300 <= half.steps < 600
    whole = convergence.run_seed(job, 0, tmp_path, pause=convergence.is_halfway)
    assert f"resuming at step {half.steps}" in capsys.readouterr().err
    assert whole.finished
    assert whole.steps >= 600


def test_replicas_that_differ_fail_a_job(tmp_path, monkeypatch):
    def gather(_, mine):
        return [mine, b"another digest" if isinstance(mine, bytes) else mine]

    monkeypatch.setattr("minirl.core.learners.Learners.gather", gather)
    with pytest.raises(TrainingError, match="online networks differ"):
        convergence.run_seed(JOB, 0, tmp_path)


def test_the_report_draws_each_seed_and_keeps_text_as_text(tmp_path):
    outcome = convergence.run_seed(JOB, 0, tmp_path)
    result = {"job": dataclasses.asdict(JOB), "outcomes": [dataclasses.asdict(outcome)]}
    write_report(tmp_path, False, {"first": result | {"verdict": "passed"}})
    write_report(tmp_path, False, {"second": {"verdict": "failed", "message": "<script>"}})
    page = (tmp_path / "report.html").read_text()
    assert page.count("<polyline") == 1
    assert "1 of 2 passed" in page
    assert "&lt;script&gt;" in page
    assert "<b>" not in page
    assert "\\<script>" in (tmp_path / "results.md").read_text()

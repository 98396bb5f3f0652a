"""The gate's statistics on curves whose truth is known, and the reading of score files."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats
from torch.utils.tensorboard import SummaryWriter

from minirl.errors import JobError
from minirl.nightly import gate
from minirl.nightly.scores import final_score, read_curve, thinned


def seeds(offsets, speed=1):
    """Each rises from its offset by 100, over 500 / speed of its 1,000 steps."""
    curves = ([[0, x], [500 / speed, 100 + x], [1000, 100 + x]] for x in offsets)
    return [gate.Seed(curve[-1][1], curve) for curve in curves]


def baseline(offsets):
    return gate.Baseline(seeds(offsets), "", "")


def verdicts(nights, count, noise, shift, tolerance, jobs=1):
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(nights):
        old, new = baseline(rng.normal(0, noise, 2 * count)), rng.normal(shift, noise, 2 * count)
        judged = gate.judge(old, seeds(new[:count]), lambda x=new: seeds(x), tolerance, jobs)
        found[gate.verdict_of(judged)] += 1
    return found


def is_at_most(share, count, nights):
    """Whether so many are no evidence against that share."""
    return stats.binomtest(count, nights, share, alternative="greater").pvalue > 0.01


def test_the_interval_is_yuens():
    """Of 4 seeds the middle 2 count, and the outer ones are moved in to them for the variance."""
    final, _ = gate.compare(baseline([-50, 0, 2, 9]), seeds([-9, -4, -2, 70]), 0.1, jobs=1)
    error = math.sqrt(2 * 4 / (2 * 1))  # each side's squares add up to 4, over h (h - 1)
    width = error * stats.t.ppf(0.95, df=2)
    assert (final.baseline, final.change, final.allowed) == pytest.approx((101, -4, 10))
    assert final.interval == pytest.approx((-4 - width, -4 + width))


def test_twice_the_steps_fail_though_the_final_score_is_the_same():
    final, speed = gate.compare(baseline([0] * 6), seeds([0] * 3, speed=0.5), 0.1, jobs=1)
    assert (final.verdict, speed.verdict) == ("passed", "failed")
    assert speed.change == pytest.approx(50 - 75, abs=0.5)


def test_a_longer_run_is_judged_over_the_baselines_steps():
    longer = gate.Seed(100, [[0, 0], [1000, 100], [100_000, 100]])
    assert gate.verdict_of(gate.compare(baseline([0] * 6), [longer] * 3, 0.1, jobs=1)) == "failed"


@pytest.mark.parametrize("curve", [[[500, 100], [1000, 100]], [[0, 0], [500, 100]]])
def test_a_curve_that_lacks_the_baselines_steps_is_no_pass(curve):
    with pytest.raises(JobError, match="the baseline's from 0 to 1000"):
        gate.compare(baseline([0] * 6), [gate.Seed(100, curve)] * 3, 0.1, jobs=1)


def test_seeds_that_do_not_learn_are_no_baseline(tmp_path):
    noise = [gate.Seed(x, [[0, 0], [5, 1], [9, x]]) for x in (1, -1) * 3]
    with pytest.raises(JobError, match="rises on too few"):
        gate.Baseline(noise, "", "").write(tmp_path / "a.json")


def test_chance_alone_seldom_fails_even_without_a_tolerance():
    found = verdicts(400, count=5, noise=10, shift=0, tolerance=1e-9)
    assert is_at_most(1 / 50, found["failed"], 400)


def test_a_drop_beyond_the_tolerance_seldom_passes():
    """Two looks at 95% each."""
    found = verdicts(200, count=5, noise=10, shift=-10, tolerance=0.1)
    assert is_at_most(0.1, found["passed"], 200)


def test_more_jobs_ask_for_more_evidence():
    old, new = baseline(range(-5, 5)), seeds(range(-22, -12))
    found = [gate.verdict_of(gate.compare(old, new, 0.1, jobs)) for jobs in (1, 10**6)]
    assert found == ["failed", "undecided"]


def test_the_seeds_that_it_asks_for_are_enough():
    spread = 20 * stats.norm.ppf(np.arange(0.05, 1, 0.1))
    found = gate.compare(baseline(spread), seeds(spread), 0.1, jobs=1)
    assert gate.verdict_of(found) == "undecided"
    needed = gate.seeds_needed(found, 5)
    for count, is_enough in (needed, True), (needed // 4, False):
        passed = verdicts(100, count, noise=20, shift=0, tolerance=0.1)["passed"]
        assert is_at_most(1 - gate.POWER, 100 - passed, 100) == is_enough


def test_two_seeds_decide_nothing():
    found = gate.compare(baseline([0, 0]), seeds([0, 0]), 0.1, jobs=1)
    assert (gate.verdict_of(found), gate.seeds_needed(found, 1)) == ("undecided", 3)


CURVE = [[10, 1.5], [30, -2.0]]


@pytest.mark.parametrize(
    ("name", "content", "score", "step"),
    [
        ("a.csv", "steps,r\n10,1.5\n20,\n30,-2\n", "r", None),
        ("a.CSV", '\ufeffn, "r, mean"\r\n\r\n10,"1.5"\r\n30, -2\r\n,\r\n', "r, mean", "n"),
        ("a.json", '{"step": 10, "e": {"r": 1.5}}\n{}\n{"step": 30, "e": {"r": -2}}', "e/r", None),
        ("monitor.csv", '#{"t_start": 0, "a": 1}\nr,l,t\n1.5,10,0.1\n-2,20,0.2\n', None, None),
    ],
)
def test_scores_are_read(name, content, score, step, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_curve(tmp_path, "*", score, step) == CURVE


def test_monitor_files_of_several_envs_count_their_steps_together(tmp_path):
    (tmp_path / "0.monitor.csv").write_text("r,l,t\n-2,20,9.0\n")
    (tmp_path / "1.monitor.csv").write_text("r,l,t\n1.5,10,0.5\n")
    assert read_curve(tmp_path, "*monitor.csv", None, None) == CURVE


def test_tensorboards_events_are_read(tmp_path):
    with SummaryWriter(tmp_path / "PPO_1") as writer:
        writer.add_text("notes", "no number")
        writer.add_histogram("weights", np.arange(5))
        for step, score in CURVE:
            writer.add_scalar("rollout/r", score, step)
            writer.add_scalar("nan", math.nan, step)
            writer.add_scalar("steps", 0, step)
    assert read_curve(tmp_path, "**/events.*", "rollout/r", None) == CURVE
    with pytest.raises(JobError, match="step 10: nan must be a finite number"):
        read_curve(tmp_path, "**/events.*", "nan", None)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "", "holds no score"),
        ("a.csv", "step,r\n", "holds no score"),
        ("a.csv", "step,r\n1,\n", "holds no score"),
        ("a.csv", "step,r,loss\n8,5,0\n9,5,0\n10,,0\n11,,0\n", "no score after 9"),
        ("a.csv", "step,r\n1,5\n9,5\n1,0\n", "line 4: the steps start again"),
        ("a.csv", "step,r\n1,nan\n2,5\n", "line 2: r must be a finite number"),
        ("a.csv", "step,r\n1,5\n2", "line 3 must have one cell for each"),
        ("a.csv", "step,r\n1,5,25\n", "line 2 must have one cell for each"),
        ("a.csv", "step;r\n1;5\n", r"score must be one of .*\['step;r'\]"),
        ("a.csv", "epoch,r\n1,5\n", "step must be one of"),
        ("a.jsonl", json.dumps(dict(step=1, r=None)), "must be a finite number, not None"),
        ("a.jsonl", json.dumps(dict(step=1, r=math.inf)), "must be a finite number"),
        ("a.txt", "step,r\n1,5", "line 1 is no JSON object"),
    ],
)
def test_a_score_that_is_missing_or_no_number_is_a_failure(name, content, words, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(JobError, match=words):
        read_curve(tmp_path, "*", "r", None)


def test_the_final_score_is_the_mean_of_the_last_tenth_and_thinning_keeps_means():
    curve = [[step, step] for step in range(1, 1001)]
    assert final_score(curve) == final_score([[10**6 + step, x] for step, x in curve]) == 950.5
    assert thinned(curve) == [[step + 5.5] * 2 for step in range(0, 1000, 10)]

"""The gate's false alarms and its power, on real runs of a file of three small jobs.

Each job is trained on many seeds, as it is and with faults. A night is then a random choice among
those runs: some for the baseline, and others for tonight.
"""

import itertools
from collections import Counter
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

import minirl
from minirl.nightly import gate
from minirl.nightly.convergence import as_smoke_test, run_seed
from minirl.nightly.jobs import NightlyJob

pytestmark = pytest.mark.profile("weekly")

CUE = dict(env="minirl.envs.tasks:CueRecall", env_kwargs={"delay": 3}, recurrent=True)
TASKS = {
    "ppo-cartpole": dict(algorithm="ppo", env="CartPole-v1", steps=50_000),
    "appo-cartpole": dict(algorithm="appo", env="CartPole-v1", steps=60_000, actors=0),
    "ppo-cue-recall": dict(algorithm="ppo", steps=5_000, rollout_length=16, **CUE),
}
SLOWDOWNS = Fraction(1, 2), Fraction(1, 4), Fraction(1, 10)
SOUND_SEEDS, FAULTY_SEEDS, NIGHTS = range(1000, 1050), range(2000, 2015), 1000


def train(task, slowdown, seeds, out, smoke):
    """The fault skips that share of the updates, and so slows learning by as much."""
    settings = TASKS[task] | dict(log_every_steps=100)
    name = f"gate-{task}-{float(slowdown)}"
    job = NightlyJob(name=name, settings=settings, threshold=0)
    learner = getattr(minirl, settings["algorithm"]).Learner
    for seed in seeds[:1] if smoke else seeds:
        calls, real = itertools.count(), learner.update

        def update(self, rows, calls=calls, real=real):
            if int((call := next(calls)) * slowdown) == int((call + 1) * slowdown):
                real(self, rows)

        with mock.patch.object(learner, "update", update):
            outcome = run_seed(as_smoke_test(job) if smoke else job, seed, out)
        yield gate.Seed(outcome.score, outcome.curve)


def night(sound, faulty, seeds, rng):
    """One job's verdict, with a new baseline. No run serves on both sides."""
    chosen = [sound[index] for index in rng.permutation(len(sound))]
    baseline, others = gate.Baseline(chosen[: 2 * seeds], "", ""), chosen[2 * seeds :]
    tonight = [faulty[index] for index in rng.permutation(len(faulty))] if faulty else others
    tolerance = NightlyJob.tolerance
    found = gate.judge(
        baseline, tonight[:seeds], lambda: tonight[: 2 * seeds], tolerance, len(TASKS)
    )
    return gate.verdict_of(found)


def test_the_gate_on_real_runs(out, smoke, note):
    sound = {task: list(train(task, 0, SOUND_SEEDS, out, smoke)) for task in TASKS}
    faulty = {
        (task, slowdown): list(train(task, slowdown, FAULTY_SEEDS, out, smoke))
        for task, slowdown in itertools.product(TASKS, SLOWDOWNS)
    }
    if smoke:
        return
    rng, seeds = np.random.default_rng(0), len(NightlyJob.seeds)
    nights = [[night(runs, None, seeds, rng) for runs in sound.values()] for _ in range(NIGHTS)]
    alarms = sum("failed" in verdicts for verdicts in nights)
    undecided = sum("failed" not in one and "undecided" in one for one in nights)
    note(nights=NIGHTS, with_a_false_alarm=alarms, undecided=undecided)
    for task, verdicts in zip(TASKS, zip(*nights, strict=True), strict=True):
        note(**{f"{task} unchanged": dict(Counter(verdicts))})
    for (task, slowdown), runs in faulty.items():
        verdicts = Counter(night(sound[task], runs, seeds, rng) for _ in range(NIGHTS))
        note(**{f"{task} slowed by {slowdown}": dict(verdicts)})
    assert alarms <= gate.FALSE_ALARMS * NIGHTS

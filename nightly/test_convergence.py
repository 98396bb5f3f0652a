"""The jobs of jobs.toml: each must reach its threshold within its steps."""

import dataclasses
from pathlib import Path

import pytest

import minirl.ppo
from minirl.nightly.convergence import as_smoke_test, run_seed
from minirl.nightly.jobs import nightly_jobs

JOBS = nightly_jobs()


@pytest.fixture
def meets(out, smoke, note):
    """Runs a job's seeds, and returns for each whether it met the threshold. Empty in smoke."""

    def run(job):
        job = as_smoke_test(job) if smoke else job
        outcomes = [run_seed(job, seed, out) for seed in job.seeds]
        note(job=dataclasses.asdict(job), outcomes=list(map(dataclasses.asdict, outcomes)))
        assert all(outcome.updates > 0 for outcome in outcomes)
        return {} if smoke else {str(outcome): outcome.meets(job) for outcome in outcomes}

    return run


def marks_of(job):
    turn = [pytest.mark.turn(job.settings["env"])] if job.rotates else []
    return [pytest.mark.profile(job.profile, gpus=job.gpus), *turn]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job, id=job.name, marks=marks_of(job))
        for job in JOBS.values()
        if job.profile != "gpu-quick"  # whose own file has them in order
    ],
)
def test_job(job, meets):
    wrong = [seed for seed, met in meets(job).items() if met == job.must_miss]
    if len(wrong) > (0 if job.must_miss else job.misses_allowed):
        verb = "reached, and should have missed," if job.must_miss else "missed"
        pytest.fail(f"{job.name} {verb} {job.threshold}:\n" + "\n".join(wrong), pytrace=False)


def test_the_pong_threshold_fails_under_a_planted_fault(meets, out):
    """PPO with its KL stop the wrong way round leaves each rollout after one minibatch.

    Nothing crashes, and every loss looks healthy: only the steps that it takes show the fault.
    """
    right = 'if config.target_kl is not None and means["kl"] > config.target_kl:'
    wrong = 'if config.target_kl is None or means["kl"] > config.target_kl:'
    source = Path(minirl.ppo.__file__).read_text(encoding="utf-8")
    assert right in source
    out.mkdir(parents=True, exist_ok=True)
    (out / "faulty_ppo.py").write_text(source.replace(right, wrong), encoding="utf-8")

    job = JOBS["ppo-pong"]
    settings = job.settings | {"algorithm": str(out / "faulty_ppo.py")}
    changes = {"name": "ppo-pong-planted-fault", "seeds": [0], "must_miss": True}
    assert not any(meets(dataclasses.replace(job, settings=settings, **changes)).values())

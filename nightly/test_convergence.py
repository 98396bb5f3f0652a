"""The jobs of jobs.toml: each must reach its threshold within its steps."""

import dataclasses
from pathlib import Path

import pytest

import minirl.ppo
from minirl.nightly import nightly_tests
from minirl.nightly.convergence import as_smoke_test, run_seed
from minirl.nightly.jobs import nightly_jobs


def marks_of(job):
    turn = [pytest.mark.turn(job.settings["env"])] if job.rotates else []
    # test_gpu_quick.py runs those of its profile itself, in order and with pauses.
    profile = "by name" if job.profile == "gpu-quick" else job.profile
    return [pytest.mark.profile(profile, gpus=job.gpus), *turn]


test_job = nightly_tests(Path(__file__).with_name("jobs.toml"), marks=marks_of)


def test_the_pong_threshold_fails_under_a_planted_fault(out, smoke, note):
    """PPO with its KL stop the wrong way round leaves each rollout after one minibatch.

    Nothing crashes, and every loss looks healthy: only the steps that it takes show the fault.
    """
    right = 'if config.target_kl is not None and means["kl"] > config.target_kl:'
    wrong = 'if config.target_kl is None or means["kl"] > config.target_kl:'
    source = Path(minirl.ppo.__file__).read_text(encoding="utf-8")
    assert right in source
    out.mkdir(parents=True, exist_ok=True)
    (out / "faulty_ppo.py").write_text(source.replace(right, wrong), encoding="utf-8")

    job = nightly_jobs()["ppo-pong"]
    settings = job.settings | {"algorithm": str(out / "faulty_ppo.py")}
    changes = dict(name="ppo-pong-planted-fault", seeds=[0], must_miss=True, depends_on=())
    job = dataclasses.replace(job, settings=settings, **changes)
    outcome = run_seed(job := as_smoke_test(job) if smoke else job, 0, out)
    note(job=dataclasses.asdict(job), outcomes=[dataclasses.asdict(outcome)])
    assert not outcome.meets(job)

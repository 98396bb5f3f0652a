"""A first half hour on one GPU, in order of value. `-k part3` runs one part alone."""

import dataclasses
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import pytest
import torch

import minirl
from minirl.nightly.convergence import as_smoke_test, is_halfway, run_seed
from minirl.nightly.jobs import nightly_jobs
from nightly.checking import check_on
from nightly.speed.sides import Side, by_turns, ratios
from nightly.speed.workloads import BY_NAME

pytestmark = pytest.mark.profile("gpu-quick", gpus=1)

JOBS, ALGORITHMS = nightly_jobs(), ["ppo", "appo", "dqn"]
BEGAN = time.monotonic()
PROFILE_MINUTES = 20
PONG_MINUTES = 2, 7  # of training, at least and at most; the saved policy then plays


@pytest.mark.parametrize("checks", ["audit", "suite"])
def test_part1_checks(checks, out, smoke, note):
    evidence, sample = {
        "audit": ("audit", "test_gae[ppo-masked]"),
        "suite": ("probe", "test_reward[ppo]"),
    }[checks]
    options = ["--quick", f"--evidence={evidence}", *(["-k", sample] if smoke else [])]
    check_on("cpu" if smoke else "cuda", options, out / f"quick-{checks}", note)


def train_in_two_halves(job, out, smoke, note):
    job = as_smoke_test(job) if smoke else job
    outcome = run_seed(job, 0, out, pause=is_halfway)
    if not outcome.finished:
        outcome = run_seed(job, 0, out)
    note(job=dataclasses.asdict(job), outcomes=[dataclasses.asdict(outcome)])
    assert outcome.updates > 0
    assert smoke or outcome.meets(job), f"missed {job.threshold}"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_part2_mask_memory_and_resume(algorithm, out, smoke, note):
    train_in_two_halves(JOBS[f"{algorithm}-every-feature"], out, smoke, note)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_part3_two_learners_on_one_card(algorithm, out, smoke, note):
    train_in_two_halves(JOBS[f"{algorithm}-every-feature-2-learners"], out, smoke, note)


def test_part3_a_group_of_one(smoke, note):
    command = [sys.executable, "-m", "nightly.group_of_one", "cpu" if smoke else "cuda"]
    note(backend="gloo" if smoke else "NCCL")
    assert subprocess.call(command, cwd=Path(__file__).parents[1]) == 0


@pytest.mark.parametrize(("name", "steps"), [("ppo", 5_120), ("dqn", 2_000), ("ppo-pong", 5_120)])
def test_part4_throughput(name, steps, smoke, note):
    """It reports speeds, and asserts only that each side did the same work."""
    if smoke and name != "dqn":
        pytest.skip("the same code as for DQN")
    changes = {"steps": 200} if smoke else {"steps": steps, "device": "cuda"}
    workload = dataclasses.replace(BY_NAME[name], **changes)
    ours = {"eager": Side("minirl", workload)}
    if not smoke:  # which would take half a minute
        ours["compiled"] = Side("minirl", dataclasses.replace(workload, compile=True))
    has_sb3 = all(map(find_spec, ["sb3_contrib", "cv2"]))
    peers = {"SB3": Side("sb3", workload)} if has_sb3 else {}
    by_turns([*ours.values(), *peers.values()], rounds=1 if smoke else 3)

    speeds = {label: side.summary()["steps_per_second"] for label, side in (ours | peers).items()}
    note(**{f"{label}_steps_per_second": speed for label, speed in speeds.items()})
    if has_sb3:
        note(**{f"{k}_over_SB3": median(ratios(side, peers["SB3"])) for k, side in ours.items()})
    else:
        note(SB3="not installed, so there is no ratio")


def test_part4_cuda_graphs(smoke):
    """Torch leaves them out with no more than a line in its log, so this asks it."""
    if smoke:
        pytest.skip("it needs a GPU. tests/test_compiling.py has a stand-in")
    from torch._inductor.cudagraph_trees import get_manager

    def trained(compile):
        def look(_):
            assert not compile or get_manager(0, create_if_none_exists=False)

        options = dict(device="cuda:0", callback=look, progress=False)
        return minirl.train(minirl.PPO(compile=compile), "CartPole-v1", 1, **options).network

    compiled, eager = (trained(compile).state_dict() for compile in (True, False))
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_part5_pong(out, smoke, note):
    job = as_smoke_test(JOBS["ppo-pong-quick"]) if smoke else JOBS["ppo-pong-quick"]
    least, most = (time.monotonic() + 60 * minutes for minutes in PONG_MINUTES)
    deadline = min(max(least, BEGAN + 60 * PROFILE_MINUTES), most)
    outcome = run_seed(job, 0, out, pause=lambda _: time.monotonic() > deadline)
    note(job=dataclasses.asdict(job), outcomes=[dataclasses.asdict(outcome)])
    assert outcome.updates > 0
    if not outcome.finished:
        pytest.xfail("its time is up: run it again with the same --out, and it goes on")
    assert smoke or outcome.meets(job), f"missed {job.threshold}"

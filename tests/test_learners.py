"""Several learners equal one. Each group of processes is started once, and runs all its checks."""

import dataclasses
import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import minirl
from minirl.api import training
from minirl.core.config import MAX_ENVS
from minirl.errors import TrainingError
from minirl.runner.earlier import Earlier
from minirl.runner.job import Job, Options
from minirl.runner.launching import supervise
from minirl.runner.seeding import EVALUATION_STREAM, PROBE_STREAM, env_seed
from minirl.runner.source import EnvSource
from minirl.store.folder import RunFolder
from minirl.store.runfiles import read_metrics
from nightly.kills import is_running
from tests.helpers import (
    ALGORITHMS,
    LOOPBACK,
    NormedEncoder,
    Wander,
    experience,
    free_port,
    gradient,
    learner_for,
    nightly,
    no_torchrun,
    small,
    train,
    weights,
)

ENV = partial(Wander, masked=True, pixels=True)
CASES = list(itertools.product(ALGORITHMS, ["feedforward", "recurrent"]))
# Where the batch's 12 columns are cut. A learner with none gets a column of invalid rows.
CUTS = {2: {"uneven": [9], "empty": [0]}, 4: {"uneven": [1, 3, 8], "empty": [5, 5, 12]}}


def job_for(config, encoder=None, callback=None, **options):
    options = Options(device="cpu", progress=False, **options)
    earlier = options.resume and Earlier.to_resume(RunFolder(Path(options.out)), None, config)
    source = EnvSource(ENV, {}, 0)
    return Job("test", config, options, source, {}, encoder, callback, earlier=earlier or None)


def shard(data, columns):
    is_sample, chosen = not isinstance(data, np.ndarray), columns if len(columns) else [0]
    rows = (data.rows if is_sample else data)[:, chosen]
    rows["valid"] &= len(columns) > 0
    if not is_sample:
        return rows
    probabilities = data.probabilities[chosen] if len(columns) else np.ones(1)
    return dataclasses.replace(
        data, rows=rows, state=data.state[chosen], probabilities=probabilities
    )


def gradients(algorithm, memory, learners):
    """One learner's gradient on a whole batch, and this learner's on each way of sharing it."""
    settings = {"target_kl": 0.01, "normalize_advantages": True} if algorithm == "appo" else {}
    settings |= {"minibatch_size": 1_000, "num_envs": 12, "recurrent": memory == "recurrent"}
    config = small(algorithm, **settings)

    def drift(learner):  # away from the behaviour and target policies, so that every term counts
        torch.manual_seed(1)
        for parameter in learner.network.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape)

    with learner_for(config, ENV) as alone:
        data = experience(alone)
        drift(alone)
        found = {"whole": gradient(alone, data)}
    for name, cuts in CUTS[learners.size].items():
        with learner_for(config, ENV, learners) as learner:
            drift(learner)
            columns = np.split(np.arange(12), cuts)[learners.rank]
            found[name] = gradient(learner, shard(data, columns))
    return found


def train_here(algorithm, memory, learners, out, **options):
    """Train with all that learners must agree on. Returns this learner's whole state."""
    extras = {"ppo": {"target_kl": 1e-5}, "appo": {"target_kl": 1e-5}, "dqn": {"save_replay": True}}
    config = small(
        algorithm,
        recurrent=memory == "recurrent",
        normalize_observations=True,
        normalize_rewards=True,
        eval_every_steps=200,
        eval_episodes=3,
        **extras[algorithm],
    )
    found = {}

    def note(run):
        found.setdefault("first observations", run.collector.pending["obs['x']"].tobytes())
        found.setdefault("first steps", run.steps)
        found["replay rows"] = getattr(run.storage.replay, "time", None)
        found["agreed"] = {
            "online": weights(run.network),
            "target": weights(run.kept.get("target", run.network)),
            "reward scale": weights(run.reward_scaler),
            "kl_coef": run.kept.get("kl_coef", 0),
            "adam": run.optimizer.state_dict(),
            "steps": run.steps,
            "lr": run.now(config.lr),
        }

    encoder = NormedEncoder if memory == "recurrent" else None
    (folder := Path(out, f"{algorithm}-{memory}")).mkdir(exist_ok=True)
    job = job_for(config, encoder, note, out=str(folder), **options)
    training._learn(training.find_loop(config), job, learners, SimpleNamespace(value=0))
    return found


def all_checks(out, job, learners, _):
    torch.set_num_threads(1)
    results = {}
    for case in CASES:
        results["gradients", *case] = gradients(*case, learners)
        results["trained", *case] = train_here(*case, learners, out, steps=400)
    results["resumed"] = train_here("dqn", "feedforward", learners, out, steps=500, resume=True)
    return learners.gather(results)


@pytest.fixture(scope="module", params=[2, nightly(4)])
def group(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("learners")
    ranks = supervise(partial(all_checks, out), job_for(minirl.PPO(), learners=request.param), None)
    return SimpleNamespace(ranks=ranks, out=out, size=request.param)


shares_the_group = pytest.mark.xdist_group("learners")


@shares_the_group
@pytest.mark.parametrize("shards", ["uneven", "empty"])
@pytest.mark.parametrize(("algorithm", "memory"), CASES)
def test_the_gradient_on_shards_is_one_learners_on_the_whole(group, algorithm, memory, shards):
    whole = group.ranks[0]["gradients", algorithm, memory]["whole"]
    assert whole.norm() > 0.01
    for rank in group.ranks:
        assert (rank["gradients", algorithm, memory][shards] - whole).norm() < 1e-5 * whole.norm()


@shares_the_group
@pytest.mark.parametrize(("algorithm", "memory"), CASES)
def test_learners_play_different_episodes_and_agree_on_everything(group, algorithm, memory):
    results = [rank["trained", algorithm, memory] for rank in group.ranks]
    assert len({result["first observations"] for result in results}) == group.size
    assert results[0]["agreed"]["adam"]["updates"] > 1
    for result in results[1:]:
        torch.testing.assert_close(result["agreed"], results[0]["agreed"], rtol=0, atol=0)
    folder = group.out / f"{algorithm}-{memory}"
    steps = [line["steps"] for line in read_metrics(folder)]
    assert steps == sorted(set(steps))  # one writer


@shares_the_group
def test_each_learner_resumes_its_own_shard_and_another_number_starts_afresh(group, capsys):
    for rank in group.ranks:
        before, after = rank["trained", "dqn", "feedforward"], rank["resumed"]
        assert after["replay rows"] > before["replay rows"]
        assert after["first steps"] > before["agreed"]["steps"]
        assert after["first observations"] != before["first observations"]
    assert len(list((group.out / "dqn-feedforward").glob("replay-*"))) == group.size

    alone = minirl.core.learners.Learners(torch.device("cpu"))
    result = train_here("dqn", "feedforward", alone, group.out, steps=800, resume=True)
    assert f"saved by {group.size} learner(s): starting with an empty" in capsys.readouterr().err
    assert result["agreed"]["adam"]["updates"] > after["agreed"]["adam"]["updates"]


def test_env_seed_streams_never_overlap():
    starts = sorted(
        env_seed(3, 0, stream) for stream in (PROBE_STREAM, EVALUATION_STREAM, *range(64))
    )
    assert min(np.diff(starts)) >= MAX_ENVS
    assert starts[-1] + MAX_ENVS < 2**31


@pytest.mark.parametrize(
    ("learners", "fail", "message"),
    [
        (4, lambda: os._exit(9), "learner 1 died with exit code 9"),
        (2, lambda: 1 / 0, "(?s)learner 1 failed.*ZeroDivisionError"),
        (2, lambda: psutil.Process().suspend(), "learner 1 stalled for longer than timeout_sec"),
    ],
)
def test_one_failing_learner_ends_them_all(learners, fail, message, tmp_path):
    folder, timeout = str(tmp_path), 3 if "stalled" in message else 600

    def sabotage(run):
        open(f"{folder}/{os.getpid()}.pid", "w").close()
        if run.learners.rank == 1 and run.steps > 300:
            run.collector.envs.envs[0].step = lambda action: fail()

    with pytest.raises(TrainingError, match=message):
        train(
            small("ppo", timeout_seconds=timeout),
            Wander,
            10**9,
            learners=learners,
            callback=sabotage,
        )
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(pids) == learners
    assert not any(psutil.pid_exists(pid) and is_running(psutil.Process(pid)) for pid in pids)


@pytest.mark.nightly
@no_torchrun
def test_two_torchrun_nodes_on_loopback_train_cartpole_together(tmp_path):
    port = free_port()
    launch = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    command = "-m minirl train ppo --env CartPole-v1 --steps 24000 --learners 2 --device cpu"
    nodes = []
    try:
        for rank in range(2):
            words = [*launch.split(), f"--node-rank={rank}", *command.split(), f"--out={rank}"]
            torchrun = [sys.executable, "-m", "torch.distributed.run", *words]
            nodes.append(subprocess.Popen(torchrun, cwd=tmp_path, env=os.environ | LOOPBACK))
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert not (tmp_path / "1").exists()
    lines = read_metrics(tmp_path / "0")
    assert lines[-1]["steps"] / lines[-1]["updates"] > 1024 / 16  # more than one node collects
    assert lines[-1]["mean_return"] > 60  # random play earns 22

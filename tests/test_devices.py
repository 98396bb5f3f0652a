"""Every algorithm and feature on a pretend second device, to catch tensors in the wrong place."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete

import minirl
from minirl.core.learners import Learners
from minirl.errors import LearnerLostError
from minirl.recurrent import RecurrentCore
from tests.helpers import (
    ALGORITHMS,
    NormedEncoder,
    Wander,
    experience,
    learner_for,
    small,
    train,
    weights,
)

EVERYTHING = {"recurrent": True, "normalize_observations": True, "normalize_rewards": True}
EVERYTHING |= {"eval_every_steps": 64, "eval_episodes": 1}
EXTRAS = {
    "ppo": {"value_clip": 0.2, "target_kl": 1.0, "epochs": 1},
    "appo": {"target_kl": 0.01, "normalize_advantages": True},
    "dqn": {"value_rescaling": True, "target_tau": 0.5, "save_replay": True},
}


def cases(algorithm):
    yield small(algorithm), Wander, None
    yield small(algorithm, **EVERYTHING, **EXTRAS[algorithm]), partial(Wander, True, True), None
    yield small(algorithm, recurrent=True, recurrent_cell="gru"), Wander, NormedEncoder
    if algorithm != "dqn":
        yield small(algorithm), partial(Wander, action_space=Box(-1, 1, (2,))), None
        yield small(algorithm), partial(Wander, action_space=MultiDiscrete([2, 3])), None


def run_on_the_pretend_device(algorithm):
    from tests.pretend_device import DEVICE, Pretending

    with Pretending():  # it must be able to fail
        for mix_up in (
            torch.add,
            torch.matmul,
            lambda x, y: torch.cat([x, y]),
            lambda x, y: y.add_(x),
        ):
            with pytest.raises(RuntimeError, match="on both"):
                mix_up(torch.ones(2, device=DEVICE), torch.ones(2))
        with pytest.raises((RuntimeError, TypeError), match="numpy"):
            torch.ones(2, device=DEVICE).numpy()

    for config, env, encoder in cases(algorithm):
        results = []
        for device in ("cpu", str(DEVICE)):
            with Pretending(), tempfile.TemporaryDirectory() as out:
                options = {"device": device, "out": out, "encoder": encoder}
                train(config, env, 80, **options)
                train(config, env, 120, resume=True, **options)
                policy = minirl.load(out, device=device, encoder=encoder)
                assert policy.network.device == torch.device(device)
                obs, _ = env().reset(seed=0)
                policy.inspect(obs, policy.act(obs, policy.initial_state())[1])
                results.append(weights(policy))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    with Pretending():
        check_traffic(algorithm, DEVICE)
        if algorithm == "appo":
            check_actors(DEVICE)
        if algorithm == "ppo":
            check_that_learners_meet_before_nccl(DEVICE)


def check_traffic(algorithm, device):
    """A step is one copy each way, and a rollout's log-probabilities are one more. An update waits
    only to find where a memory's episodes start."""
    from tests.pretend_device import TRAFFIC

    for recurrent in (False, True):
        config = small(algorithm, recurrent=recurrent)
        learners = Learners(device)
        with learner_for(config, partial(Wander, True, True), learners) as learner:
            data = experience(learner)
            TRAFFIC.clear()
            learner.run.collector.collect(5)
            assert (TRAFFIC["sent"], TRAFFIC["waits"]) == (5 + (algorithm != "dqn"),) * 2

            TRAFFIC.clear()
            real = RecurrentCore.forward
            with patch.object(RecurrentCore, "forward", autospec=True, side_effect=real) as passes:
                learner.update(data if algorithm == "dqn" else learner.run.batch(data))
            assert TRAFFIC["waits"] == passes.call_count


def check_actors(device):
    from tests.pretend_device import ActorsEncoder

    config = small("appo", actors=1, **EVERYTHING)
    results = []
    for is_large, place in [(False, "cpu"), (True, str(device))]:
        pretence = patch("minirl.runner.actors.is_large_image", return_value=is_large)
        with pretence, tempfile.TemporaryDirectory() as folder:
            encoder = ActorsEncoder(Path(folder, "place"))
            results.append(weights(train(config, Wander, 128, device=str(device), encoder=encoder)))
            assert encoder.path.read_text() == place
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def check_that_learners_meet_before_nccl(device):
    def all_reduce(tensor, *_, **__):
        if tensor.is_cpu:  # only gloo raises
            raise RuntimeError("Connection closed by peer")

    with patch("torch.distributed.all_reduce", all_reduce), pytest.raises(LearnerLostError):
        Learners(device, size=2, nccl=True).sum(torch.ones(3, device=device))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_runs_there_and_learns_what_it_does_on_the_cpu(algorithm):
    script = f"import tests.test_devices as t; t.run_on_the_pretend_device({algorithm!r})"
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    assert subprocess.call(command, cwd=Path(__file__).parents[1]) == 0

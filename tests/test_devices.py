"""Every algorithm and feature on a pretend second device, and GPUs as torch would report them."""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, MultiDiscrete

import minirl
from minirl.core.learners import Learners
from minirl.errors import LearnerLostError, SettingsError, TrainingError
from minirl.recurrent import RecurrentCore
from minirl.runner.devices import choose_devices, join_torchrun
from minirl.runner.seeding import seeded
from tests.helpers import (
    ALGORITHMS,
    LOOPBACK,
    NormedEncoder,
    Wander,
    experience,
    learner_for,
    nightly,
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


def with_every_feature(algorithm):
    yield small(algorithm, **EVERYTHING, **EXTRAS[algorithm]), partial(Wander, True, True), None


def with_other_networks(algorithm):
    yield small(algorithm), Wander, None
    yield small(algorithm, recurrent=True, recurrent_cell="gru"), Wander, NormedEncoder
    if algorithm != "dqn":
        yield small(algorithm), partial(Wander, action_space=Box(-1, 1, (2,))), None
        yield small(algorithm), partial(Wander, action_space=MultiDiscrete([2, 3])), None


def check_the_sample():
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

    check_training(with_every_feature)
    with Pretending():
        for algorithm in ALGORITHMS:
            check_traffic(algorithm, DEVICE)
        check_that_learners_meet_before_nccl(DEVICE)
        check_that_a_plain_tensor_moves_with_its_module(DEVICE)


def check_the_rest():
    from tests.pretend_device import DEVICE, Pretending

    check_training(with_other_networks)
    with Pretending():
        check_actors(DEVICE)


def check_training(cases):
    from tests.pretend_device import DEVICE, Pretending

    for config, env, encoder in chain(*map(cases, ALGORITHMS)):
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


def check_that_a_plain_tensor_moves_with_its_module(device):
    class Scaling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(3, device=device)

        def forward(self, obs):
            return obs * self.scale

    policy = train(small("ppo"), Wander, 1, encoder=Scaling, device=str(device))
    assert policy.act([0, 0, 0])[0] in range(4)


@pytest.mark.parametrize("check", ["check_the_sample", nightly("check_the_rest")])
def test_it_runs_there_and_learns_what_it_does_on_the_cpu(check):
    script = f"import tests.test_devices as t; t.{check}()"
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    assert subprocess.call(command, cwd=Path(__file__).parents[1]) == 0


NO_SHARED_MEMORY = """NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled system error
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888)"""


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [
        (dist.DistBackendError(NO_SHARED_MEMORY), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (RuntimeError(""), False),
        (RuntimeError("[gloo/transport/tcp/pair.cc:1] Socket closed\nand a second line"), True),
        (RuntimeError("Application timeout caused pair closure"), True),
    ],
)
def test_a_failed_exchange_keeps_its_cause_and_blames_only_a_peer_that_is_lost(error, is_lost):
    with patch.object(dist, "all_reduce", side_effect=error), pytest.raises(TrainingError) as seen:
        Learners(torch.device("cpu"), size=2).count(1)
    assert str(error) in str(seen.value)
    assert isinstance(seen.value, LearnerLostError) == is_lost


def test_a_default_group_without_a_cpu_backend_is_left_alone(tmp_path, monkeypatch):
    for name, value in (LOOPBACK | {"RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Learners, "joined", True)  # or a group of one would skip its vote
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("cuda:gloo", store=store, rank=0, world_size=1)  # as NCCL alone is
    try:
        with join_torchrun("cpu", timeout=60) as learners:
            assert learners.count(3) == 3
    finally:
        dist.destroy_process_group()


V100, GTX_1080, T4, RTX_4090, FUTURE = (7, 0), (6, 1), (7, 5), (8, 9), (13, 0)
CUDA_13 = "sm_75 sm_80 sm_86 sm_90a sm_100 sm_120"


@pytest.mark.parametrize(
    ("built", "cards", "chosen"),
    [
        (CUDA_13, [V100], "cpu cpu"),
        (CUDA_13, [T4, RTX_4090], "cuda:0 cuda:1"),
        (CUDA_13, [GTX_1080, RTX_4090], "cuda:1 cuda:1"),
        (CUDA_13, [FUTURE], "cpu cpu"),
        (f"{CUDA_13} compute_120", [FUTURE, V100], "cuda:0 cuda:0"),
        ("gfx90a gfx1100", [(9, 0)], "cuda:0 cuda:0"),
    ],
)
def test_only_a_gpu_that_torch_has_kernels_for_is_used(built, cards, chosen):
    answers = {"is_available": True, "device_count": len(cards), "get_arch_list": built.split()}
    fakes = {name: Mock(return_value=answer) for name, answer in answers.items()}
    fakes |= {"get_device_capability": cards.__getitem__, "get_device_name": lambda _: "Old"}
    with patch.multiple(torch.cuda, **fakes):
        assert " ".join(map(str, choose_devices("auto", 2))) == chosen
        if "cuda:0" not in chosen:
            with pytest.raises(SettingsError, match=r"no kernels for cuda:0 \(Old\): install"):
                choose_devices("cuda", 1)


def test_a_seed_that_waits_for_cuda_to_start_is_kept():
    with patch.object(torch.cuda, "is_initialized", bool):
        torch.cuda.manual_seed_all(5)
        queued = torch.cuda._lazy_seed_tracker.get_calls()
        train(small("ppo"), Wander)
        assert torch.cuda._lazy_seed_tracker.get_calls() == queued


def test_every_gpus_generator_is_seeded_for_a_block_and_given_back():
    generators = [torch.Generator().manual_seed(seed) for seed in (5, 6)]
    fakes = {"is_initialized": lambda: True, "device_count": lambda: 2}
    with (
        patch.multiple(torch.cuda, default_generators=generators, current_device=int, **fakes),
        patch.multiple(torch.cuda.random, is_initialized=lambda: True, device_count=lambda: 2),
    ):
        with seeded(9):
            assert [each.initial_seed() for each in generators] == [9, 9]
        assert [each.initial_seed() for each in generators] == [5, 6]

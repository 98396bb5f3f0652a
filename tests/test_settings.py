"""Settings are read in any spelling, checked together, and never ignored."""

import dataclasses
import functools
import random
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minirl
from minirl import APPO, DQN, PPO, Linear, Piecewise
from minirl.cli.flags import field_comments
from minirl.core.schedules import parse_schedule
from minirl.errors import SettingsError
from minirl.runner.job import Options
from tests.helpers import ALGORITHMS, Wander, nightly, same_weights, small, train, weights

RECURRENT, EVALUATING = {"recurrent": True}, {"eval_every_steps": 100}
# field: another value, or (another value, the settings that the field needs)
CHANGES = {
    "num_envs": 2,
    "rollout_length": 4,
    "minibatch_size": 16,
    "gamma": 0.5,
    "lr": 0.01,
    "adam_eps": 0.01,
    "max_grad_norm": 1e-3,
    "hidden_sizes": [8, 8],
    "conv_layers": [[4, 2, 1]],
    "activation": "elu",
    "recurrent": True,
    "recurrent_cell": ("gru", RECURRENT),
    "recurrent_size": (4, RECURRENT),
    "normalize_observations": True,
    "clip_rewards": True,
    "log_every_steps": 50,
    "eval_every_steps": 100,
    "eval_episodes": (3, EVALUATING),
    "eval_greedy": (False, EVALUATING),
    "eval_max_steps": (1, EVALUATING),
    "checkpoint_every_steps": 50,
    "keep_checkpoints": 1,
    "channel_axis": "first",
    "average_steps": 50,
    "epochs": 3,
    "lam": 0.5,
    "clip": 1e-4,
    "value_coef": 3.0,
    "entropy_coef": 0.5,
    "value_clip": 1e-4,
    "target_kl": 1e-9,
    "shared_torso": False,
    "sequence_length": (2, RECURRENT),
    "max_lag": 3,
    "buffer_batches": 2,
    "target_every_updates": 1,
    "rho_max": 0.5,
    "target_ratio_max": 1.0,
    "kl_coef": (100.0, {"target_kl": 0.01}),
    "steps_per_update": 10,
    "learning_starts": 100,
    "epsilon": 0.1,
    "n_step": 1,
    "double_q": (False, {"lr": 0.03, "target_every_steps": 1_000}),
    "loss": "huber",
    "target_every_steps": 20,
    "target_tau": 0.5,
    "capacity": 100,
    "alpha": 1.0,
    "beta": 0.0,
    "sequence_overlap": (0, RECURRENT),
    "burn_in": (1, RECURRENT),
    "stored_state": (False, RECURRENT),
    "priority_mix": (0.0, RECURRENT),
}
# See test_actors.py, test_compiling.py, test_evaluation.py, and the last test here.
TESTED_ELSEWHERE = {"info_keys", "actors", "env_workers", "timeout_seconds", "threads", "compile"}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def outcome(config):
        """All that can be seen of a run, apart from its timings."""
        out, seen = tmp_path_factory.mktemp("run"), []

        def watch(run):
            seen.append(hash((out / "checkpoint.pt").read_bytes()))

        policy = train(config, partial(Wander, pixels=True), 200, out=out, callback=watch)
        lines = minirl.store.runfiles.read_metrics(out)
        return (
            weights(policy).tolist(),
            [(line["steps"], line.get("eval_return")) for line in lines],
            len(set(seen)),
            sorted(path.name for path in out.rglob("*.pt")),
        )

    return outcome


# In CI, test_resuming.py changes each field of DQN.
@pytest.mark.parametrize("algorithm", ["ppo", "appo", nightly("dqn")])
def test_each_field_changes_something(algorithm, outcome):
    base = small(algorithm)
    assert outcome(base) == outcome.__wrapped__(base)
    for field in dataclasses.fields(base):
        if field.name in TESTED_ELSEWHERE:
            continue
        change = (
            CHANGES[field.name]
            if field.name in CHANGES
            else {True: False, False: True}[field.default]
        )
        value, needed = change if isinstance(change, tuple) else (change, {})
        changed = small(algorithm, **needed, **{field.name: value})
        assert outcome(changed) != outcome(small(algorithm, **needed)), field.name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_field_that_takes_a_schedule_follows_it(algorithm):
    fields = [f.name for f in dataclasses.fields(small(algorithm)) if "Linear" in str(f.type)]
    assert len(fields) >= 3
    for name in fields:
        constant, flat, rising = (
            train(small(algorithm, **{name: value}), Wander)
            for value in (1e-4, Linear(1e-4, 1e-4), Piecewise((0, 1e-4), (100, 0.5)))
        )
        assert same_weights(constant, flat), name
        assert not same_weights(constant, rising), name


@pytest.mark.parametrize("kind", [PPO, APPO, DQN, Options])
def test_each_field_has_help_and_survives_toml(kind):
    assert field_comments(kind).keys() == {field.name for field in dataclasses.fields(kind)}
    assert kind(**kind().to_dict()) == kind()


def test_schedules():
    assert [Linear(1, 0).at(step, 10) for step in (0, 4, 10, 20)] == [1, 0.6, 0, 0]
    assert [Linear(0, 1, steps=4).at(step, 100) for step in (1, 50)] == [0.25, 1]
    schedule = Piecewise((10, 1), (20, 3), (40, 0))
    assert [schedule.at(step, 100) for step in (0, 15, 30, 99)] == [1, 2, 1.5, 0]


@given(st.dictionaries(st.integers(0, 10**12), st.floats(0, 1e9), min_size=2, max_size=4))
def test_a_schedule_survives_being_written(points):
    start, end, *_ = points.values()
    for schedule in (Piecewise(*sorted(points.items())), Linear(start, end, max(points))):
        assert parse_schedule(str(schedule)) == schedule


def test_values_may_be_text_or_numpy():
    given = dict(capacity="1e6", learning_starts="1_000", n_step=np.int64(2), minibatch_size=32.0)
    given |= dict(hidden_sizes="64,32", dueling="False", max_grad_norm="none", lr="linear:1e-3,0")
    plain = dict(capacity=10**6, learning_starts=1000, n_step=2, minibatch_size=32)
    plain |= dict(hidden_sizes=(64, 32), dueling=False, max_grad_norm=None, lr=Linear(0.001, 0.0))
    assert repr(DQN(**given)) == repr(DQN(**plain))


def test_all_problems_are_listed_together():
    with pytest.raises(SettingsError) as caught:
        DQN(
            gamma=1.5,
            lr=float("nan"),
            epsilon=Linear(2, 0),
            n_step=2.5,
            num_envs=True,
            loss="l1",
            conv_layers=[(8, 3)],
            beta="piecewise:5=1,2=0",
            burn_in=4,
            clip=0.2,
        )
    named = sorted(problem.split()[0] for problem in caught.value.problems)
    assert named == sorted(
        [
            "DQN",
            "gamma",
            "lr",
            "epsilon",
            "n_step",
            "num_envs",
            "loss",
            "conv_layers",
            "beta",
            "burn_in",
        ]
    )


@pytest.mark.parametrize(
    ("config", "env", "message"),
    [
        (DQN(), "Pendulum-v1", "needs a Discrete action space.*Use PPO or APPO"),
        (PPO(conv_layers=[(8, 3, 1)]), "CartPole-v1", "conv_layers has no effect"),
        (PPO(conv_layers=[(8, 9, 1)]), partial(Wander, pixels=True), "less than the next kernel"),
        (PPO(normalize_observations=True), "FrozenLake-v1", "no effect on discrete"),
        (PPO(env_workers=2), "ALE/Pong-v5", "env_workers has no effect"),
        (DQN(save_replay=True), "CartPole-v1", "save_replay has no effect without out"),
        (PPO(rollout_length=10**12), "CartPole-v1", "would need .* GB"),
        (PPO(hidden_sizes=(10**7, 10**7)), "CartPole-v1", "network would need"),
        (PPO(recurrent=True, recurrent_size=10**7), "CartPole-v1", "network would need"),
        (DQN(capacity=10**13), "CartPole-v1", "replay buffer would need"),
        (DQN(minibatch_size=10**12), "CartPole-v1", "would need .* GB"),
        (APPO(actors=10**6), "CartPole-v1", "actors would need"),
        (APPO(max_lag=10**18), "CartPole-v1", "actors would need"),
        (APPO(buffer_batches=10**12), "CartPole-v1", "would need .* GB"),
        (PPO, "CartPole-v1", r"config must be minirl.PPO\(\)"),
    ],
)
def test_what_cannot_work_is_refused_before_training(config, env, message):
    with pytest.raises(SettingsError, match=message):
        train(config, env, callback=pytest.fail)


def test_asking_for_more_gpus_than_exist_says_how_many_were_found(monkeypatch):
    choose = minirl.runner.devices.choose_devices
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (9, 0))
    assert [device.index for device in choose("auto", 3)] == [0, 1, 0]
    assert [device.index for device in choose("cuda", 2)] == [0, 1]
    assert [device.index for device in choose("cuda:1", 2)] == [1, 1]
    with pytest.raises(SettingsError, match=r"needs 4 GPU\(s\) here, and 2 found"):
        minirl.train(PPO(), "CartPole-v1", 1, learners=4, device="cuda")


@pytest.mark.parametrize(
    ("is_built", "torch_says", "message"),
    [
        (False, "", "is a CPU-only build. Install a CUDA build"),
        (True, "The NVIDIA driver on your system is too old (found version 11040).", "Update it"),
        (True, "No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_reason_for_having_no_gpu_has_its_own_fix(is_built, torch_says, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(torch_says)))
    with pytest.raises(SettingsError, match=message):
        minirl.train(PPO(), "CartPole-v1", 1, device="cuda")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_seed_repeats_and_leaves_the_callers_generators_alone(algorithm):
    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    config, before = small(algorithm, recurrent=True), states()
    first = train(config, Wander, seed=7)
    assert states() == before
    torch.rand(1)
    assert same_weights(train(config, Wander, seed=7), first)
    assert not same_weights(train(config, Wander, seed=8), first)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_threads_are_set_for_the_run_alone(algorithm):
    seen, config = [], small(algorithm, threads=2, rollout_length=1)
    train(config, Wander, steps=1, callback=lambda _: seen.append(torch.get_num_threads()))
    assert (seen, torch.get_num_threads()) == ([2], 1)

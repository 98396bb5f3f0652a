"""A resumed run is the same run, or says how it differs. An old run goes only for a new one."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import minirl
from minirl.cli import main
from minirl.errors import SettingsError
from minirl.store import checkpoint
from minirl.store.runfiles import read_lines, read_metrics
from tests.helpers import (
    LOOPBACK,
    Wander,
    free_port,
    nightly,
    no_torchrun,
    same_weights,
    small,
    train,
    weights,
)
from tests.test_settings import CHANGES, TESTED_ELSEWHERE

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"
REFUSED = {"normalize_rewards", "value_rescaling", "normalize_observations", "channel_axis"}
REFUSED |= {"hidden_sizes", "conv_layers", "activation", "shared_torso", "dueling"}
REFUSED |= {"recurrent", "recurrent_cell", "recurrent_size"}
TAKE_EFFECT = set(
    """num_envs rollout_length gamma lr adam_eps max_grad_norm clip_rewards log_every_steps
    eval_every_steps eval_episodes eval_greedy eval_max_steps checkpoint_every_steps
    keep_checkpoints epochs minibatch_size lam clip value_coef entropy_coef value_clip target_kl
    normalize_advantages sequence_length max_lag buffer_batches target_every_updates rho_max
    target_ratio_max kl_coef steps_per_update learning_starts epsilon n_step double_q loss
    target_every_steps target_tau capacity prioritized alpha beta save_replay sequence_overlap
    burn_in stored_state priority_mix average_steps""".split()  # noqa: SIM905
)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def crash(run):
    raise ZeroDivisionError


@pytest.mark.filterwarnings("ignore::minirl.MinirlWarning")
@pytest.mark.parametrize("algorithm", [nightly("ppo"), nightly("appo"), "dqn"])
def test_a_changed_setting_is_refused_or_announced_and_in_effect(algorithm, tmp_path):
    env, starts = partial(Wander, pixels=True), {}

    def resumed(before, after):
        """All that can be seen of it, apart from its timings."""
        if before not in starts:
            train(before, env, 100, out=(folder := tmp_path / str(len(starts))))
            starts[before] = folder
        shutil.rmtree(out := tmp_path / "resumed", ignore_errors=True)
        shutil.copytree(starts[before], out)
        saves = set()
        note = lambda run: saves.add((out / "checkpoint.pt").read_bytes())  # noqa: E731
        policy = train(after, env, 300, out=out, resume=True, callback=note)
        lines = [(line["steps"], line.get("eval_return")) for line in read_metrics(out)]
        return weights(policy).tolist(), lines, len(saves), len(list(out.rglob("*.pt")))

    unchanged = {}
    for field in dataclasses.fields(small(algorithm)):
        if (name := field.name) in TESTED_ELSEWHERE:
            continue
        assert name in REFUSED | TAKE_EFFECT, f"decide what a change of {name} does to a resume"
        change = CHANGES.get(name, not field.default)
        value, needed = change if isinstance(change, tuple) else (change, {})
        before, after = small(algorithm, **needed), small(algorithm, **needed, **{name: value})
        if name in REFUSED:
            with pytest.raises(SettingsError, match=name):
                resumed(before, after)
            continue
        unchanged[before] = unchanged.get(before) or resumed(before, before)
        with pytest.warns(minirl.MinirlWarning, match=f"{name} from"):
            assert resumed(before, after) != unchanged[before], name


def test_another_env_is_announced_and_leaves_no_rows_or_returns_behind(tmp_path, capsys):
    config, limit = small("dqn", save_replay=True), lambda n: {"max_episode_steps": n}
    train(config, "CartPole-v1", out=tmp_path, env_kwargs=limit(2))
    with pytest.warns(minirl.MinirlWarning, match="env_kwargs from"):
        minirl.resume(tmp_path, steps=300, env_kwargs=limit(3))
    said = capsys.readouterr().err
    assert "the replay buffer is from another env" in said
    assert "changing steps from 200 to 300" in said
    first, last = read_metrics(tmp_path)
    assert (first["mean_return"], last["mean_return"]) == (2, 3)
    history = read_lines(tmp_path / "history.jsonl", "from_step")
    stretches = [(line["from_step"], line["settings"]["env_kwargs"]) for line in history]
    assert stretches == [(0, limit(2)), (first["steps"], limit(3))]


@pytest.mark.filterwarnings("error::minirl.MinirlWarning")
def test_the_same_call_is_no_change(tmp_path):
    helpers, start = [object(), object()], train(small("dqn"), Wander, 1)
    for steps, helper, first in zip((100, 200), helpers, (start, None), strict=True):
        options = dict(env_kwargs={"helper": helper}, start_from=first, auto_resume=True)
        train(small("dqn"), lambda helper: Wander(), steps, out=tmp_path, **options)
    assert read_metrics(tmp_path)[-1]["steps"] >= 200


def test_a_resume_with_nothing_left_changes_no_file(tmp_path):
    train(small("ppo", eval_every_steps=1, keep_checkpoints=2), "CartPole-v1", out=tmp_path)
    before = contents(tmp_path)
    with pytest.warns(minirl.MinirlWarning, match="no steps left, so this is not changed"):
        minirl.resume(tmp_path, steps=10, lr=0.5, seed=7, eval_greedy=False, checkpoint="best")
    assert contents(tmp_path) == before


class Counted(gymnasium.Env):
    """Episodes of three steps, so that a rollout of eight rows holds two, whatever the policy."""

    observation_space, action_space, wage = Box(0, 1, (1,)), Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1), {}

    def step(self, action):
        self.time += 1
        return np.ones(1), Counted.wage, self.time == 3, False, {"wage": Counted.wage}


@settings(max_examples=15)
@given(
    wages=st.permutations(range(6)),
    stops=st.dictionaries(st.integers(1, 5), st.sampled_from(["stop", "crash"]), min_size=1),
    periods=st.tuples(*[st.sampled_from([1, 50, 1000])] * 2),
)
def test_every_count_carries_on_wherever_the_run_stops(wages, stops, periods, tmp_path_factory):
    out, pending, per_iteration = tmp_path_factory.mktemp("run"), dict(stops), 4 * 6
    every = dict(checkpoint_every_steps=periods[0], log_every_steps=periods[1], eval_every_steps=1)
    config = small("ppo", **every, eval_episodes=1, info_keys=["wage"])

    def step_in(run):
        Counted.wage = wages[run.iteration - 1]
        {"stop": type(run).stop, "crash": crash, None: id}[pending.pop(run.iteration, None)](run)

    for _ in range(len(stops) + 1):
        with suppress(ZeroDivisionError):
            train(config, Counted, 6 * per_iteration, out=out, auto_resume=True, callback=step_in)

    lines = read_metrics(out)
    counts = [(line["steps"], line["episodes"], line["updates"]) for line in lines]
    assert counts == [(per_iteration * i, 8 * i, 4 * i) for i in range(1, 7)]
    assert np.all(np.diff([line["seconds"] for line in lines]) > 0)
    assert all(line["mean_return"] == pytest.approx(3 * line["info/wage"]) for line in lines)
    best = checkpoint.read(out / "kept/best.pt")["training"]
    assert (best["eval_return"], best["steps"]) == (15, per_iteration * (wages.index(5) + 1))


def test_episodes_since_the_last_line_are_in_the_checkpoint(tmp_path):
    config = small("ppo", checkpoint_every_steps=1)
    with pytest.raises(ZeroDivisionError):
        train(config, Counted, out=tmp_path, callback=lambda run: run.iteration == 3 and crash(run))
    train(config, Counted, 5 * 24, out=tmp_path, resume=True)
    assert [line["episodes"] for line in read_metrics(tmp_path)] == [5 * 8]


@pytest.mark.parametrize("loader", [event_accumulator, plugin_event_accumulator])
def test_tensorboard_loses_the_steps_after_the_checkpoint(loader, tmp_path):
    def steps(events):
        is_plain = loader is event_accumulator
        return [e.step for e in (events.Scalars if is_plain else events.Tensors)("loss")]

    config = small("ppo", log_every_steps=1, checkpoint_every_steps=96)
    with pytest.raises(ZeroDivisionError):
        train(config, Counted, out=tmp_path, callback=lambda run: run.iteration == 8 and crash(run))
    watching = loader.EventAccumulator(str(tmp_path)).Reload()
    assert steps(watching) == [24 * i for i in range(1, 8)]
    train(config, Counted, 5 * 24, out=tmp_path, resume=True)
    for events in (watching, loader.EventAccumulator(str(tmp_path))):
        assert steps(events.Reload()) == [24 * i for i in range(1, 6)]


@pytest.mark.parametrize("ending", [crash, lambda run: run.stop()])
def test_an_old_run_stays_until_the_new_one_has_learned(ending, tmp_path):
    keeping = dict(
        save_replay=True, keep_checkpoints=2, eval_every_steps=1, checkpoint_every_steps=1
    )
    config = small("dqn", **keeping, eval_episodes=1)
    train(config, Counted, 150, out=tmp_path)
    before, options = contents(tmp_path), dict(out=tmp_path, overwrite=True, seed=1)
    with suppress(ZeroDivisionError):  # while it warms up
        train(config, Counted, **options, callback=lambda run: run.iteration == 2 and ending(run))
    assert contents(tmp_path) == before

    new = train(config, Counted, 96, **options)
    assert same_weights(minirl.load(tmp_path), new)
    assert [line["steps"] for line in read_metrics(tmp_path)] == [24, 48, 72, 96]
    assert list(minirl.checkpoints(tmp_path)) == [72, 96]
    assert [path.name for path in tmp_path.glob("replay*")] == ["replay-96-0.pt"]


@pytest.mark.parametrize("release", ["first", "this"])
def test_only_what_minirl_wrote_is_deleted(release, tmp_path):
    out, config = tmp_path / "run", small("dqn", save_replay=True, keep_checkpoints=1)
    shutil.copytree(FORMAT_1 / "dqn", out) if release == "first" else train(
        config, Counted, out=out
    )
    old = [*out.glob("replay*"), *out.glob("events*"), *out.glob("kept/*")]
    names = "replay-7-0.pt", "replay-my-copy.pt.bak", "events.out.tfevents.mine.minirl"
    mine = dict.fromkeys([*names, "kept/step-7.pt", "kept/mine.pt"], b"mine")
    (out / "kept").mkdir(exist_ok=True)
    for name in mine:
        (out / name).write_bytes(b"mine")
    train(config, Counted, 100, out=out, overwrite=True)
    train(config, Counted, 150, out=out, resume=True)
    assert mine.items() <= contents(out).items()
    assert old
    assert not any(path.exists() for path in old)


def test_one_command_starts_continues_and_finds_nothing_to_do(tmp_path, capsys):
    command = ["train", "ppo", "--env=CartPole-v1", f"--out={tmp_path}", "--auto-resume"]
    for steps in (1, 1500, 1500):
        assert main([*command, f"--steps={steps}"]) == 0
    assert [line["updates"] for line in read_metrics(tmp_path)] == [16, 32]
    assert "nothing is left to do" in capsys.readouterr().err


DIES_ONCE = """
import os, minirl

def die(run):
    if run.iteration == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)

config = minirl.PPO(rollout_length=8, checkpoint_every_steps=1, log_every_steps=1)
callback = die if os.environ["RANK"] == "1" else None
minirl.train(config, "CartPole-v1", 600, out="run", auto_resume=True, callback=callback)
"""


@pytest.mark.nightly
@no_torchrun
def test_torchrun_restarts_a_run_where_it_was(tmp_path):
    (tmp_path / "train.py").write_text(DIES_ONCE)
    launch = "--nproc-per-node=2 --max-restarts=1 --master-addr=127.0.0.1 --local-addr=127.0.0.1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    command = [*torchrun, f"--master-port={free_port()}", "train.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | LOOPBACK, check=True, timeout=100)
    lines, history = read_metrics(tmp_path / "run"), (tmp_path / "run/history.jsonl").read_text()
    assert [line["updates"] for line in lines] == [4 * (i + 1) for i in range(len(lines))]
    assert lines[-1]["steps"] >= 600
    assert [json.loads(x)["from_step"] for x in history.splitlines()] == [0, lines[1]["steps"]]


TWO_MACHINES = """
import os, minirl

rank = os.environ["RANK"]
for config, steps in (minirl.DQN(), 100 + int(rank)), (minirl.DQN(save_replay=True), 100):
    try:
        minirl.train(config, "CartPole-v1", steps, device="cpu", out=rank)
    except minirl.MinirlError as error:
        print(error)
"""


@no_torchrun
def test_machines_that_share_too_little_are_told_at_the_start(tmp_path):
    group = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()) | LOOPBACK
    start = partial(subprocess.Popen, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    command = sys.executable, "-c", TWO_MACHINES
    for machine in [start(command, env=os.environ | group | {"RANK": rank}) for rank in "01"]:
        printed, _ = machine.communicate(timeout=240)
        assert "learner 1 differs from learner 0 (steps from 100 to 101)" in printed
        assert "save_replay needs an out folder that all machines share" in printed

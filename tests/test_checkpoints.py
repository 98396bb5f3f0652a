"""Nothing is lost: resuming, damaged files, full disks and numbers that are not finite."""

import copy
import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import minirl
import minirl.cli
from minirl.errors import CheckpointError, EnvError, SettingsError, TrainingError
from minirl.store.runfiles import read_metrics
from tests.helpers import (
    ALGORITHMS,
    Wander,
    experience,
    learner_for,
    same_weights,
    small,
    train,
    weights,
)

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"
ENV = partial(Wander, masked=True, pixels=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_first_update_after_a_resume_is_the_update_without_one(algorithm, tmp_path):
    extras = {"ppo": {"minibatch_size": 8}, "appo": {"target_kl": 1e-6}, "dqn": {"target_tau": 0.5}}
    settings = {"recurrent": True, "normalize_observations": True, "normalize_rewards": True}
    config = small(algorithm, **settings, **extras[algorithm])

    def update(learner, data):
        learner.update(learner.run.batch(data) if isinstance(data, np.ndarray) else copy.copy(data))
        parts = [learner.network, learner.run.kept.get("target", learner.network)]
        kl_coef = learner.run.kept.get("kl_coef", 0)
        return [
            *map(weights, parts),
            kl_coef,
            learner.run.steps,
            torch.rand(3),
            learner.run.rng.random(),
        ]

    options = {"steps": 1_000, "out": str(tmp_path)}
    with learner_for(config, ENV, **options) as learner:
        run = learner.run
        for _ in run.iterations():
            run.collect()
            update(learner, data := experience(learner))
            if run.steps > 100:
                run.stop()
        expected = update(learner, data)
    with learner_for(config, ENV, resume=True, **options) as learner:
        learner.run.storage.begin()
        torch.testing.assert_close(update(learner, data), expected, rtol=0, atol=0)


@pytest.mark.parametrize("save_replay", [True, False])
def test_a_resume_keeps_the_buffer_or_says_so_and_warms_up_again(save_replay, tmp_path, capsys):
    config, before, after = small("dqn", save_replay=save_replay, learning_starts=100), [], []

    def note(into, run):
        priorities = run.storage.replay.tree.weights.copy() if save_replay else None
        into.append((run.steps, run.optimizer.updates, priorities))

    train(config, Wander, 300, out=tmp_path, callback=partial(note, before))
    with learner_for(config, Wander, out=str(tmp_path), resume=True) as learner:
        replay = minirl.dqn.build_replay(config, learner.run)
    assert ("warming up again" in capsys.readouterr().err) != save_replay
    assert np.array_equal(replay.tree.weights, before[-1][2]) if save_replay else not replay.ready

    train(config, Wander, 600, out=tmp_path, resume=True, callback=partial(note, after))
    idle = [steps - before[-1][0] for steps, updates, _ in after if updates == before[-1][1]]
    assert idle == [] if save_replay else 60 < max(idle) < 100 + config.steps_per_update


def test_metrics_continue_without_the_lines_that_the_checkpoint_never_saw(tmp_path):
    config = small("ppo", log_every_steps=1, checkpoint_every_steps=100)
    with pytest.raises(ZeroDivisionError):
        train(config, Wander, 400, out=tmp_path, callback=lambda run: run.steps > 180 and 1 / 0)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"steps": 1')
    train(config, Wander, 400, out=tmp_path, resume=True)

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["updates"] for line in lines] == [4 * (i + 1) for i in range(len(lines))]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == [line["steps"] for line in lines]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_a_run_is_never_overwritten_unasked(tmp_path):
    policy = train(small("ppo"), Wander, out=tmp_path)
    before = contents(tmp_path)
    for config, env, options, message in [
        (small("ppo"), Wander, {}, "already holds a run"),
        (small("dqn"), Wander, {"resume": True}, "a run of PPO, and not of DQN"),
        (small("ppo", hidden_sizes=[9]), Wander, {"resume": True}, r"hidden_sizes is \(9,\), not"),
        (small("ppo"), "CartPole-v1", {"resume": True}, "its observations are"),
        (small("dqn"), "Pendulum-v1", {"overwrite": True}, "needs a Discrete action space"),
    ]:
        with pytest.raises((CheckpointError, SettingsError), match=message):
            train(config, env, out=tmp_path, **options)
    with pytest.raises(CheckpointError, match="holds a run"):
        policy.save(tmp_path)
    assert contents(tmp_path) == before

    def intrude(run):
        with pytest.raises(CheckpointError, match="another process is training"):
            train(small("ppo"), Wander, out=tmp_path, resume=True)

    replacement = train(small("dqn"), Wander, 1, out=tmp_path, overwrite=True, callback=intrude)
    assert same_weights(minirl.load(tmp_path), replacement)
    assert len(read_metrics(tmp_path)) == len(list(tmp_path.glob("events*"))) == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bad_file_gets_one_line_and_runs_nothing(tmp_path):
    train(small("ppo"), Wander, 1, out=tmp_path)
    whole, path = (tmp_path / "checkpoint.pt").read_bytes(), tmp_path / "bad.pt"
    content = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    weight = content["policy"]["weights"]["policy_head.weight"].numpy().tobytes()
    for message, bad in [
        ("cut short", whole[: len(whole) // 2]),
        ("cut short", b""),
        ("damaged", whole.replace(weight, weight[::-1])),
        ("not a minirl checkpoint", b"just text"),
        ("not a minirl checkpoint", {"weight": torch.ones(1)}),
        ("not a minirl checkpoint", torch.ones(3)),
        ("not a minirl checkpoint", content | {"extra": Trap(tmp_path / "sprung")}),
        ("not a whole minirl checkpoint", content | {"policy": {}}),
        ("has format 3.*upgrade minirl", content | {"format": 3}),
    ]:
        path.write_bytes(bad) if isinstance(bad, bytes) else torch.save(bad, path)
        with pytest.raises(CheckpointError, match=message) as caught:
            minirl.load(path)
        assert "\n" not in str(caught.value)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(CheckpointError, match="there is no checkpoint"):
        minirl.load(tmp_path / "missing")


@pytest.mark.parametrize("writes_that_fit", [6, 7])  # the disk fills at a shard, or just after it
def test_a_full_disk_leaves_the_last_checkpoint_and_its_buffer(
    writes_that_fit, tmp_path, monkeypatch, capsys
):
    config, room = (
        small("dqn", save_replay=True, checkpoint_every_steps=100),
        iter(range(writes_that_fit)),
    )

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(CheckpointError, match=r"No space left.*unchanged"):
            train(config, Wander, 400, out=tmp_path)
    assert not list(tmp_path.glob("*.partial"))
    train(config, Wander, 400, out=tmp_path, resume=True)
    assert capsys.readouterr().err.startswith("minirl: resuming at step 1")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (np.nan, EnvError, r"\(env \d\), step \d+ .*reward is NaN"),
        (3e38, TrainingError, r"in update \d+, near step \d+: .* is (inf|nan)"),
    ],
)
def test_numbers_that_are_not_finite_stop_the_run_unsaved(
    algorithm, reward, error, message, tmp_path
):
    class Breaks(Wander):
        steps = 0

        def step(self, action):
            self.steps += 1
            obs, usual, *rest = super().step(action)
            return obs, reward if self.steps > 30 else usual, *rest

    config = small(algorithm, checkpoint_every_steps=1, normalize_rewards=False)
    with pytest.raises(error, match=message):
        train(config, Breaks, 1_000, out=tmp_path)
    assert weights(minirl.load(tmp_path)).isfinite().all()


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    def poison(run):
        run.network.value_head.bias.data[:] = np.inf

    with pytest.raises(TrainingError, match=r"value_head\.bias is NaN or infinite"):
        train(small("ppo"), Wander, 1, out=tmp_path, callback=poison)
    assert weights(minirl.load(tmp_path)).isfinite().all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_run_folders_of_format_1_still_open_and_resume(algorithm, tmp_path, capsys):
    """These folders must never be written again. expected.json holds what their writer computed."""
    folder = shutil.copytree(FORMAT_1 / algorithm, tmp_path / "run")
    expected, policy = json.loads((folder / "expected.json").read_text()), minirl.load(folder)
    state = policy.initial_state()
    for step in expected:
        outputs, state = policy.inspect(step["obs"], state, mask=step["mask"])
        for name, values in step["outputs"].items():
            np.testing.assert_allclose(getattr(outputs, name), values, rtol=1e-4, atol=1e-5)

    lines = read_metrics(folder)
    assert minirl.cli.main(["train", "--resume", f"--out={folder}", "--steps=600"]) == 0
    assert "empty buffer" not in capsys.readouterr().err
    assert read_metrics(folder)[: len(lines)] == lines
    assert read_metrics(folder)[-1]["updates"] > lines[-1]["updates"]

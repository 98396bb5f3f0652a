"""The Atari pipeline, against Gymnasium's wrappers and the game itself."""

import dataclasses
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import minirl
from minirl.atari import is_atari
from minirl.core.batch import row_dtype
from minirl.errors import SettingsError
from minirl.replay import Replay
from minirl.runner.progress import Metrics
from minirl.runner.source import EnvSource
from minirl.store.runfiles import read_metrics
from tests.helpers import nightly, small, train

PLAIN = {"noop_max": 0, "fire_on_reset": False, "sticky_actions": 0}


def play(env_id, steps, **options):
    """Rows [steps + 1, 1] of seeded random play, and the last info."""
    source = EnvSource(env_id, options, seed=0)
    rows = np.zeros((steps + 1, 1), row_dtype(source.spec))
    rows["action"] = np.random.default_rng(0).integers(4, size=rows.shape)
    with closing(source.open(1)) as envs:
        envs.reset(rows[0], seed=0)
        for t in range(steps):
            envs.step(rows[t], rows[t + 1])
    return rows, envs.info


def wrapped(game, size=84, stack=4):
    env = gymnasium.make(f"ale_py:{game}NoFrameskip-v4")
    env = AtariPreprocessing(env, noop_max=0, screen_size=size)
    return FrameStackObservation(env, stack, padding_type="zero")


@pytest.mark.parametrize(
    ("env_id", "game", "size", "stack"),
    [
        ("ALE/Pong-v5", "Pong", 84, 4),
        ("PongNoFrameskip-v4", "Pong", 84, 4),
        ("ale_py:Breakout-v4", "Breakout", 42, 2),
    ],
)
def test_frames_equal_gymnasiums_pixel_for_pixel(env_id, game, size, stack):
    rows, info = play(env_id, 100, frame_size=size, frame_stack=stack, **PLAIN)
    env = wrapped(game, size, stack)
    frames = [env.reset(seed=0)[0], *(env.step(action)[0] for action in rows["action"][:-1, 0])]
    assert np.array_equal(rows["obs"][:, 0], frames)
    assert info["episode_frame_number"] == 4 * 100


@pytest.fixture
def register(monkeypatch):
    def register(kwargs, **fields):
        assert is_atari("ALE/Breakout-v5")
        spec = gymnasium.spec("BreakoutNoFrameskip-v4")
        spec = dataclasses.replace(spec, id="Mine-v0", kwargs=spec.kwargs | kwargs, **fields)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register


@pytest.mark.parametrize(
    "kwargs", [{"mode": 4}, {"difficulty": 1, "full_action_space": True}], ids=str
)
def test_an_ids_variant_is_the_game_that_gymnasium_makes_of_it(kwargs, register):
    rows, _ = play(register(kwargs), 150, **PLAIN)
    env = FrameStackObservation(
        AtariPreprocessing(gymnasium.make("Mine-v0"), noop_max=0), 4, padding_type="zero"
    )
    first, steps = env.reset(seed=0)[0], [env.step(a) for a in rows["action"][:-1, 0]]
    frames = np.array([first, *(step[0] for step in steps)], int)
    assert np.abs(rows["obs"][:, 0] - frames).max() <= 1  # a half may be rounded either way
    assert rows["reward"][:-1, 0].tolist() == [step[1] for step in steps]
    assert EnvSource("Mine-v0", {}, 0).spec.action_space == env.action_space
    standard, _ = play("BreakoutNoFrameskip-v4", 150, **PLAIN)
    assert np.abs(standard["obs"][:, 0] - frames).max() > 1


@pytest.mark.parametrize(
    ("kwargs", "max_episode_steps", "steps"),
    [
        ({"max_num_frames_per_episode": 40}, None, 10),
        ({"max_num_frames_per_episode": 40, "frameskip": 8, "mode": 4}, None, 5),
        ({"frameskip": 2, "full_action_space": True}, 7, 7),
        ({"frameskip": 4, "continuous": True}, 6, 6),
        ({"frameskip": 4, "obs_type": "ram"}, 6, 6),
    ],
)
def test_an_ids_limits_and_spaces_are_kept(kwargs, max_episode_steps, steps, register):
    env_id = register(kwargs, max_episode_steps=max_episode_steps)
    options = {} if "obs_type" in kwargs else {"frame_size": 16}
    policy = train(small("ppo", num_envs=1), env_id, 1, env_kwargs=options)
    assert minirl.evaluate(policy, env_id, 1).lengths == [steps]
    assert policy.action_space == gymnasium.make(env_id).action_space
    assert policy.observation_space.shape == ((4, 16, 16) if options else (128,))


def test_an_actor_plays_an_id_that_only_the_learner_has_registered(register, tmp_path):
    env_id = register({"mode": 4, "max_num_frames_per_episode": 12})
    train(
        small("appo", actors=1, num_envs=1), env_id, 1, env_kwargs={"frame_size": 8}, out=tmp_path
    )
    assert read_metrics(tmp_path)[-1]["mean_length"] == 3


@pytest.mark.parametrize("kwargs", [{}, {"difficulty": 1}], ids=str)
def test_sticky_actions_do_not_swallow_the_fire_that_starts_a_game(kwargs, register):
    env_id = register(kwargs | {"repeat_action_probability": 0.25})
    source = EnvSource(env_id, {"max_frames": 40, "frame_stack": 1}, seed=0)
    rows = np.zeros((11 * 20, 1), row_dtype(source.spec))  # 20 games of doing nothing
    with closing(source.open(1)) as envs:
        envs.reset(rows[0], seed=0)
        for t in range(len(rows) - 1):
            envs.step(rows[t], rows[t + 1])
    games = rows["obs"].reshape(20, 11, -1)
    assert (games[:, 6] != games[:, 8]).any(1).all()  # the ball is moving


def test_a_ready_made_vector_env_is_refused():
    with pytest.raises(SettingsError, match=r"clips the score.*give the game's id"):
        train(small("ppo"), lambda: gymnasium.make_vec("ale_py:ALE/Pong-v5", 4))


def test_without_max_pooling_a_frame_is_the_last_screen_alone():
    rows, _ = play("ALE/Pong-v5", 100, frame_stack=1, max_pool=False, **PLAIN)
    env = gymnasium.make("ale_py:PongNoFrameskip-v4")
    env = AtariPreprocessing(env, noop_max=0, frame_skip=1)  # which has nothing to pool
    screens = [env.reset(seed=0)[0]]
    screens += [env.step(action)[0] for action in rows["action"][:-1, 0].repeat(4)]
    assert np.array_equal(rows["obs"][:, 0, 0], screens[::4])


@pytest.mark.parametrize("life_loss", [nightly(False), True])
def test_the_score_is_the_raw_score_of_a_whole_game(life_loss):
    rows, _ = play("ALE/SpaceInvaders-v5", 1_000, life_loss=life_loss, **PLAIN)
    env, score, steps, over = wrapped("SpaceInvaders"), 0, 0, False
    env.reset(seed=0)
    while not over:
        _, reward, over, _, _ = env.step(rows["action"][steps, 0])
        score, steps = score + reward, steps + 1
    metrics = Metrics()
    metrics.count_episodes(rows, actor=0)
    assert metrics.finished[0] == [score, steps]
    assert rows["reward"].max() > 1
    assert rows["terminated"][:steps].sum() == (3 if life_loss else 1)
    assert rows["valid"][: steps + 2, 0].tolist() == [True] * steps + [False, True]


def test_replay_rebuilds_every_stack_from_single_frames():
    rows, _ = play("BreakoutNoFrameskip-v4", 400, life_loss=True, max_frames=600)
    rows["log_prob"] = np.arange(401)[:, None]  # a tag
    replay = Replay(rows.dtype, 1, capacity=300, frame_stack=4)
    replay.add(rows)
    sample = replay.sample(1_500, np.random.default_rng(0)).rows
    assert sample["first"].any()
    assert not sample["valid"].all()
    assert np.array_equal(sample["obs"], rows["obs"][sample["log_prob"].astype(int), 0])
    assert replay.ring.itemsize < 84 * 84 + 32


def test_each_option_changes_the_game_and_the_id_sets_stickiness():
    def frames(env_id="BreakoutNoFrameskip-v4", **options):
        rows, info = play(env_id, 30, **PLAIN | options)
        return hash(rows["obs"].tobytes()), info["episode_frame_number"].item()

    changes = [{}, {"sticky_actions": 0.25}, {"noop_max": 30}, {"fire_on_reset": True}]
    assert len({frames(**change) for change in changes}) == 4
    assert frames(sticky_actions=None) == frames()
    assert frames("ALE/Breakout-v5", sticky_actions=None) == frames(sticky_actions=0.25)


def test_the_learner_clips_rewards_and_the_checkpoint_keeps_the_preprocessing(tmp_path):
    options, clipped = {"frame_size": 20, "frame_stack": 2, "max_frames": 80}, []

    def scale_a_reward(run):
        rows = np.zeros((1, 1), run.row_dtype)
        rows["reward"] = 30
        clipped.append(run.batch(rows).reward.item())

    config = small("dqn", num_envs=1)
    train(config, "ALE/Pong-v5", 8, env_kwargs=options, out=tmp_path, callback=scale_a_reward)
    assert clipped == [1]
    policy = minirl.load(tmp_path)
    assert policy.observation_space.shape == (2, 20, 20)
    assert minirl.evaluate(policy, "ALE/Pong-v5", 1).lengths[0] <= 20


def test_only_a_newer_option_that_is_set_enters_the_record():
    """A resume compares records, and the first release's have no such keys."""
    assert "max_pool" not in EnvSource("ALE/Pong-v5", {}, seed=0).spec.atari
    assert EnvSource("ALE/Pong-v5", {"max_pool": False}, seed=0).spec.atari["max_pool"] is False


def test_an_unknown_option_and_a_missing_extra_say_what_to_do(monkeypatch):
    with pytest.raises(SettingsError, match="nearest is 'frame_stack'"):
        EnvSource("ALE/Pong-v5", {"framestack": 2}, seed=0)
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5")
    with pytest.raises(SettingsError, match="needs the atari extra"):
        EnvSource("ALE/Pong-v5", {}, seed=0)


def test_cropping_cuts_rows_from_every_frame():
    whole, _ = play("ALE/Pong-v5", 5, frame_size=42, **PLAIN)
    cropped, _ = play("ALE/Pong-v5", 5, frame_size=42, crop_rows=(6, 2), **PLAIN)
    assert np.array_equal(cropped["obs"], whole["obs"][..., 6:40, :])
    with pytest.raises(SettingsError, match="must leave at least 8"):
        play("ALE/Pong-v5", 1, crop_rows=(80, 0))

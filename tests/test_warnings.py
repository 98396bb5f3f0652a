"""What a user brings is used as it was meant, or gets a warning with the fix."""

import dataclasses
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import minirl
from minirl.atari import is_atari
from minirl.cli.plot import group_by_settings
from minirl.errors import SettingsError
from minirl.store.runfiles import ADDED_SETTINGS, read_metrics, read_settings
from tests.helpers import Wander, small, train

pytestmark = pytest.mark.filterwarnings("error::minirl.MinirlWarning")
warns = partial(pytest.warns, minirl.MinirlWarning)


class Picture(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, shape, dtype="uint8"):
        self.observation_space = Box(0, 255, shape, dtype)
        self.picture = np.arange(np.prod(shape)).reshape(shape).astype(dtype)

    def reset(self, *, seed=None, options=None):
        return self.picture, {}

    def step(self, action):
        return self.picture, 0, True, False, {}


def test_sequences_of_one_row():
    with warns(match=r"sequences of only 1 row.*a multiple of 100"):
        train(small("ppo", recurrent=True, rollout_length=131, minibatch_size=100), Wander, 1)
    train(small("ppo", recurrent=True, rollout_length=200, minibatch_size=100), Wander, 1)


@pytest.mark.parametrize(("axis", "order"), [("first", (0, 1, 2)), ("last", (2, 0, 1))])
def test_a_stated_channel_axis_is_used_and_saved(axis, order, tmp_path):
    env, seen = Picture((5, 6, 7)), []

    class Spy(torch.nn.Flatten):
        def forward(self, obs):
            seen.append(obs)
            return super().forward(obs)

    train(small("ppo", channel_axis=axis), lambda: Picture((5, 6, 7)), 1, encoder=Spy, out=tmp_path)
    trained_on = [obs for obs in seen if obs.any()][-1][0]  # a check of shapes gives zeros
    minirl.load(tmp_path, encoder=Spy).act(env.picture)
    assert trained_on.tolist() == seen[-1][0].tolist() == env.picture.transpose(order).tolist()


@pytest.mark.parametrize("shape", [(5, 6, 7), (3, 3, 3), (6, 7, 8)])
def test_a_doubtful_channel_axis(shape):
    with warns(match="That is a guess: set channel_axis"):
        train(small("ppo"), partial(Picture, shape), 1)


@pytest.mark.parametrize("shape", [(3, 6, 7), (6, 7, 3), (8, 8, 2), (12, 40, 40)])
def test_a_plain_picture_gets_no_warning(shape):
    assert min(shape) == train(small("ppo"), partial(Picture, shape), 1).spec.leaves[0].shape[0]


def test_pixels_that_are_not_scaled():
    with warns(match="only uint8 pixels are scaled"):
        train(small("ppo"), partial(Picture, (3, 8, 8), "float32"), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": 1}, "without its mode=1"),
        ({"difficulty": 1}, "without its difficulty=1"),
        ({"obs_type": "ram"}, "without its obs_type='ram'"),
        ({"full_action_space": True}, "set full_action_space=true"),
        ({"max_num_frames_per_episode": 800}, "set max_frames=800"),
    ],
)
def test_what_an_atari_id_loses(arguments, message, monkeypatch):
    assert is_atari("ALE/Pong-v5")
    pong = gymnasium.spec("ALE/Pong-v5")
    mine = dataclasses.replace(pong, id="MyPong-v0", kwargs=pong.kwargs | arguments)
    monkeypatch.setitem(gymnasium.registry, mine.id, mine)
    with warns(match=message):
        train(small("ppo", num_envs=1, conv_layers=[(2, 8, 8)]), mine.id, 1)


def test_ataris_full_action_space_is_used_and_saved():
    config, full = small("ppo", num_envs=1, conv_layers=[(2, 8, 8)]), {"full_action_space": True}
    policy = train(config, "ALE/Pong-v5", 1, env_kwargs=full | {"max_frames": 200})
    assert policy.action_space == Discrete(18)
    assert minirl.evaluate(policy, "ALE/Pong-v5", 1).lengths[0] <= 50


def test_a_resume_keeps_the_saved_settings_or_says_what_changes(tmp_path):
    config = small("ppo", gamma=0.5, lr=0.125)
    train(config, "CartPole-v1", 1, seed=3, out=tmp_path, env_kwargs={"max_episode_steps": 2})
    before = read_settings(tmp_path / "settings.toml")
    minirl.resume(tmp_path, steps=100, progress=False)
    assert read_settings(tmp_path / "settings.toml") == before | {"steps": 100}
    assert read_metrics(tmp_path)[-1]["mean_return"] == 2
    with warns(match=r"seed from 3 to 0, gamma from 0.5 to 0.99, lr from 0.125 .*minirl\.resume"):
        train(small("ppo"), "CartPole-v1", out=tmp_path, resume=True)


def test_a_resume_imports_no_code_unasked(tmp_path):
    train(small("ppo"), Wander, 1, out=tmp_path)
    with pytest.raises(SettingsError, match=r"give it again, as in env=\.\.\."):
        minirl.resume(tmp_path)


def test_settings_that_older_runs_lack_are_read_as_their_defaults():
    first = read_settings(Path(__file__).parent / "fixtures/format1/ppo/settings.toml")
    added = {k: x for k, x in minirl.PPO().to_dict().items() if k not in first}
    assert added == ADDED_SETTINGS


def test_a_plot_keeps_runs_of_other_lengths_apart_and_skips_those_without_the_metric(tmp_path):
    runs = [tmp_path / name for name in "abcd"]
    for seed, steps in enumerate([60, 60, 90]):
        train(small("ppo", eval_every_steps=1), Wander, steps, seed=seed, out=runs[seed])
    train(small("ppo"), Wander, 60, out=runs[3])
    with warns(match="d has no metric 'eval_return', and is left out"):
        groups = group_by_settings(runs, "eval_return")
    sizes = {label.split(", ")[1]: len(curves) for label, curves in groups.items()}
    assert sizes == {"steps=60": 2, "steps=90": 1}


def test_a_policy_without_memory_needs_no_state():
    policy, obs = train(small("ppo"), "Pendulum-v1", 1), np.ones(3)
    assert policy.act(obs)[0] == policy.act(obs, policy.initial_state())[0]


@pytest.mark.parametrize("points", [[(0, 1e-3), (1000, 1e-4)], [[0, 1e-3], [1e3, 1e-4]]])
def test_a_list_of_points_is_a_schedule(points):
    assert minirl.PPO(lr=points).lr == minirl.Piecewise((0, 1e-3), (1000, 1e-4))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (minirl.DQN, "training_intensity", "minibatch_size / training_intensity"),
        (minirl.DQN, "vf_coef", "none that is known to mean the same"),
        (minirl.DQN, "n_steps", "the nearest is 'n_step'"),
        (minirl.PPO, "n_steps", "the nearest is 'rollout_length'"),
        (minirl.PPO, "vf_coef", "the nearest is 'value_coef'"),
        (minirl.PPO, "learning_starts", "none that is known to mean the same"),
        (minirl.PPO, "entropy_coeff", "the nearest is 'entropy_coef'"),
        (minirl.PPO, "rolout_length", "the nearest is 'rollout_length'"),
    ],
)
def test_only_what_means_the_same_is_suggested(kind, name, message):
    with pytest.raises(SettingsError, match=message):
        kind(**{name: 1})

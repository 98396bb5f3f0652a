"""What a user brings is used as it was meant, or is refused with the fix."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import minirl
from minirl.cli.plot import group_by_settings
from minirl.errors import SettingsError
from minirl.store.runfiles import ADDED_SETTINGS, read_metrics, read_settings
from tests.helpers import ALGORITHMS, Wander, same_weights, small, train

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
    with pytest.raises(SettingsError, match="may come first or last: set channel_axis"):
        train(small("ppo"), partial(Picture, shape), 1)


@pytest.mark.parametrize("shape", [(3, 6, 7), (6, 7, 3), (8, 8, 2), (12, 40, 40)])
def test_a_plain_picture_gets_no_warning(shape):
    assert min(shape) == train(small("ppo"), partial(Picture, shape), 1).spec.leaves[0].shape[0]


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((3, 8, 8), "float32", {}),
        ((8, 8, 3), "float64", {"normalize_observations": True}),
        ((8, 8), "int32", {"recurrent": True}),
        ((2, 8, 8, 3), "float32", {}),
        ((9,), "float32", {}),
    ],
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_pixels_of_any_dtype_train_as_bytes_do(algorithm, shape, dtype, settings):
    def in_a_dict(dtype):
        env = Picture(shape, "uint8")
        space = Dict(camera=Box(0, 255, shape, dtype), speed=Box(-1, 1))
        show = lambda picture: {"camera": picture.astype(dtype), "speed": [0.5]}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(env, show, space)

    config = small(algorithm, **settings)
    assert same_weights(*(train(config, partial(in_a_dict, x), 80) for x in (dtype, "uint8")))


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
    train(minirl.PPO(), "CartPole-v1", 150, seed=3, out=tmp_path, resume=True)
    assert read_settings(tmp_path / "settings.toml") == before | {"steps": 150}
    with warns(match=r"seed from 3 to 0, gamma from 0.5 to 0.99$"):
        train(minirl.PPO(gamma=0.99), "CartPole-v1", 250, out=tmp_path, resume=True)


@pytest.mark.parametrize("setting", ["normalize_rewards", "clip_rewards", "value_rescaling"])
@pytest.mark.parametrize("was", [False, True])
def test_a_start_from_values_in_other_units_is_refused(setting, was, tmp_path):
    policy = train(small("dqn", **{setting: was}), Wander, 1, out=tmp_path)
    policy.save(tmp_path / "alone.pt")
    for start in (policy, tmp_path, tmp_path / "alone.pt"):
        with pytest.raises(
            SettingsError, match=f"other units: set {setting} to {str(was).lower()}"
        ):
            train(small("dqn", **{setting: not was}), Wander, 1, start_from=start)


def test_a_start_keeps_the_scale_of_its_values():
    first = train(small("ppo"), "CartPole-v1", 600)
    second = train(small("ppo", lr=0), "CartPole-v1", 1, start_from=first)
    values = [policy.inspect(np.ones(4))[0].value for policy in (first, second)]
    assert values[1] == pytest.approx(values[0], rel=0.01)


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

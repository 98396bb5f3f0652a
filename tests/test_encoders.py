"""Spaces, and what an encoder receives from them."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import minirl
from minirl.core.learners import Learners
from minirl.core.normalization import Moments
from minirl.core.spaces import Spec
from minirl.errors import CheckpointError, SettingsError
from tests.helpers import ALGORITHMS, NormedEncoder, Wander, learner_for, same_weights, small, train


class Shows(gymnasium.Env):
    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 1.0, False, False, {}


leaves = st.sampled_from(
    [
        Box(-1, 1, ()),
        Box(np.array([0.0, -np.inf]), np.array([1.0, 5.0]), dtype=np.float64),
        Box(-5, 5, (2, 3), np.int64),
        Box(0, 255, (5,), np.uint8),
        Box(0, 255, (5, 6), np.uint8),
        Box(0, 1, (2, 2, 2), bool),
        Box(0, 1, (5, 6, 3)),
        Box(0, 255, (2, 5, 6, 3), np.uint8),
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -2]]),
        MultiBinary(3),
        MultiBinary([2, 2]),
    ]
)
observation_spaces = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["z", "a", "a.b"]), inner, min_size=1).map(Dict)
    ),
    max_leaves=4,
)
action_spaces = st.sampled_from(
    [
        Discrete(3, start=5),
        Discrete(1),
        MultiDiscrete([[2], [3]], start=[[-4], [1]]),
        Box(0.1, 0.2, (2, 2), np.float64),
        Box(-1, 1, ()),
    ]
)


@settings(max_examples=40)
@given(observation_spaces, action_spaces, st.booleans())
def test_any_space_trains_saves_loads_and_acts(tmp_path_factory, observations, actions, greedy):
    path, env = tmp_path_factory.mktemp("spaces"), partial(Shows, observations, actions)
    has_channels = any(leaf.has_channels for leaf in Spec(observations, actions).leaves)
    config = small("ppo", epochs=1, channel_axis="first" if has_channels else None)
    train(config, env, steps=1).save(path)
    policy = minirl.load(path)
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    assert actions.contains(minirl.Player(policy, greedy=greedy).act(observations.sample()))


def test_an_own_encoder_gets_unscaled_float32_in_the_observations_structure():
    space = Dict(
        camera=Box(0, 255, (5, 6, 3), np.uint8),
        more=Tuple([Discrete(3, start=1), Box(0, 9, (2,), np.float64)]),
        action_mask=MultiBinary(2),
    )
    got = []

    class Spy(nn.Module):
        def forward(self, obs):
            got.append(obs)
            return obs["more"][1]

    class Masked(Shows):
        def reset(self, *, seed=None, options=None):
            return obs, {}

    camera = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    obs = {"more": (3, [7.0, 8.0]), "camera": camera, "action_mask": [1, 1]}
    with learner_for(small("ppo"), partial(Masked, space), encoder=Spy) as learner:
        minirl.Player(minirl.Policy(learner.network)).act(obs)
    expected = {
        "camera": torch.tensor(camera).permute(2, 0, 1)[None].float(),
        "more": (torch.tensor([[0.0, 0, 1]]), torch.tensor([[7.0, 8]])),
    }
    torch.testing.assert_close(got[-1], expected)
    assert got[-1]["camera"].is_contiguous()  # or the user's `view` would fail


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_own_encoder_trains_with_masks_and_memory_and_is_needed_to_load(algorithm, tmp_path):
    env, mine = partial(Wander, masked=True, pixels=True), NormedEncoder()
    mine.eval()(torch.zeros(1, 3, 6, 7))
    before = mine.layers[1].weight.clone()
    policy = train(small(algorithm, recurrent=True), env, encoder=mine, out=tmp_path)
    trained = policy.network.torso.encoder.module
    assert torch.equal(mine.layers[1].weight, before)
    assert not torch.equal(trained.layers[1].weight, before)
    assert trained.gain == 1
    assert same_weights(minirl.load(tmp_path, encoder="tests.helpers:NormedEncoder"), policy)
    with pytest.raises(CheckpointError, match=r"load\(path, encoder=MyEncoder\), or --encoder"):
        minirl.load(tmp_path)
    with pytest.raises(CheckpointError, match="do not fit this network"):
        minirl.load(tmp_path, encoder=nn.Flatten)


def test_an_encoder_may_have_lazy_layers_that_have_not_run_yet():
    mine = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.LazyBatchNorm1d())
    trained = train(small("ppo"), Wander, encoder=mine).network.torso.encoder.module
    assert trained[2].bias.any()
    assert mine[2].has_uninitialized_params()


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (nn.Conv2d(4, 8, 3), r"shape \[3, 3, 6, 7\].*Conv2d\(4, 8.*have 4 channels, but got 3"),
        (nn.Sequential(nn.Flatten(), nn.Linear(99, 2)), r"in_features=99.*input \[3, 126\]"),
        (nn.Conv2d(3, 8, 3), r"must return shape \[3, features\], but returned \[3, 8, 4, 5\]"),
        (nn.Linear, "without arguments.*in_features"),
        (lambda: 3, "returned int"),
    ],
)
def test_the_dry_run_gives_the_expected_and_the_actual_shape(encoder, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train(small("ppo"), partial(Wander, pixels=True), encoder=encoder, out=tmp_path)
    assert not (tmp_path / "checkpoint.pt").exists()


@given(st.lists(st.integers(0, 300), min_size=1, max_size=5).filter(sum), st.floats(-1e3, 1e3))
def test_running_moments_are_those_of_all_samples(sizes, offset):
    samples = torch.tensor(np.random.default_rng(0).normal(offset, 2, (sum(sizes), 3)))
    moments = Moments((3,))
    for part in samples.split(sizes):
        moments.update(part, Learners(torch.device("cpu")))
    torch.testing.assert_close(moments.mean, samples.mean(0))
    torch.testing.assert_close(moments.variance, samples.var(0, correction=0))


def test_reward_scaling_makes_the_size_of_rewards_irrelevant():
    def paying(factor):
        return lambda: gymnasium.wrappers.TransformReward(Wander(), lambda reward: factor * reward)

    policies = [train(small("ppo", normalize_rewards=True), paying(factor)) for factor in (1, 1024)]
    assert same_weights(*policies)
    values = [policy.inspect(np.ones(3), policy.initial_state())[0].value for policy in policies]
    assert values[1] == pytest.approx(1024 * values[0])


def test_an_encoder_may_work_in_place_and_hold_infinities(tmp_path):
    class Dividing(torch.nn.Module):
        def __init__(self, in_place):
            super().__init__()
            self.in_place = in_place
            self.register_buffer("attention_mask", torch.tensor(-torch.inf))

        def forward(self, x):
            return x.div_(3) if self.in_place else x / 3

    policies = [
        train(small("ppo"), Wander, encoder=Dividing(in_place), out=tmp_path / str(in_place))
        for in_place in (False, True)
    ]
    assert same_weights(*policies)

"""Tasks with a known best policy, which the defaults must find whatever form the task takes."""

import dataclasses
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import minirl
from minirl.core.spaces import Spec
from minirl.envs.tasks import CueRecall
from minirl.errors import SettingsError
from tests.helpers import Wander, edited_ppo, learner_for, nightly, small, train
from tests.models import Plain

pytestmark = pytest.mark.filterwarnings("error::minirl.MinirlWarning")
INF, LARGEST = np.inf, float(np.finfo(np.float32).max)


def box(low, high):
    return Box(np.array(low, float), np.array(high, float), dtype=np.float64)


class Dials(gymnasium.Env):
    """Each dial's best setting lies 65% of the way up, as 23 does between 10 and 30."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, low=(10, 1e-6, -1e9, 1e9), high=(30, 2e-6, 1e8, 1e9 + 1)):
        self.action_space = box(low, high)

    def reset(self, *, seed=None, options=None):
        return [1.0], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return [1.0], -np.abs(self.shares(action) - 0.65).sum(), True, False, {}

    def shares(self, action):
        return (action - self.action_space.low) / (self.action_space.high - self.action_space.low)


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [("ppo", None), ("appo", Plain), nightly("ppo", Plain), nightly("appo", None)],
)
def test_the_best_action_is_learned_within_any_bounds(algorithm, model, tmp_path):
    settings = dict(num_envs=8, minibatch_size=64, entropy_coef=0, lr=minirl.Linear(0.01, 0))
    config = dataclasses.replace(small(algorithm, **settings), hidden_sizes=None)
    train(config, Dials, 6_000, model=model, out=tmp_path)
    policy = minirl.load(tmp_path, model=model)
    action = policy.act([1.0])[0]
    assert Dials().shares(action) == pytest.approx(0.65, abs=0.05)
    assert policy.inspect([1.0])[0].mean == pytest.approx(action, rel=1e-6)
    assert minirl.evaluate(policy, Dials, 1).returns == [pytest.approx(Dials().step(action)[1])]


@pytest.mark.parametrize(
    ("low", "high", "played"),
    [
        (10, 30, [15, 20, 25]),
        (0, 0.5, [0, 0.25, 0.5]),
        (-2, 2, [-1, 0, 1]),
        (5, 5, [5, 5, 5]),
        (100, INF, [100, 101, 102]),
        (-INF, -7, [-9, -8, -7]),
        (-5, INF, [-1, 0, 1]),
        (-INF, INF, [-1, 0, 1]),
        (-LARGEST, LARGEST, [-1, 0, 1]),
    ],
)
def test_where_minus_one_zero_and_one_lie_in_each_kind_of_bounds(low, high, played):
    spec = Spec(Dials.observation_space, box([low, -1], [high, 1]))
    drawn = np.float32([[-1, -1], [0, 0], [1, 1]])
    assert spec.env_actions(drawn).T.tolist() == [played, [-1, 0, 1]]


@pytest.mark.parametrize(("low", "high"), [(10, 30), (0, 1), (-0.4, 0.4), (-2, 2)])
def test_a_model_that_was_written_for_the_bounds_keeps_its_units(low, high):
    class Squashing(Plain):
        def forward(self, obs):
            mean, *rest = super().forward(obs)
            return low + (high - low) * mean.sigmoid(), *rest

    config = dataclasses.replace(small("ppo"), hidden_sizes=None)
    policy = train(config, partial(Dials, [low], [high]), 1, model=Squashing)
    assert policy.act([1.0])[0] == pytest.approx(policy.model(torch.ones(1, 1))[0].item())


class Rooms(gymnasium.Env):
    """Two rooms look alike. What any action pays there depends on the mask and the light."""

    observation_space = Dict(light=Box(-1, 1, (1,)), action_mask=Box(0, 1, (3,)))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.light, self.open = self.np_random.choice([-1, 1]), self.np_random.integers(2)
        return self.show(self.light, self.open), {}

    def step(self, action):
        return self.show(0, 0), float((self.light > 0) == self.open), True, False, {}

    @staticmethod
    def show(light, is_open):
        return {"light": [light], "action_mask": [1, 1, is_open]}


@pytest.mark.parametrize(
    ("settings", "encoder"), [({}, None), ({"recurrent": True}, None), ({}, nn.Flatten)]
)
def test_states_that_differ_only_in_their_mask_get_their_own_q_values(settings, encoder):
    config = small("dqn", lr=minirl.Linear(0.01, 0), steps_per_update=4, **settings)
    config = dataclasses.replace(config, hidden_sizes=None, minibatch_size=16)
    policy = train(config, Rooms, 1_000, encoder=encoder)
    for light, is_open, pay in ((-1, 0, 1), (-1, 1, 0), (1, 0, 0), (1, 1, 1)):
        outputs, _ = policy.inspect(Rooms.show(light, is_open), policy.initial_state())
        assert outputs.q_values[: 2 + is_open] == pytest.approx(pay, abs=0.1)


@pytest.mark.parametrize(
    ("rows", "size", "asked", "length"),
    [(131, 100, None, 66), (262, 100, None, 88), (257, 256, None, 129), (11, 8, 4, 4)],
)
def test_an_awkward_rollout_trains_each_row_once_in_long_sequences(rows, size, asked, length):
    settings = dict(rollout_length=rows, minibatch_size=size, sequence_length=asked, epochs=1)
    trained = []

    def note(loss, arguments, valid):
        minibatch = arguments[1]
        assert len(valid) == length
        assert valid.numel() <= size
        assert torch.equal(minibatch.valid, valid)
        trained.extend(minibatch.reward[valid].tolist())
        kl = loss(*arguments)["kl"][valid]
        assert kl.abs().max() < 1e-6
        return {}, {}

    with learner_for(small("ppo", recurrent=True, num_envs=2, **settings), Wander) as learner:
        learner.optimizer.minimize, rollout = note, learner.run.batch(learner.run.collect())
        learner.update(rollout)
    assert sorted(trained) == sorted(rollout.reward[:-1][rollout.valid[:-1]].tolist())


def test_a_copy_of_ppo_that_cannot_pad_is_refused_such_a_rollout(tmp_path):
    kind = edited_ppo(tmp_path, "2 * dividing >= longest", "True")
    with pytest.raises(SettingsError, match=r"only 1 row.*a multiple of 100"):
        train(kind(recurrent=True, rollout_length=131, minibatch_size=100), CueRecall)

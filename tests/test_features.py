"""Every feature with every algorithm."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import minirl
from tests.helpers import ALGORITHMS, COMBINATIONS, Wander, nightly, same_weights, small, train


@pytest.mark.parametrize(("algorithm", "masked", "recurrent", "pixels"), COMBINATIONS)
def test_each_combination_trains_saves_loads_and_acts(
    algorithm, masked, recurrent, pixels, tmp_path
):
    env = partial(Wander, masked, pixels)
    policy = train(small(algorithm, recurrent=recurrent), env, out=tmp_path)
    assert not same_weights(policy, train(small(algorithm, recurrent=recurrent, lr=0), env))
    loaded = minirl.load(tmp_path)
    assert same_weights(loaded, policy)

    # Playing by hand gives what `evaluate` does, and the env raises on an illegal action.
    player, game, total, over = minirl.Player(loaded), env(), 0, False
    obs, _ = game.reset(seed=3)
    while not over:
        obs, reward, *ends, _ = game.step(player.act(obs))
        total, over = total + reward, any(ends)
    assert minirl.evaluate(policy, env, episodes=1, seed=3).returns == [pytest.approx(total)]


class NeedsEverything(gymnasium.Env):
    """Name a cue, for a reward of 1. With `pixels` it is one lit pixel. With `recurrent` it is gone
    two steps before the answer. With `masked` the cue's action comes in two copies, only the mask
    says which one works this time, and the other costs 1."""

    def __init__(self, masked, recurrent, pixels):
        self.masked, self.delay = masked, 2 * recurrent
        self.observation_space = Box(0, 255, (4, 5, 1), np.uint8) if pixels else Box(0, 1, (2,))
        self.action_space = Discrete(4 if masked else 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.cue, self.copy), self.time = self.np_random.integers(2, size=2) * [1, self.masked], 0
        obs, info = self.blank()
        obs.flat[-self.cue] = self.observation_space.high.max()
        return obs, info

    def step(self, action):
        (obs, info), over = self.blank(), self.time == self.delay
        self.time += 1
        reward = -1 if action // 2 != self.copy else over and action % 2 == self.cue
        return obs, float(reward), over, False, info

    def blank(self):
        info = {"action_mask": np.arange(4) // 2 == self.copy} if self.masked else {}
        return self.observation_space.low.copy(), info


# With the three algorithms, these cover every pair of choices, and all features at once.
PAIRWISE = [
    (True, True, True),
    nightly(True, False, False),
    nightly(False, True, False),
    nightly(False, False, True),
]


@pytest.mark.parametrize(("masked", "recurrent", "pixels"), PAIRWISE)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_learns_a_task_that_needs_its_features_at_once(algorithm, masked, recurrent, pixels):
    env = partial(NeedsEverything, masked, recurrent, pixels)
    config = small(
        algorithm, recurrent=recurrent, num_envs=8, minibatch_size=64, lr=0.01, gamma=0.9
    )
    policy = train(config, env, steps=6_000 if recurrent else 800)
    assert minirl.evaluate(policy, env, episodes=32).mean_return == 1


def test_a_policy_that_was_trained_with_masks_asks_for_one():
    env = partial(NeedsEverything, True, False, False)
    player = minirl.Player(train(small("ppo"), env, steps=1), greedy=False)
    assert {player.act([1, 0], mask=[0, 1, 1, 0]) for _ in range(50)} == {1, 2}
    with pytest.raises(minirl.MinirlError, match=r'mask=info\["action_mask"\]'):
        player.act([1, 0])
    with pytest.raises(minirl.MinirlError, match="all false"):
        player.act([1, 0], mask=[0, 0, 0, 0])

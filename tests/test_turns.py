"""One seat of a game in which the players take turns."""

import functools
from fractions import Fraction

import numpy as np
import pytest
from pettingzoo.classic.tictactoe import tictactoe

import minirl
from minirl.api.turns import tic_tac_toe
from minirl.errors import EnvError, SettingsError
from minirl.nightly.jobs import nightly_jobs
from tests.helpers import small, train

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


def mean(values):
    return Fraction(sum(values), len(values))


@functools.cache
def value(choose, mine=frozenset(), theirs=frozenset()):
    """The first seat's expected reward against random moves, if it takes `choose` of its own."""
    for squares, reward in (mine, 1), (theirs, -1):
        if any(line <= squares for line in LINES):
            return reward
    free = set(range(9)) - mine - theirs
    if not free:
        return 0
    if len(mine) == len(theirs):
        return choose([value(choose, mine | {square}, theirs) for square in free])
    return mean([value(choose, mine, theirs | {square}) for square in free])


def lowest(observation, mask):
    return int(np.flatnonzero(mask)[0])


def play(env, choose, seed):
    """-> the rewards of one game."""
    (obs, _), rewards, is_over = env.reset(seed=seed), [], False
    while not is_over:
        obs, reward, is_over, _, _ = env.step(choose(obs))
        rewards.append(reward)
    return rewards


def test_the_nightly_threshold_follows_from_the_solved_game():
    random, solved = value(mean), value(max)
    assert solved == Fraction(191, 192)
    for name in ("ppo-tic-tac-toe", "dqn-tic-tac-toe"):
        assert nightly_jobs()[name].threshold == round(float(random + 0.95 * (solved - random)), 2)


def test_the_random_opponent_is_even_over_its_legal_moves():
    env, rng = tic_tac_toe(), np.random.default_rng(0)
    draw = lambda obs: rng.choice(np.flatnonzero(obs["action_mask"]))  # noqa: E731
    returns = [sum(play(env, draw, seed)) for seed in range(1000)]
    assert np.mean(returns) == pytest.approx(float(value(mean)), abs=4 / 1000**0.5)


@pytest.mark.parametrize(
    ("seat", "moves", "rewards"),
    [
        ("player_1", [3, 4, 5], [0, 0, 1]),
        ("player_1", [3, 4, 6], [0, 0, -1]),  # which comes with the opponent's move
        ("player_2", [3, 4], [0, -1]),
        ("player_2", [2, 4, 6], [0, 0, 1]),
    ],
)
def test_a_step_earns_all_that_comes_until_the_next_turn(seat, moves, rewards):
    remaining = iter(moves)
    assert play(tic_tac_toe(lowest, seat), lambda obs: next(remaining), 0) == rewards


def test_any_seat_is_drawn_for_each_game():
    env = tic_tac_toe(seat="any")
    assert {env.reset(seed=seed)[0]["action_mask"].sum() for seed in range(20)} == {8, 9}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_saved_policy_is_an_opponent_with_a_memory_for_each_game(algorithm, tmp_path):
    config = small(algorithm, recurrent=True, channel_axis="last")
    policy = train(config, tic_tac_toe, out=tmp_path)
    game, player = tictactoe.env(), minirl.Player(policy)
    game.reset()
    while not game.last()[2]:
        game.step(player.act(game.last()[0], game.agent_selection))

    env = tic_tac_toe(str(tmp_path))
    for seed in range(2):
        play(env, minirl.Player(policy).act, seed)
        assert env.game.unwrapped.board.squares == game.unwrapped.board.squares


def test_mistakes_are_explained():
    with pytest.raises(EnvError, match=r"the opponent chose 0, but only \[1, 2"):
        play(tic_tac_toe(lambda observation, mask: 0), lambda obs: 0, 0)
    with pytest.raises(SettingsError, match=r"function of \(observation, mask\)"):
        tic_tac_toe(lambda observation: 0)
    with pytest.raises(SettingsError, match="neither"):
        tic_tac_toe("randmo")
    with pytest.raises(SettingsError, match="player_1"):
        tic_tac_toe(seat="first")
    game = tictactoe.env()
    with pytest.raises(minirl.MinirlError, match="a game of its own"):
        train(small("ppo", channel_axis="last"), lambda: minirl.OneSeat(game))
    with pytest.raises(EnvError, match=r"minirl\.OneSeat"):
        train(small("ppo"), tictactoe.env)

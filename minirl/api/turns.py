"""Games in which the players take turns: one seat of a PettingZoo AEC game, as an ordinary env."""

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from minirl.api.policy import Player, Policy, load
from minirl.core.spaces import categories
from minirl.errors import EnvError, MinirlError, SettingsError
from minirl.masking import find_mask, mask_key, read_mask
from minirl.system.paths import user_path

Mask = NDArray[np.bool_] | None
Opponent = str | os.PathLike[str] | Policy | Player | Callable[[Any, Mask], Any]

MAX_RESETS = 100  # games in a row that may end before the seat's first turn
_SEATED: weakref.WeakValueDictionary[int, "OneSeat"] = weakref.WeakValueDictionary()  # by game


class OneSeat(gymnasium.Env[Any, Any]):
    """Plays `seat` of a PettingZoo AEC `game`, while `opponent` plays all other seats.

    `opponent` is "random", a function `opponent(observation, mask)` that returns an action, or a
    policy: a `Policy` or its path, which plays greedily, or a `Player`. `seat` is an agent's name,
    or "any" for a new one in each game; by default it is the first. A step's reward is all that
    the seat earns until its next turn.
    """

    def __init__(self, game: Any, opponent: Opponent = "random", seat: Any = None) -> None:
        if not hasattr(game, "agent_iter"):
            raise SettingsError(
                f"game must be a PettingZoo AEC env, such as tictactoe_v3.env(), not {game!r}"
            )
        if id(game.unwrapped) in _SEATED:
            raise SettingsError(
                "every OneSeat needs a game of its own, as in lambda: OneSeat(tictactoe_v3.env())"
            )
        agents = list(game.possible_agents)
        if seat not in (None, "any", *agents):
            raise SettingsError(f'seat must be "any" or one of {agents}, not {seat!r}')
        self.game, self.opponent = game, _read_opponent(opponent)
        self.seats = agents if seat == "any" else [agents[0] if seat is None else seat]
        self.seat = self.seats[0]
        spaces = [(game.observation_space(one), game.action_space(one)) for one in self.seats]
        if spaces.count(spaces[0]) < len(spaces):
            raise SettingsError("this game's seats have different spaces: choose one seat")
        self.observation_space, self.action_space = spaces[0]
        self.metadata, self.render_mode = game.metadata, getattr(game, "render_mode", None)
        _SEATED[id(game.unwrapped)] = self

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(MAX_RESETS):
            self.seat = self.seats[self.np_random.integers(len(self.seats))]
            self.game.reset(seed=int(self.np_random.integers(2**31)), options=options)
            if isinstance(self.opponent, Player):
                self.opponent.reset()
            obs, self.early_reward, terminated, truncated, info = self._await_turn()
            if not (terminated or truncated):
                return obs, info
        raise EnvError(f"{MAX_RESETS} games have ended before {self.seat!r} had a turn")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.game.step(action)
        obs, reward, *rest = self._await_turn()
        reward, self.early_reward = reward + self.early_reward, 0.0
        return obs, reward, *rest

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        _SEATED.pop(id(self.game.unwrapped), None)
        self.game.close()

    def _await_turn(self) -> Any:
        """PettingZoo gives every agent one last turn, on which it learns how its game ended."""
        while (agent := self.game.agent_selection) != self.seat:
            obs, _, terminated, truncated, info = self.game.last()
            self.game.step(None if terminated or truncated else self._choose(agent, obs, info))
        return self.game.last()

    def _choose(self, agent: Any, obs: Any, info: Any) -> Any:
        space = self.game.action_space(agent)
        sizes = categories(space)
        given = find_mask(obs, mask_key(obs, sum(sizes)), info, None)
        mask = None if given is None else read_mask(given, sum(sizes))
        if isinstance(self.opponent, Player):
            return self.opponent.act(obs, agent, mask=mask)
        if not isinstance(space, gymnasium.spaces.Discrete):
            space.seed(int(self.np_random.integers(2**31)))
            parts = None if mask is None else np.split(mask.astype(np.int8), np.cumsum(sizes)[:-1])
            return (
                self.opponent(obs, mask) if self.opponent else space.sample(parts and tuple(parts))
            )
        legal = space.start + (np.arange(space.n) if mask is None else np.flatnonzero(mask))
        action = self.opponent(obs, mask) if self.opponent else int(self.np_random.choice(legal))
        if action not in legal.tolist():  # many games would count that as a win for us
            raise EnvError(f"the opponent chose {action!r}, but only {legal.tolist()} are legal")
        return action


def _read_opponent(opponent: Opponent) -> Player | Callable[[Any, Mask], Any] | None:
    """None plays at random. Each env gets a `Player` of its own, since that holds the memory."""
    if isinstance(opponent, str | os.PathLike):
        if opponent == "random":
            return None
        if not user_path(opponent).exists():
            raise SettingsError(f'the opponent {opponent!r} is neither "random" nor a saved policy')
        opponent = load(opponent)
    if isinstance(opponent, Policy):
        return Player(opponent)
    if isinstance(opponent, Player):
        return Player(opponent.policy, greedy=opponent.greedy)
    try:
        inspect.signature(opponent).bind("observation", "mask")
    except TypeError as error:
        raise SettingsError(
            f'opponent must be "random", a policy, or a function of (observation, mask): {error}'
        ) from None
    return opponent


def tic_tac_toe(
    opponent: Opponent = "random", seat: str | None = None, render_mode: str | None = None
) -> OneSeat:
    """PettingZoo's game, to use as `--env minirl.api.turns:tic_tac_toe`."""
    try:
        from pettingzoo.classic.tictactoe import tictactoe
    except ImportError:
        raise MinirlError(
            'tic-tac-toe needs the games extra: pip install ".[games]" in a checkout of minirl, or '
            "pip install pettingzoo pygame-ce"
        ) from None
    return OneSeat(tictactoe.env(render_mode=render_mode), opponent, seat)

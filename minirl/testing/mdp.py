"""Tabular probes: tiny MDPs that are both an env to train on and a problem to solve exactly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

Option = TypeVar("Option")


@dataclass(frozen=True)
class Move:
    """One way out of a state. All the moves open to an action are equally likely."""

    to: str  # at an episode's end, the state that the final observation shows
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    action: int | None = None  # None: whatever the action
    restart: str | None = None  # where the next episode starts; None: as the probe's `starts` say

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated


END = "end"  # a final observation that is never acted on


def go(to: str, reward: float = 0.0, *, action: int | None = None) -> Move:
    """A step within an episode."""
    return Move(to, reward, action=action)


def finish(
    reward: float, *, to: str = END, action: int | None = None, restart: str | None = None
) -> Move:
    """A step that terminates the episode."""
    return Move(to, reward, terminated=True, action=action, restart=restart)


def cut(to: str, reward: float = 0.0, *, restart: str | None = None) -> Move:
    """A step after which a time limit cuts the episode."""
    return Move(to, reward, truncated=True, restart=restart)


def look_of(state: str) -> str:
    """What the agent sees of a state: "X/good" and "X/bad" both look like "X"."""
    return state.partition("/")[0]


@dataclass(frozen=True, eq=False)
class Mdp:
    """A probe. An action with no move from a state is illegal there.

    Observations are one-hot over the looks, unless `observations` gives one for each look.
    """

    states: Mapping[str, Sequence[Move]]
    starts: Sequence[str]  # equally likely; repeat a state to weight it
    reads: Sequence[str] = ()  # the states whose values are judged; by default all
    actions: int = 2
    observation_space: gym.Space[Any] | None = None
    observations: Mapping[str, Any] | None = None
    action_space: gym.Space[Any] | None = None  # any finite one, of `actions` elements

    def __call__(self) -> MdpEnv:
        return MdpEnv(self)

    def moves(self, state: str, action: int) -> list[Move]:
        return [move for move in self.states[state] if move.action in (None, action)]

    def legal(self, state: str) -> list[int]:
        return [a for a in range(self.actions) if state == END or self.moves(state, a)]

    def restarts(self, move: Move) -> Sequence[str]:
        """Where the episode after this move may start."""
        return [move.restart] if move.restart else self.starts

    def all_moves(self) -> Iterator[Move]:
        for moves in self.states.values():
            yield from moves

    def path_to(self, state: str) -> list[str]:
        """The shortest way from an episode's start to `state`."""
        first = [*self.starts, *(move.restart for move in self.all_moves() if move.restart)]
        paths = [[start] for start in first]
        for path in paths:
            if path[-1] == state:
                return path
            onward = {move.to for move in self.states[path[-1]] if not move.ends}
            paths.extend([*path, to] for to in sorted(onward) if to not in path)
        raise ValueError(f"No episode reaches {state!r}.")

    def __str__(self) -> str:
        lines = [f"start in {' or '.join(self.starts)}"]
        for state, moves in self.states.items():
            lines.append(f"{state}: {' | '.join(_describe(move) for move in moves)}")
        return "\n".join(lines)


def in_a_dict(mdp: Mdp) -> Mdp:
    """The same probe with Dict observations, for which libraries keep buffers of their own."""
    env = mdp()
    space = gym.spaces.Dict(seen=env.observation_space)
    observations = {look: {"seen": env.observe(look)} for look in env.looks}
    return replace(mdp, observation_space=space, observations=observations)


def _describe(move: Move) -> str:
    words = [] if move.action is None else [f"action {move.action}"]
    words += [f"pays {move.reward:g}"] if move.reward else []
    words += [f"to {move.to}"] if move.to != END else []
    words += ["terminated"] * move.terminated + ["truncated"] * move.truncated
    words += [f"next episode from {move.restart}"] if move.restart else []
    return ", ".join(words)


class MdpEnv(gym.Env[Any, Any]):
    """Plays an `Mdp`. Its infos name the state and the legal actions, for the witness."""

    def __init__(self, mdp: Mdp) -> None:
        self.mdp = mdp
        self.looks = [*dict.fromkeys(map(look_of, mdp.states)), END]
        one_hot = gym.spaces.Box(0, 1, (len(self.looks),), np.float32)
        self.observation_space = one_hot if mdp.observation_space is None else mdp.observation_space
        self.action_space = mdp.action_space or gym.spaces.Discrete(mdp.actions)
        self.state = END
        self.restart: str | None = None
        self.legal = {state: mdp.legal(state) for state in (*mdp.states, END)}
        self.one_hots = dict(zip(self.looks, np.eye(len(self.looks), dtype=np.float32)))

    def observe(self, state: str) -> Any:
        return (self.mdp.observations or self.one_hots)[look_of(state)]

    def index_of(self, action: Any) -> int:
        """The number, from 0, of an element of the action space."""
        space = self.action_space
        if isinstance(space, gym.spaces.MultiDiscrete):
            return int(np.ravel_multi_index(tuple(action - space.start), tuple(space.nvec)))
        if isinstance(space, gym.spaces.MultiBinary):
            return int(np.ravel_multi_index(tuple(map(int, action)), (2,) * len(action)))
        assert isinstance(space, gym.spaces.Discrete)
        return int(action) - int(space.start)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.restart or self._any_of(self.mdp.starts)
        return self.observe(self.state), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        move = self._any_of(self.mdp.moves(self.state, self.index_of(action)))
        self.state, self.restart = move.to, move.restart
        return self.observe(move.to), move.reward, move.terminated, move.truncated, self._info()

    def _any_of(self, options: Sequence[Option]) -> Option:
        return options[int(self.np_random.integers(len(options))) if len(options) > 1 else 0]

    def _info(self) -> dict[str, Any]:
        return {"state": self.state, "legal": self.legal[self.state]}

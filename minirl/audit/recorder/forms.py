"""The form of an env's answers: its interface, its spaces, and whether it has several agents."""

from __future__ import annotations

import ast
import copy
import inspect
import sys
import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from . import masks

OLD_FLAG = "TimeLimit.truncated"
# What a real step put there would not be true of a scripted one.
OF_ONE_STEP = {OLD_FLAG, masks.INFO_KEY, "episode", "terminal_observation", "final_observation"}


class Box(NamedTuple):
    """In place of the space that a game does not declare."""

    shape: tuple[int, ...]
    dtype: Any
    low: Any
    high: Any


class Form:
    """At first that of the env's version of gym. A real reset and a real step correct it."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.resets_with_info, self.results = (False, 4) if _is_of_old_gym(env) else (True, 5)
        self.agents: list[Any] = []  # their keys or indices, if there are several
        # What the real env answered, if it has played.
        self.observation: Any = None
        self.reward = self.done = self.first_info = self.info = self.observation

    @property
    def is_declared(self) -> bool:
        """Whether it has one agent's spaces, so that it can be scripted without having played."""
        spaces = [getattr(self.env, f"{kind}_space", None) for kind in ("observation", "action")]
        return all(map(_is_space, spaces)) and not self._find_agents()

    def _find_agents(self) -> list[Any]:
        kinds = "observation", "action"
        observations, actions = (_by_agent(self.env, f"{kind}_space") for kind in kinds)
        if observations and observations.keys() == actions.keys():
            return list(actions)
        shared = getattr(self.env, "observation_space", None)
        is_by_name = isinstance(self.observation, dict) and hasattr(shared, "low")
        return list(self.observation) if is_by_name else []

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        """Of observations and of actions. Each is None if nothing shows it."""
        observations, actions = (
            _by_agent(self.env, name).get(agent, getattr(self.env, name, None))
            for name in ("observation_space", "action_space")
        )
        if not _is_space(observations):
            observations = _space_of(self.observation)
        return observations, actions if _is_space(actions) else None

    def learn_reset(self, answer: Any) -> None:
        self.resets_with_info = isinstance(answer, tuple) and list(map(type, answer[1:])) == [dict]
        self.observation, self.first_info = answer if self.resets_with_info else (answer, None)
        self.agents = self._find_agents()

    def learn_step(self, answer: Any) -> bool:
        """-> whether it is an observation, a reward and a flag, with at most two things more."""
        if not isinstance(answer, (tuple, list)) or not 3 <= len(answer) <= 5:
            return False
        self.results, (_, self.reward, self.done) = len(answer), answer[:3]
        self.info = answer[-1] if len(answer) > 3 else None
        return bool(self.agents) or np.size(self.reward) == 1 == np.size(self.done)

    def observed(self, observations: list[Any]) -> Any:
        real, agents = self.observation, self.agents
        if not agents:
            return _like(real, observations[0])
        return self.gathered(real, [_like(real[a], one) for a, one in zip(agents, observations)])

    def gathered(self, real: Any, values: list[Any]) -> Any:
        """One value for each agent, in the container that the env uses, or one that all share."""
        if isinstance(real, dict):
            shared = {"__all__": values[0]} if "__all__" in real else {}
            return dict(zip(self.agents, values)) | shared
        if isinstance(real, np.ndarray) and real.ndim:
            return np.array(values, real.dtype if real.dtype == bool else None)
        return type(real)(values) if type(real) in (list, tuple) else values[0]

    def informed(self, real: Any, own: dict[str, Any]) -> Any:
        """The real env's info, which then stays the same, with the scripted env's entries."""
        if real is None or isinstance(real, dict):
            return {k: copy.copy(v) for k, v in (real or {}).items() if k not in OF_ONE_STEP} | own
        return copy.copy(real)


@cache
def never_terminates(env_class: Any) -> bool:
    """Whether each `return` of its `step` has a plain False for that."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(env_class.step)))
    except (OSError, TypeError, SyntaxError, AttributeError):
        return False
    returned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    flags = [getattr(results, "elts", [])[2:3] for results in returned]
    return bool(flags) and all(flag and ast.unparse(flag[0]) == "False" for flag in flags)


def _is_of_old_gym(env: Any) -> bool:
    gym = sys.modules.get("gym")
    if not (gym and isinstance(env, getattr(gym, "Env", ()))):
        return False
    return tuple(map(int, gym.__version__.split(".")[:2])) < (0, 26)


def _is_space(thing: Any) -> bool:
    is_known = type(thing).__name__ in ("Box", "Discrete") or hasattr(thing, "sample")
    return is_known and not isinstance(thing, list)


def _by_agent(env: Any, name: str) -> dict[Any, Any]:
    given = getattr(env, name, None)
    if callable(given) and hasattr(env, "possible_agents"):  # as in PettingZoo
        return {agent: given(agent) for agent in env.possible_agents}
    parts = getattr(given, "spaces", given)
    if not isinstance(parts, (Mapping, Sequence)):
        return {}
    by_key = dict(parts if isinstance(parts, Mapping) else enumerate(parts))
    return by_key if all(map(_is_space, by_key.values())) else {}


def _space_of(observation: Any) -> Box | None:
    """Whole numbers become fractions, unless they are pixels, so that no two observations agree."""
    if isinstance(observation, dict) or not np.ndim(observation):
        return None
    array = np.asarray(observation)
    if array.dtype == np.uint8 and array.ndim > 1:
        return Box(array.shape, array.dtype, np.zeros(array.shape), np.full(array.shape, 255))
    dtype = array.dtype if array.dtype.kind == "f" else np.float32
    return Box(array.shape, dtype, np.zeros(array.shape), np.ones(array.shape))


def _like(real: Any, painted: Any) -> Any:
    if isinstance(painted, np.ndarray) and type(real) in (list, tuple):
        return type(real)(painted.tolist())
    if isinstance(painted, np.ndarray) and hasattr(real, "new_tensor"):
        return real.new_tensor(painted)
    return copy.deepcopy(painted)

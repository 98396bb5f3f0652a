"""Envs for several agents that act at once, with dicts by agent: PettingZoo's and RLlib's.

Each possible agent has a column, so one policy plays them all. An agent's column holds invalid rows
while the agent is out of the game. What it is paid after it has left stays in such a row, for the
collector to credit to its last action. What it is paid before its first action goes to that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.spaces import Spec
from minirl.envs.base import Envs, describe, reset_env, step_env
from minirl.errors import EnvError

EVERYONE = "__all__"  # RLlib's key in terminated and truncated
TAKES_TURNS = "To play one seat of a PettingZoo game that takes turns, use minirl.OneSeat"


class MultiAgentEnvs(Envs):
    def __init__(self, name: str, spec: Spec, envs: Sequence[Any], agents: Sequence[Any]) -> None:
        self.envs, self.agents = envs, list(agents)
        super().__init__(name, spec, len(envs), len(self.agents))
        self.has_acted = np.zeros(self.columns, bool)  # in this game
        self.early_rewards = np.zeros(self.columns)

    def _columns(self, copy: int) -> dict[Any, int]:
        return {agent: copy * len(self.agents) + i for i, agent in enumerate(self.agents)}

    def _reset(self, row: Rows, seed: int) -> None:
        for copy in range(self.copies):
            self._start(row, copy, seed + copy)

    def _start(self, row: Rows, copy: int, seed: int | None) -> None:
        observations, infos = reset_env(self.envs[copy], seed)
        columns = list(self._columns(copy).values())
        self.has_acted[columns], self.early_rewards[columns] = False, 0
        for agent in _present(self.envs[copy], observations):
            self._enter(row, copy, agent, observations, infos or {})

    def _enter(self, row: Rows, copy: int, agent: Any, observations: Any, infos: Any) -> None:
        if (column := self._columns(copy).get(agent)) is None:
            raise EnvError(
                f"{self.name}: the agent {agent!r} is not among {self.agents}. "
                "List every agent that can appear in the env's possible_agents"
            )
        self._observe(row, column, observations.get(agent), infos.get(agent), None)
        row["first"][column] = row["valid"][column] = True

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        for copy in range(self.copies):
            columns = self._columns(copy)
            playing = {agent: column for agent, column in columns.items() if row["valid"][column]}
            if playing:
                self._step_copy(copy, playing, actions, row, next_row)
            else:
                self._start(next_row, copy, seed=None)

    def _step_copy(
        self, copy: int, playing: dict[Any, int], actions: NDArray[Any], row: Rows, next_row: Rows
    ) -> None:
        env, chosen = self.envs[copy], {agent: actions[column] for agent, column in playing.items()}
        observations, rewards, *flags, infos = step_env(env, chosen)
        present, infos = _present(env, observations), infos or {}
        for agent, column in playing.items():
            terminated, truncated = _ending(agent, flags)
            if not (terminated or truncated or agent in present):
                raise self._error(
                    column,
                    "the agent left without terminated or truncated set. Until its episode ends, "
                    f"it needs an observation at every step. {TAKES_TURNS}",
                )
            if agent in observations or not terminated:
                self._observe(next_row, column, observations.get(agent), infos.get(agent), None)
            row["terminated"][column], row["truncated"][column] = terminated, truncated
            next_row["valid"][column] = not (terminated or truncated)
            if self.spec.info_keys:  # the env's own entries hold for every agent
                shared = {**infos, **infos.get("__common__", {})}
                self._note_info(row, column, {**shared, **(infos.get(agent) or {})})
        for agent in present:
            if agent not in playing and agent in observations and not any(_ending(agent, flags)):
                self._enter(next_row, copy, agent, observations, infos)
        self._pay(copy, rewards, row)

    def _pay(self, copy: int, rewards: Mapping[Any, Any], row: Rows) -> None:
        for agent, column in self._columns(copy).items():
            self.has_acted[column] |= row["valid"][column]
            self.early_rewards[column] += self._reward(column, rewards.get(agent, 0))
            if self.has_acted[column]:
                row["reward"][column], self.early_rewards[column] = self.early_rewards[column], 0

    def _column_name(self, column: int) -> str:
        copy, agent = divmod(column, len(self.agents))
        return f"env {self.first_copy + copy}, agent {self.agents[agent]!r}"

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            if hasattr(env, "close"):
                env.close()


def _ending(agent: Any, flags: Sequence[Any]) -> tuple[bool, bool]:
    """Whether it terminated, and whether it was truncated. An agent's own flags come first, since
    RLlib's envs also set terminated["__all__"] when the last agent has merely been truncated."""
    # Gymnasium's TimeLimit puts a plain True in place of the dict.
    terminated, truncated = (x if isinstance(x, Mapping) else {EVERYONE: x} for x in flags)
    key = agent if terminated.get(agent) or truncated.get(agent) else EVERYONE
    return bool(terminated.get(key)), bool(truncated.get(key))


def _present(env: Any, observations: Mapping[Any, Any]) -> list[Any]:
    """PettingZoo lists the agents that are in the game. In RLlib, they have an observation."""
    is_pettingzoo = callable(getattr(env, "observation_space", None)) and hasattr(env, "agents")
    return list(env.agents if is_pettingzoo else observations)


def has_agents(env: Any, obs: Any) -> bool:
    """Whether the env is for several agents, given what its `reset` returned."""
    if hasattr(env, "possible_agents"):
        return True
    if not (isinstance(obs, Mapping) and obs):
        return False
    seen, acted = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    if isinstance(acted, Mapping) and obs.keys() <= acted.keys():
        return True
    return all(_is_one_agents(own, seen) for own in obs.values())


def _is_one_agents(obs: Any, space: Any) -> bool:
    if isinstance(space, Dict):
        return isinstance(obs, Mapping) and obs.keys() == space.keys()
    return space is None or not isinstance(obs, Mapping)


def describe_agents(env: Any, observations: Any, infos: Any) -> tuple[Spec, list[Any]]:
    """-> the spec that all agents share, and the agents that can appear."""
    if not (isinstance(observations, Mapping) and observations):
        raise EnvError("reset() must return a dict with an observation for each agent")
    inner = getattr(env, "unwrapped", env)
    declared = getattr(env, "possible_agents", None) or getattr(inner, "possible_agents", None)
    by_agent = [getattr(inner, name, None) for name in ("action_spaces", "action_space")]
    others = [*(getattr(inner, "_agent_ids", None) or ())]
    others += [key for each in by_agent if isinstance(each, Mapping) for key in each]
    is_by_agent = observations.keys() <= set(others)
    agents = list(declared or sorted(set(others) if is_by_agent else observations, key=str))

    first = _present(env, observations)[0]
    spaces = _spaces(env, first)
    for agent in agents:
        if _spaces(env, agent) != spaces:
            raise EnvError(
                f"agents {first!r} and {agent!r} have different spaces, and one policy plays "
                "them all. Pad them to the same spaces, for instance with SuperSuit"
            )
    return describe(*spaces, observations[first], (infos or {}).get(first), None), agents


def _spaces(env: Any, agent: Any) -> tuple[Any, Any]:
    """Each is a method of the agent, a dict by agent, or one space for all."""
    found = []
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if callable(space):
            found.append(space(agent))
            continue
        space = getattr(getattr(env, "unwrapped", env), f"{name}s", None) or space
        if space is None:
            raise EnvError(f"it has neither {name} nor {name}s")
        found.append(dict(space).get(agent, space) if isinstance(space, Mapping) else space)
    return found[0], found[1]

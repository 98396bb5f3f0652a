"""PettingZoo parallel envs. Each possible agent has a column, so one policy plays them all.

An agent's column holds invalid rows while the agent is out of the game.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.spaces import Spec
from minirl.envs.base import Envs, describe, reset_env, step_env
from minirl.errors import EnvError


class MultiAgentEnvs(Envs):
    def __init__(self, name: str, spec: Spec, envs: Sequence[Any]) -> None:
        self.envs, self.agents = envs, list(envs[0].possible_agents)
        super().__init__(name, spec, len(envs), len(self.agents))

    @staticmethod
    def describe(env: Any, seed: int) -> Spec:
        if hasattr(env, "agent_iter"):
            raise EnvError("this PettingZoo env takes turns. Use its parallel_env() instead")
        observations, infos = reset_env(env, seed)
        first = env.agents[0]
        spaces = env.observation_space(first), env.action_space(first)
        for agent in env.possible_agents:
            if (env.observation_space(agent), env.action_space(agent)) != spaces:
                raise EnvError(
                    f"agents {first!r} and {agent!r} have different spaces, and one policy plays "
                    "them all. Pad them to the same spaces, for instance with SuperSuit"
                )
        return describe(*spaces, observations[first], (infos or {}).get(first), None)

    def _columns(self, copy: int) -> dict[Any, int]:
        return {agent: copy * len(self.agents) + i for i, agent in enumerate(self.agents)}

    def _reset(self, row: Rows, seed: int) -> None:
        for copy in range(self.copies):
            self._start(row, copy, seed + copy)

    def _start(self, row: Rows, copy: int, seed: int | None) -> None:
        observations, infos = reset_env(self.envs[copy], seed)
        for agent in self.envs[copy].agents:
            self._enter(row, self._columns(copy)[agent], observations, infos or {})

    def _enter(self, row: Rows, column: int, observations: Any, infos: Any) -> None:
        agent = self.agents[column % len(self.agents)]
        self._observe(row, column, observations.get(agent), infos.get(agent), None)
        row["first"][column] = row["valid"][column] = True

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        for copy, env in enumerate(self.envs):
            columns = self._columns(copy)
            playing = {agent: column for agent, column in columns.items() if row["valid"][column]}
            if not playing:
                self._start(next_row, copy, seed=None)
                continue
            observations, rewards, terminations, truncations, infos = step_env(
                env, {agent: actions[column] for agent, column in playing.items()}
            )
            for agent, column in playing.items():
                terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
                if not (terminated or truncated or agent in env.agents):
                    raise self._error(column, "the agent left without terminated or truncated set")
                if agent in observations or not terminated:
                    self._observe(next_row, column, observations.get(agent), infos.get(agent), None)
                row["reward"][column] = self._reward(column, rewards.get(agent, 0))
                row["terminated"][column], row["truncated"][column] = terminated, truncated
                next_row["valid"][column] = not (terminated or truncated)
            for agent in env.agents:
                is_out = terminations.get(agent) or truncations.get(agent)
                if agent not in playing and agent in observations and not is_out:
                    self._enter(next_row, columns[agent], observations, infos)

    def _column_name(self, column: int) -> str:
        copy, agent = divmod(column, len(self.agents))
        return f"env {self.first_copy + copy}, agent {self.agents[agent]!r}"

    def close(self) -> None:
        for env in self.envs:
            env.close()

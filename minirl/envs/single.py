"""Ordinary Gymnasium envs, stepped one after the other in this process."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.spaces import Spec
from minirl.envs.base import Envs, describe, mask_method, reset_env, step_env


class SingleAgentEnvs(Envs):
    def __init__(self, name: str, spec: Spec, envs: Sequence[Any], owned: bool = True) -> None:
        super().__init__(name, spec, len(envs))
        self.envs, self.owned = envs, owned
        self.mask_methods = [mask_method(env) for env in envs]

    @staticmethod
    def describe(env: Any, seed: int) -> Spec:
        obs, info = reset_env(env, seed)
        return describe(env.observation_space, env.action_space, obs, info, mask_method(env))

    def _reset(self, row: Rows, seed: int) -> None:
        for column in range(self.columns):
            self._start(row, column, seed + column)

    def _start(self, row: Rows, column: int, seed: int | None) -> None:
        obs, info = reset_env(self.envs[column], seed)
        self._observe(row, column, obs, info, self.mask_methods[column])
        row["first"][column] = row["valid"][column] = True

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        for column, (env, running) in enumerate(zip(self.envs, row["valid"].tolist(), strict=True)):
            if not running:
                self._start(next_row, column, seed=None)
                continue
            obs, reward, terminated, truncated, info = step_env(env, actions[column])
            # A finished game need not be able to say what is legal.
            method = None if terminated else self.mask_methods[column]
            self._observe(next_row, column, obs, info, method)
            row["reward"][column] = self._reward(column, reward)
            if self.spec.info_keys:
                self._note_info(row, column, info)
            if terminated or truncated:
                if isinstance(terminated, Mapping) or isinstance(truncated, Mapping):
                    raise self._error(
                        column,
                        "step() must return info last, after both flags. An env for several "
                        "agents must return a dict by agent from reset() too",
                    )
                row["terminated"][column] = bool(terminated)
                row["truncated"][column] = bool(truncated)
            else:
                next_row["valid"][column] = True

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            if self.owned and hasattr(env, "close"):
                env.close()

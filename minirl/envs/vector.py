"""Gymnasium vector envs. Nothing else in minirl knows their three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.spaces import Spec
from minirl.envs.base import Envs, MaskMethod, describe, mask_method, reset_env, step_env
from minirl.errors import EnvError
from minirl.masking import find_mask, read_mask

AnyVectorEnv = VectorEnv[Any, Any, Any]


class VectorEnvs(Envs):
    def __init__(self, name: str, spec: Spec, env: AnyVectorEnv, owned: bool = True) -> None:
        super().__init__(name, spec, env.num_envs)
        self.env, self.owned, self.mask_method = env, owned, _mask_method(env)
        # The attribute comes first: `metadata` can be shared with other vector envs.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.resets_in_same_step = self.mode != AutoresetMode.NEXT_STEP
        self.info: dict[str, Any] = {}  # the latest

    @staticmethod
    def describe(env: AnyVectorEnv, seed: int) -> Spec:
        obs, info = reset_env(env, seed)
        spaces = env.single_observation_space, env.single_action_space
        return describe(*spaces, next(iterate(env.observation_space, obs)), info, _mask_method(env))

    def _reset(self, row: Rows, seed: int) -> None:
        obs, self.info = reset_env(self.env, seed)
        self._observe_all(row, obs, self.info)
        row["first"] = row["valid"] = True

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> Rows | None:
        obs, row["reward"], terminated, truncated, self.info = step_env(self.env, actions)
        row["terminated"], row["truncated"] = terminated, truncated
        ended = row["terminated"] | row["truncated"]
        self._observe_all(next_row, obs, self.info)
        if self.spec.info_keys:
            self._note_infos(row, ended)
        if self.mode == AutoresetMode.NEXT_STEP:  # the same layout as ours
            next_row["first"], next_row["valid"] = ~row["valid"], ~ended
            return None
        next_row["first"], next_row["valid"] = ended, True
        if not ended.any():
            return None
        final = np.zeros_like(next_row)
        if self.mode == AutoresetMode.SAME_STEP:
            final_info = self.info.get("final_info", {})
            for column in np.flatnonzero(ended).tolist():
                info = {k: v[column] for k, v in final_info.items() if k == "action_mask"}
                self._observe(final, column, self.info["final_obs"][column], info, None)
        else:
            final[ended] = next_row[ended]
            fresh = next_row.copy()
            self._observe_all(fresh, *self.env.reset(options={"reset_mask": ended.copy()}))
            next_row[ended] = fresh[ended]
        final["first"] = final["valid"] = False
        return final

    def _observe_all(self, row: Rows, obs: Any, info: Mapping[str, Any]) -> None:
        column = 0
        try:
            for leaf in self.spec.leaves:
                row[leaf.name] = leaf.read(obs, (self.columns,))
            masks = find_mask(obs, self.spec.mask_key, info, self.mask_method)
            if masks is not None and not self.spec.masked:
                raise EnvError("an action mask appeared, but reset() gave none. Give one there too")
            if isinstance(masks, tuple):  # the parts of a MultiDiscrete action, each [B, n]
                masks = np.concatenate(masks, axis=1)
            for column, mask in enumerate([] if masks is None else masks):
                row["mask"][column] = read_mask(mask, sum(self.spec.action_sizes))
        except EnvError as error:
            raise self._error(column, str(error)) from None

    def _note_infos(self, row: Rows, ended: NDArray[np.bool_]) -> None:
        """A vector env's info has an array for each key, and under "_key" the envs that gave it."""
        for column in range(self.columns):
            is_final = ended[column] and self.mode == AutoresetMode.SAME_STEP
            info = self.info.get("final_info", {}) if is_final else self.info
            keys = [key for key in self.spec.info_keys if key in info]
            given = [key for key in keys if f"_{key}" not in info or info[f"_{key}"][column]]
            own = {k: info[k] if isinstance(info[k], Mapping) else info[k][column] for k in given}
            self._note_info(row, column, own)

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        if self.owned:
            self.env.close()


def _mask_method(env: AnyVectorEnv) -> MaskMethod:
    call = getattr(env.unwrapped, "call", None)
    if call is not None and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return mask_method(env)

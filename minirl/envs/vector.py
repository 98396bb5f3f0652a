"""Gymnasium vector envs. Nothing else in minirl knows their three autoreset modes."""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves

from minirl.core.batch import Rows
from minirl.core.spaces import Spec
from minirl.envs.base import Envs, MaskMethod, describe, mask_method, reset_env, step_env
from minirl.errors import EnvError
from minirl.masking import find_mask, read_mask

AnyVectorEnv = VectorEnv[Any, Any, Any]

DECLARE_THE_MODE = (
    'Set its metadata["autoreset_mode"] to AutoresetMode.NEXT_STEP if the step after an episode\'s '
    "last only resets, or to SAME_STEP if the last step resets too and puts the final observations "
    'in info["final_obs"]'
)


class VectorEnvs(Envs):
    def __init__(self, name: str, spec: Spec, env: AnyVectorEnv, owned: bool = True) -> None:
        super().__init__(name, spec, env.num_envs)
        self.env, self.owned, self.mask_method = env, owned, _mask_method(env)
        self.mode = _require_mode(env)
        self.resets_in_same_step = self.mode != AutoresetMode.NEXT_STEP
        self.info: dict[str, Any] = {}  # the latest
        self.has_checked_final_obs = False

    @staticmethod
    def describe(env: AnyVectorEnv, seed: int) -> Spec:
        _require_mode(env)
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
            self._check_reset_steps(row, ended)
            next_row["first"], next_row["valid"] = ~row["valid"], ~ended
            return None
        next_row["first"], next_row["valid"] = ended, True
        if not ended.any():
            return None
        final = np.zeros_like(next_row)
        if self.mode == AutoresetMode.SAME_STEP:
            self._check_final_obs(obs, row["truncated"] & ~row["terminated"])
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

    def _check_reset_steps(self, row: Rows, ended: NDArray[np.bool_]) -> None:
        """A step that only resets pays nothing, ends nothing, and has no final observation."""
        is_real = ~row["valid"] & (ended | (row["reward"] != 0))
        if is_real.any() or "final_obs" in self.info or "final_observation" in self.info:
            raise EnvError(
                f"{self.name} declares that it resets in the step after an episode's last, but "
                f"has reset before that, or not at all. {DECLARE_THE_MODE}"
            )

    def _check_final_obs(self, obs: Any, truncated: NDArray[np.bool_]) -> None:
        """Gymnasium does not copy it before the reset, and only a truncation reads it."""
        if "final_obs" not in self.info:
            raise EnvError(f'{self.name} has no info["final_obs"]. {DECLARE_THE_MODE}')
        if self.has_checked_final_obs or not (self.needs_final_obs and truncated.any()):
            return
        self.has_checked_final_obs = True
        factories = getattr(self.env.unwrapped, "env_fns", None)
        if _share_memory(self.info["final_obs"][truncated.argmax()], obs) or (
            factories and _reset_overwrites(factories[0], self.spec, self.needs_final_mask)
        ):
            raise EnvError(
                f"{self.name} resets within an episode's last step, and its env reuses the array "
                "of its observation or mask, so the final one is lost. Return a copy from the "
                "env, build the vector env with autoreset_mode NEXT_STEP, or give minirl the "
                "env's factory and set env_workers"
            )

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


def declared_mode(env: AnyVectorEnv) -> AutoresetMode | None:
    """The attribute comes first, since `metadata` can be shared with other vector envs. ale-py
    even writes into that of the base class."""
    metadata = {} if env.metadata is VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    return None if mode is None else AutoresetMode(mode)


def _require_mode(env: AnyVectorEnv) -> AutoresetMode:
    if (mode := declared_mode(env)) is None:
        raise EnvError(f"this vector env does not declare when it resets. {DECLARE_THE_MODE}")
    return mode


def _reset_overwrites(factory: Callable[[], Any], spec: Spec, with_mask: bool) -> bool:
    """Whether a reset writes into what the step before it returned, tried on one more env."""
    with closing(factory()) as env:
        obs, info = reset_env(env, 0)
        action = np.zeros(spec.action_shape, int)
        if spec.masked:
            given = find_mask(obs, spec.mask_key, info, mask_method(env))
            ends = np.cumsum(spec.action_sizes)
            parts = np.split(read_mask(given, ends[-1]), ends[:-1])
            action = np.reshape([part.argmax() for part in parts], spec.action_shape)
        obs, *_, info = step_env(env, spec.env_actions(action[None])[0])
        last = [obs, info.get("action_mask") if with_mask else None]
        before = copy.deepcopy(last)
        obs, info = reset_env(env, None)
    is_same = all(map(np.array_equal, tree_leaves(before), tree_leaves(last)))
    return not is_same or _share_memory(last, [obs, info.get("action_mask")])


def _share_memory(nested: Any, other: Any) -> bool:
    ones, others = (
        [x for x in tree_leaves(each) if isinstance(x, np.ndarray)] for each in (nested, other)
    )
    return any(np.shares_memory(one, another) for one in ones for another in others)


def _mask_method(env: AnyVectorEnv) -> MaskMethod:
    call = getattr(env.unwrapped, "call", None)
    if call is not None and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return mask_method(env)

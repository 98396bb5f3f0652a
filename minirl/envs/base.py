"""What every kind of vector env shares: filling rows, and checking what goes into them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.spaces import Spec, categories
from minirl.errors import EnvError
from minirl.masking import find_mask, has_legal_action, mask_key, read_mask
from minirl.system.watchdog import WATCHDOG

MaskMethod = Callable[[], Any] | None


class Envs(ABC):
    """Copies of an env that step together. Each agent of each copy is one column of the rows.

    After an episode's last step comes its final observation, as an invalid row. The action in that
    row is ignored, and the row after it starts a new episode.
    """

    # Envs that reset within the last step cannot pause for that row. They return the final
    # observations from `step` instead, and the collector inserts them.
    resets_in_same_step = False

    def __init__(self, name: str, spec: Spec, copies: int, agents: int = 1) -> None:
        self.name, self.spec, self.copies, self.columns = name, spec, copies, copies * agents
        self.needs_final_obs = False  # whether a truncated episode will be bootstrapped
        self.needs_final_mask = False  # whether a truncated episode's last mask will be used
        self.first_copy = 0  # the number that messages give the first of these copies
        self.episode_steps = np.zeros(self.columns, int)
        self._floats = [leaf.name for leaf in spec.leaves if leaf.dtype == np.float32]

    def reset(self, row: Rows, seed: int) -> None:
        """Start all copies, with seeds from `seed` upwards, and fill the zeroed `row` [B]."""
        self.episode_steps[:] = 0
        self._reset(row, seed)
        self._check_observations(row, np.zeros_like(row))

    def step(self, row: Rows, next_row: Rows) -> Rows | None:
        """Take the actions in `row`, note there what they earn, and fill the zeroed `next_row`."""
        self.episode_steps += 1
        self.episode_steps[~row["valid"]] = 0
        final = self._step(self.spec.env_actions(row["action"]), row, next_row)
        WATCHDOG.heartbeat()
        self._check_finite(row["reward"], "the reward")
        if final is not None:
            self._check_observations(final, row)
            self.episode_steps *= ~next_row["first"]
        self._check_observations(next_row, row)
        return final

    @abstractmethod
    def _reset(self, row: Rows, seed: int) -> None: ...

    @abstractmethod
    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> Rows | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _observe(self, row: Rows, column: int, obs: Any, info: Any, method: MaskMethod) -> None:
        """Copy one agent's observation and mask into its column."""
        try:
            for leaf in self.spec.leaves:
                row[leaf.name][column] = leaf.read(obs)
            given = find_mask(obs, self.spec.mask_key, info or {}, method)
            if self.spec.masked:
                row["mask"][column] = read_mask(given, sum(self.spec.action_sizes))
            elif given is not None:
                raise EnvError("an action mask appeared, but reset() gave none. Give one there too")
        except EnvError as error:
            raise self._error(column, str(error)) from None

    def _reward(self, column: int, reward: Any) -> float:
        try:
            return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise self._error(column, f"the reward must be one number, not {reward!r}") from None

    def _note_info(self, row: Rows, column: int, info: Mapping[str, Any] | None) -> None:
        """Copy the numbers that `info_keys` names. NaN stands for one that this step lacks."""
        for index, key in enumerate(self.spec.info_keys):
            given = (info or {}).get(key)
            try:
                row["info"][column, index] = np.nan if given is None else np.asarray(given).item()
            except (TypeError, ValueError):
                problem = f"info[{key!r}] must be one number to be logged, not {given!r}"
                raise self._error(column, problem) from None

    def render(self) -> Any:
        """What the first copy's `render()` gives."""
        raise NotImplementedError

    def _check_finite(self, numbers: NDArray[Any], name: str) -> None:
        """At every step, so that no action made from a NaN reaches the user's simulator."""
        finite = np.isfinite(numbers)
        if np.count_nonzero(finite) < finite.size:  # several times as quick as `all`
            raise self._first_error(~finite, f"{name} is NaN or infinite")

    def _check_observations(self, row: Rows, before: Rows) -> None:
        for name in self._floats:
            self._check_finite(row[name], name)
        if not self.spec.masked:
            return
        empty = ~has_legal_action(row["mask"], self.spec.action_sizes)
        if not np.count_nonzero(empty):
            return
        if (empty & row["valid"]).any():
            raise self._first_error(
                empty & row["valid"],
                "the action mask is all false or missing, and the episode goes on. "
                "Keep one action legal, such as a no-op, or end the episode",
            )
        truncated = before["truncated"] & ~before["terminated"]
        if self.needs_final_mask and (empty & truncated).any():
            raise self._first_error(
                empty & truncated,
                "the episode was truncated, and its last action mask is all false or missing. DQN "
                "bootstraps from the best legal action there: give that mask as on any other step "
                "(from a vector env that resets in the same step, in the observation or the info)",
            )
        row["mask"][empty] = True  # nothing reads these, but softmax must stay defined

    def _first_error(self, wrong: NDArray[np.bool_], problem: str) -> EnvError:
        return self._error(int(np.argwhere(wrong)[0, 0]), problem)

    def _error(self, column: int, problem: str) -> EnvError:
        step = f"step {self.episode_steps[column]} of its episode"
        return EnvError(f"{self.name} ({self._column_name(column)}), {step}: {problem}")

    def _column_name(self, column: int) -> str:
        return f"env {self.first_copy + column}"


def describe(
    observation_space: Space[Any], action_space: Space[Any], obs: Any, info: Any, method: MaskMethod
) -> Spec:
    """An env's spec, from its spaces and from what its `reset` returned."""
    key = mask_key(obs, sum(categories(action_space)))
    masked = key is not None or method is not None or "action_mask" in (info or {})
    return Spec(observation_space, action_space, masked, key)


def reset_env(env: Any, seed: int | None) -> tuple[Any, Any]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise EnvError(f"{error}. Declare it as reset(self, *, seed=None, options=None)") from None
    WATCHDOG.heartbeat()
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise EnvError(
            "reset() must return (observation, info). Old Gym code needs `return obs, {}`"
        )
    return result[0], result[1]


def step_env(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
    result = env.step(action)
    WATCHDOG.heartbeat()
    if not isinstance(result, tuple | list) or len(result) != 5:
        count = len(result) if isinstance(result, tuple | list) else 1
        raise EnvError(
            f"step() returned {count} values, and must return 5: observation, reward, terminated, "
            "truncated, info. Split old Gym's `done` into terminated (the task is over) and "
            "truncated (a time limit cut it short)"
        )
    return result  # type: ignore[return-value]


def mask_method(env: Any) -> MaskMethod:
    """The env's `action_masks` method or attribute, under any wrappers."""
    while env is not None and not hasattr(env, "action_masks"):
        env = getattr(env, "env", None)
    method = getattr(env, "action_masks", None)
    return method if method is None or callable(method) else lambda: env.action_masks

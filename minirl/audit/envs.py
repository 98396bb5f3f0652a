"""The env factory that an audited function is given."""

from __future__ import annotations

import sys
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from minirl.errors import MinirlError


@dataclass(frozen=True)
class EnvFactory:
    """Call it once for each copy of the env. It can be pickled, and called in any process.

    With `masked`, an observation is `{"observation": ..., "action_mask": int8 [actions]}`. The same
    mask is in `info["action_mask"]`, and comes from `action_masks()`.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    masked: bool = False

    def __call__(self) -> gym.Env[Any, Any]:
        return (MaskedEnv if self.masked else Env)(self.observation_space, self.action_space)

    def batched(self, copies: int) -> SyncVectorEnv:
        """Arrays [copies, ...] in and out. A copy that ends starts anew within the same step, and
        leaves its final observation in `info["final_obs"]`."""
        return SyncVectorEnv([self] * copies, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Env(gym.Env[Any, Any]):
    """Only spaces. The recorder gives it the rest."""

    has_only_spaces = True

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = deepcopy((observation_space, action_space))
        takeover = sys.modules.get("_minirl_recorder.takeover")
        if takeover is None:
            raise MinirlError(
                "the scripted env runs only within an audit. If this process was started by the "
                "audited function, it must inherit that one's environment variables"
            )
        takeover.take_over(self)


class MaskedEnv(Env):
    def __init__(self, observation_space: gym.Space[Any], action_space: Any) -> None:
        is_single = isinstance(action_space, spaces.Discrete)
        mask = spaces.Box(
            0, 1, (int(action_space.n if is_single else action_space.nvec.sum()),), np.int8
        )
        both = spaces.Dict({"observation": observation_space, "action_mask": mask})
        super().__init__(both, action_space)

    def action_masks(self) -> Any:
        """The recorder answers in its place."""

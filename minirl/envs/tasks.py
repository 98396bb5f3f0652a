"""Small tasks that each need one feature. Use them as `--env minirl.envs.tasks:CueRecall`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation
from numpy.typing import NDArray

Step = tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]


def cartpole_without_velocities() -> gymnasium.Env[Any, Any]:
    """CartPole-v1 showing only the cart's position and the pole's angle. It needs memory."""
    space = Box(-np.inf, np.inf, (2,))
    return TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], space)


class CueRecall(gymnasium.Env[NDArray[np.float32], np.int64]):
    """One of two cues is shown once. Naming it `delay` steps later pays 1. Guessing earns 0.5."""

    observation_space = Box(0, 1, (3,))  # the first cue, the second, and "answer now"
    action_space = Discrete(2)

    def __init__(self, delay: int = 10) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action: np.int64) -> Step:
        answered, self.time = self.time == self.delay, self.time + 1
        obs = np.array([0, 0, self.time == self.delay], np.float32)
        return obs, float(answered and action == self.cue), answered, False, {}


class MaskedCueRecall(CueRecall):
    """The same with a third action, which is masked. Taking it raises an error."""

    action_space = Discrete(3)

    def action_masks(self) -> NDArray[np.bool_]:
        return np.array([True, True, False])

    def step(self, action: np.int64) -> Step:
        if action == 2:
            raise ValueError("the masked action was taken")
        return super().step(action)


class SparseChain(gymnasium.Env[NDArray[np.float32], np.int64]):
    """The "blind cliffwalk" of Schaul et al. (2016). In each state one action leads on and the
    other ends the episode. Only the last step pays, so random play succeeds once in 2 ** length."""

    action_space = Discrete(2)

    def __init__(self, length: int = 8) -> None:
        self.length = length
        self.observation_space = Box(0, 1, (length,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = 0
        return self._observe(), {}

    def step(self, action: np.int64) -> Step:
        right = bool(action == self.position % 2)  # alternating, so that no bias solves it
        self.position += right
        arrived = self.position == self.length
        return self._observe(), float(arrived), arrived or not right, False, {}

    def _observe(self) -> NDArray[np.float32]:
        return np.array(np.arange(self.length) == self.position, np.float32)


def taxi() -> gymnasium.Env[Any, Any]:
    """Gymnasium 1.3 renamed it, and RLlib holds Gymnasium at an older version."""
    return gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3")

"""Probes that are not tabular. They live in the package so that any process can unpickle them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]

# The best policy under an entropy bonus is softmax(rewards / coefficient). Two rewards this far
# apart give (0.8, 0.2), where the advantages' deviation is 1: normalising them changes nothing.
FAVOURITE = 0.8
GAP = 1 / math.sqrt(FAVOURITE * (1 - FAVOURITE))
ENTROPY_COEF = GAP / math.log(FAVOURITE / (1 - FAVOURITE))


class OneState(gym.Env[Any, Any]):
    """An env with a constant observation. A subclass says what a step pays."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> StepResult:
        return np.ones(1, np.float32), self.reward(action), self.terminates(), False, {}

    def reward(self, action: Any) -> float:
        raise NotImplementedError

    def terminates(self) -> bool:
        return True

    def toss(self, stake: float) -> float:
        """Plus or minus the stake, with equal chances."""
        return stake if self.np_random.random() < 0.5 else -stake


class Aim(OneState):
    """Continuous actions, paid by their distance from a target. No bound is 1 or -1.

    A coin's toss is added. Without it a correct policy narrows to nothing, and then a small step
    can throw its mean beyond a bound, where nothing leads it back.
    """

    LOW, HIGH, TARGET = (0.5, -3.0), (3.0, 0.5), (1.25, -1.0)

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(
            np.array(self.LOW, np.float32), np.array(self.HIGH, np.float32)
        )

    def reward(self, action: Any) -> float:
        return self.toss(0.5) - float(np.abs(action - np.array(self.TARGET)).sum())


class Bullseye(OneState):
    """Never ends. Pays minus the squared size of a continuous action, and the toss of a coin."""

    DIMENSIONS, STEEPNESS, NOISE = 3, 0.3, 0.97

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-3, 3, (self.DIMENSIONS,), np.float32)

    def reward(self, action: Any) -> float:
        return self.toss(self.NOISE) - self.STEEPNESS * float(np.square(action).sum())

    def terminates(self) -> bool:
        return False


class NarrowBullseye(Bullseye):
    DIMENSIONS = 1


class Push(OneState):
    """Never ends. Pays the sum of a continuous action's many dimensions."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-8, 8, (16,), np.float32)

    def reward(self, action: Any) -> float:
        return float(np.sum(action)) / 4

    def terminates(self) -> bool:
        return False


class Dice(OneState):
    """Pays the toss of a coin, whatever is chosen from its space."""

    def __init__(self, action_space: gym.Space[Any] | None = None) -> None:
        super().__init__()
        self.action_space = self.action_space if action_space is None else action_space

    def reward(self, action: Any) -> float:
        return self.toss(1)


class Haystack(OneState):
    """Actions pay from 0 to 1. Under a mask, about half are legal, anew at each step."""

    def __init__(self, actions: int = 200) -> None:
        super().__init__()
        self.actions, self.action_space = actions, gym.spaces.Discrete(actions)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, _ = super().reset(seed=seed)
        return observation, {"legal": np.flatnonzero(self.np_random.random(self.actions) < 0.5)}

    def reward(self, action: Any) -> float:
        # The best come early, since a softmax's sum rounds away the small terms after a large one.
        # The worst come before them, for a trainer that reaches only the first actions.
        return float(1 - (action / self.actions - 1 / 8) % 1)


class Stacked(gym.Wrapper):
    """Shows a probe's last few observations side by side, oldest first, after zeros."""

    def __init__(self, probe: Callable[[], gym.Env[Any, Any]], frames: int) -> None:
        super().__init__(probe())
        (size,) = self.env.observation_space.shape or ()
        self.observation_space = gym.spaces.Box(0, 1, (frames * size,), np.float32)
        self.stack = np.zeros(frames * size, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        self.stack = np.zeros_like(self.stack)
        return self._push(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), float(reward), terminated, truncated, info

    def _push(self, observation: Any) -> Any:
        self.stack = np.append(self.stack[len(observation) :], observation)
        return self.stack


class Wages(OneState):
    """Copies of this env look the same, but every other one pays a higher wage."""

    LOW, HIGH = 1.1, 1.9  # less than 1 apart, where a Huber loss is still quadratic
    copy_number: int  # set by the witness before the first step

    def reward(self, action: Any) -> float:
        return self.HIGH if self.copy_number % 2 else self.LOW


class Uneven(OneState):
    """Every other copy ends an episode at each step. The rest never end one."""

    copy_number: int

    def reward(self, action: Any) -> float:
        return float(action)

    def terminates(self) -> bool:
        return self.copy_number % 2 == 0


class OneLongEpisode(OneState):
    """The very first episode, of the first copy, is long and pays. All others end at once."""

    LENGTH = 50
    copy_number: int
    steps = 0

    def reward(self, action: Any) -> float:
        self.steps += 1
        return float(self.copy_number == 0 and self.steps <= self.LENGTH)

    def terminates(self) -> bool:
        return self.copy_number > 0 or self.steps >= self.LENGTH


class Offset(OneState):
    """Every other copy shows observations near 0, and the rest near 10."""

    copy_number = 0

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(-20, 20, (1,), np.float32)

    def step(self, action: Any) -> StepResult:
        level = 10 * (self.copy_number % 2) + self.np_random.uniform(-1, 1)
        return np.full(1, level, np.float32), float(action), False, False, {}


class Payday(OneState):
    """Never ends. Every second step pays 1."""

    steps = 0

    def reward(self, action: Any) -> float:
        self.steps += 1
        return float(self.steps % 2 == 0)

    def terminates(self) -> bool:
        return False


class TopPay(OneState):
    """Pays from the start what `PayRise` ends with."""

    def reward(self, action: Any) -> float:
        return PayRise.AFTER


class PayRise(OneState):
    """Each copy pays one wage for its first steps, and another from then on."""

    BEFORE, AFTER, STEPS_BEFORE = 0.1, 0.9, 128

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0

    def reward(self, action: Any) -> float:
        self.steps += 1
        return self.BEFORE if self.steps <= self.STEPS_BEFORE else self.AFTER

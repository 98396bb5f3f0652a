"""Probes that are not tabular. They live in the package so that any process can unpickle them."""

from typing import Any

import gymnasium as gym
import numpy as np

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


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


class Aim(OneState):
    """Continuous actions, paid by their distance from a target. No bound is 1 or -1."""

    LOW, HIGH, TARGET = (0.5, -3.0), (3.0, 0.5), (1.25, -1.0)

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(
            np.array(self.LOW, np.float32), np.array(self.HIGH, np.float32)
        )

    def reward(self, action: Any) -> float:
        return -float(np.abs(action - np.array(self.TARGET)).sum())


class Push(OneState):
    """Never ends. Pays the sum of a continuous action's many dimensions."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-8, 8, (16,), np.float32)

    def reward(self, action: Any) -> float:
        return float(np.sum(action)) / 4

    def terminates(self) -> bool:
        return False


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


class PayRise(OneState):
    """Each copy pays one wage for its first steps, and another from then on."""

    BEFORE, AFTER, STEPS_BEFORE = 0.1, 0.9, 128

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0

    def reward(self, action: Any) -> float:
        self.steps += 1
        return self.BEFORE if self.steps <= self.STEPS_BEFORE else self.AFTER

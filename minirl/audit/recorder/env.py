"""The scripted env: the real env's spaces, with tags, random rewards and short episodes."""

from __future__ import annotations

import copy
import itertools
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from . import journal
from .records import Actions, Step
from .tags import Painter, tag

TIME_LIMIT = 15
TERMINATION_CHANCE = 0.05  # so that about half of all episodes end in each way

before_step: list[Callable[[], None]] = []


class ScriptedEnv:
    """Answers in place of one env's `reset`, `step` and `render`. The real ones never run."""

    def __init__(self, env: Any) -> None:
        self.env, self.number = env, -1
        self.shown = self.length = 0
        self.paying = False
        vars(env).update(reset=self.reset, step=self.step, render=self.render)

    @classmethod
    def replace(cls, env: Any) -> None:
        """Script the innermost env. The wrappers stay, and learn of the shorter time limit."""
        while True:
            attributes = vars(env)
            if (attributes.get("_max_episode_steps") or 0) > TIME_LIMIT:
                env._max_episode_steps = TIME_LIMIT
            for name in ("spec", "_cached_spec"):  # scripts read the limit there too
                if (getattr(attributes.get(name), "max_episode_steps", 0) or 0) > TIME_LIMIT:
                    attributes[name] = copy.copy(attributes[name])
                    attributes[name].max_episode_steps = TIME_LIMIT
            if getattr(env, "unwrapped", env) is env:
                break
            env = env.env
        cls(env)

    def reset(self, seed: int | None = None, options: Any = None, **kwargs: Any) -> Any:
        if self.number < 0:
            self._begin()
        if seed is not None and hasattr(type(self.env), "np_random"):
            self.env.np_random = np.random.default_rng(seed)  # wrappers draw from it
        self.length = 0
        return self._show(), {}

    def step(self, action: Any) -> Any:
        for callback in before_step:
            callback()
        self.length += 1
        reward = self._reward()
        terminated = self.random.random() < TERMINATION_CHANCE and self.length != TIME_LIMIT
        truncated = self.length >= TIME_LIMIT
        action = action.detach().cpu() if hasattr(action, "detach") else action
        received = np.asarray(action).astype(float).ravel() if self.plain_actions else np.zeros(1)
        observation = self._show(received, reward, terminated, truncated)
        return observation, reward, terminated, truncated, {}

    def render(self, *args: Any, **kwargs: Any) -> Any:
        is_image = getattr(self.env, "render_mode", None) == "rgb_array"
        return np.zeros((64, 64, 3), np.uint8) if is_image else None

    def _begin(self) -> None:
        """Not before the first reset: by then the env has its spaces, and is in its own process."""
        self.number = _claim_number()
        self.random = random.Random(f"{journal.ORDERS.seed} {self.number}")
        self.painter = Painter(self.env.observation_space)
        if not self.painter.size:
            text = f"observations of {self.env.observation_space} cannot be told apart"
            journal.obstacle(text, "Run the script on an env whose observation holds a Box.")
        actions = _describe(self.env.action_space)
        self.plain_actions = actions is not None
        if actions is None:
            text = f"actions of {self.env.action_space} are not read"
            journal.obstacle(text, "Use an env with Discrete, MultiDiscrete or Box actions.")
        else:
            journal.write(actions)

    def _reward(self) -> float:
        """Half are zero, in streaks: no scaling changes those, even in a target of several steps.

        Most others are small, which a Huber loss does not hide. A few are large, to show clipping.
        """
        self.paying ^= self.random.random() < 0.2
        size = self.random.uniform(*((1.1, 2.0) if self.random.random() < 0.05 else (0.1, 0.4)))
        return self.random.choice((-size, size)) if self.paying else 0.0

    def _show(self, *outcome: Any) -> Any:
        observation, glimpses = self.painter.paint(tag(self.number, self.shown))
        self.shown += 1
        glimpse = np.concatenate([np.zeros(0), *glimpses]).astype(np.float32)
        journal.write(Step(self.number, glimpse, *outcome))
        return observation


def _claim_number() -> int:
    """Making a folder is atomic, so no two envs get one number, whichever process they are in."""
    for number in itertools.count():
        try:
            os.mkdir(os.path.join(journal.ORDERS.scratch, f"env-{number}"))
        except FileExistsError:
            continue
        break
    return number


def _describe(space: Any) -> Actions | None:
    kind = type(space).__name__
    if kind == "Box":
        return Actions((), space.low.astype(float).ravel(), space.high.astype(float).ravel())
    if kind not in ("Discrete", "MultiDiscrete"):
        return None
    sizes = np.ravel(space.n if kind == "Discrete" else space.nvec)
    low = np.ravel(getattr(space, "start", 0)) + np.zeros(len(sizes))
    return Actions(tuple(map(int, sizes)), low, low + sizes - 1)

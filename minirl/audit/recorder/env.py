"""The scripted env: the real env's spaces, with tags, random rewards and short episodes."""

from __future__ import annotations

import copy
import itertools
import os
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import journal, masks
from .frames import Calls, Emulator
from .records import BOX_FILE, TIME_LIMIT, Actions, Seeded, Step
from .tags import Painter, tag

TERMINATION_CHANCE = 0.05  # so that about half of all episodes end in each way

before_step: list[Callable[[], None]] = []


class ScriptedEnv:
    """Answers in place of one env's `reset`, `step` and `render`. The real ones never run."""

    def __init__(self, env: Any, limits: Sequence[Any] = ()) -> None:
        self.env, self.limits, self.number = env, limits, -1
        self.shown = self.length = 0
        self.paying = False
        self.calls = Calls(env)
        self.frames = 0  # calls of `step` in the trainer's latest step
        self.skip: int | None = None  # the fewest that one has had
        self.pending: Step | None = None  # it is journalled at the last of those calls
        self.emulator = Emulator(env.ale) if "ale" in vars(env) else None
        if self.emulator:
            env.ale = self.emulator
        vars(env).update(reset=self.reset, step=self.step, render=self.render)
        vars(env).update(dict.fromkeys(masks.methods(env), self.action_masks))

    @classmethod
    def replace(cls, env: Any) -> None:
        """Script the innermost env. The wrappers stay, and learn of the shorter time limit."""
        limits = []
        while True:
            attributes = vars(env)
            if (attributes.get("_max_episode_steps") or 0) > TIME_LIMIT:
                env._max_episode_steps = TIME_LIMIT
            limits += [env] if "_elapsed_steps" in attributes else []
            for name in ("spec", "_cached_spec"):  # scripts read the limit there too
                if (getattr(attributes.get(name), "max_episode_steps", 0) or 0) > TIME_LIMIT:
                    attributes[name] = copy.copy(attributes[name])
                    attributes[name].max_episode_steps = TIME_LIMIT
            if getattr(env, "unwrapped", env) is env:
                break
            env = env.env
        if not isinstance(getattr(env.step, "__self__", None), cls):
            cls(env, limits)

    def reset(self, seed: int | None = None, options: Any = None, **kwargs: Any) -> Any:
        if self.number < 0:
            self._begin()
        if seed is not None:
            journal.write(Seeded(self.number, seed))
            if hasattr(type(self.env), "np_random"):
                self.env.np_random = np.random.default_rng(seed)  # wrappers draw from it
        if self.length or not self.shown:  # an episode that has had no step is as good as new
            self._finish_step()
            self.length = 0
            journal.write(self._show())
        return self._observation(), self._info()

    def step(self, action: Any) -> Any:
        """Frames that a wrapper adds show the same observation, and pay nothing."""
        self.calls.notice()
        reward, terminated, truncated = 0.0, False, False
        if not self.calls.in_reset:
            if not self.calls.is_repeat:
                reward = self._begin_step(action)
            self.frames += 1
        if self.pending and self.frames >= (self.skip or 1):
            may_end = self.skip is not None and self.length != TIME_LIMIT
            terminated = self.random.random() < TERMINATION_CHANCE and may_end
            truncated = self.length >= TIME_LIMIT
            journal.write(self.pending._replace(terminated=terminated, truncated=truncated))
            self.pending = None
        for limit in self.limits:  # which counts this frame next
            limit._elapsed_steps = self.length - 1 - bool(self.pending)
        return self._observation(), reward, terminated, truncated, self._info()

    def action_masks(self) -> Any:
        if self.number < 0:
            self._begin()
        return None if self.legal is None else self.legal.copy()

    def render(self, *args: Any, **kwargs: Any) -> Any:
        is_image = getattr(self.env, "render_mode", None) == "rgb_array"
        return np.zeros((64, 64, 3), np.uint8) if is_image else None

    def _begin(self) -> None:
        """Not before the first reset: by then the env has its spaces, and is in its own process."""
        self.number = _claim_number()
        self.random = random.Random(f"{journal.ORDERS.seed} {self.number}")
        actions = _describe(self.env.action_space)
        self.plain_actions, sizes = actions is not None, actions.sizes if actions else ()
        self.painter = Painter(self.env.observation_space, sum(sizes))
        self.mask_in_info = bool(sizes) and masks.is_in_info(self.env.__class__)
        has_masks = self.painter.has_mask or self.mask_in_info or masks.methods(self.env)
        self.masked_sizes = sizes if has_masks else ()
        self.legal = np.ones(sum(sizes), bool) if self.masked_sizes else None
        if not self.painter.size:
            text = f"observations of {self.env.observation_space} cannot be told apart"
            journal.obstacle(text, "Run the script on an env whose observation holds a Box.")
        if actions is None:
            text = f"actions of {self.env.action_space} are not read"
            journal.obstacle(text, "Use Discrete, MultiDiscrete, MultiBinary or Box actions.")
        else:
            journal.write(actions)
        if actions and not sizes:
            path = os.path.join(journal.ORDERS.scratch, f"{BOX_FILE}{len(actions.low)}")
            os.makedirs(path, exist_ok=True)

    def _begin_step(self, action: Any) -> float:
        self._finish_step()
        for callback in before_step:
            callback()
        self.length += 1
        action = action.detach().cpu() if hasattr(action, "detach") else action
        received = np.asarray(action).astype(float).ravel() if self.plain_actions else np.zeros(1)
        self.pending = self._show()._replace(action=received, reward=self._reward())
        return self.pending.reward

    def _finish_step(self) -> None:
        if self.pending:  # it had fewer frames than any before
            journal.write(self.pending)
        if self.frames:
            self.skip = min(self.frames, self.skip or self.frames)
        self.frames, self.pending = 0, None

    def _reward(self) -> float:
        """Half are zero, in streaks: no scaling changes those, even in a target of several steps.

        Most others are small, which a Huber loss does not hide. A few are large, to show clipping.
        """
        self.paying ^= self.random.random() < 0.2
        size = self.random.uniform(*((1.1, 2.0) if self.random.random() < 0.05 else (0.1, 0.4)))
        return self.random.choice((-size, size)) if self.paying else 0.0

    def _show(self) -> Step:
        self.legal = masks.draw(self.masked_sizes, self.random) if self.masked_sizes else None
        self.painted, subsamples = self.painter.paint(tag(self.number, self.shown), self.legal)
        self.shown += 1
        if self.emulator:
            self.emulator.show(self.painted)
        subsample = np.concatenate([np.zeros(0), *subsamples]).astype(np.float32)
        return Step(self.number, subsample, self.legal)

    def _observation(self) -> Any:
        return copy.deepcopy(self.painted)

    def _info(self) -> dict[str, Any]:
        return {masks.INFO_KEY: self.action_masks().astype(np.int8)} if self.mask_in_info else {}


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
    if kind == "MultiBinary":
        return Actions((), np.zeros(space.shape).ravel(), np.ones(space.shape).ravel())
    if kind not in ("Discrete", "MultiDiscrete"):
        return None
    sizes = np.ravel(space.n if kind == "Discrete" else space.nvec)
    low = np.ravel(getattr(space, "start", 0)) + np.zeros(len(sizes))
    return Actions(tuple(map(int, sizes)), low, low + sizes - 1)

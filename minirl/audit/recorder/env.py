"""The scripted env: the real env's spaces, with tags, random rewards and short episodes."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from . import journal, masks, variables
from .forms import OLD_FLAG, Form, never_terminates
from .frames import Calls, Emulator
from .player import Player
from .records import TIME_LIMIT, WHOLE_EPISODES_FILE, Rewards, Seeded, Step

TERMINATION_CHANCE = 0.05  # so that about half of all episodes end in each way
LONGEST_EPISODE = 1000  # a real limit beyond this is not waited for
INTERFACE = (
    "Give it `reset()`, which returns an observation as an array, and `step(action)`, which returns"
    " the next one, the reward, and whether the episode is over. The trainer must take those from "
    "these two methods, and not from the game's attributes. Several agents need a space each."
)

before_step: list[Callable[[], None]] = []


class ScriptedEnv:
    """Answers in place of one env's `reset`, `step` and `render`."""

    def __init__(self, env: Any, limits: Sequence[Any] = (), real_limit: float = math.inf) -> None:
        self.env, self.limits, self.real_limit = env, limits, real_limit
        self.form, self.calls = Form(env), Calls(env)
        self.players: list[Player] = []
        self.length, self.is_whole, self.must_play = 0, False, False
        self.seed: Any = None  # for the next reset
        self.frames = 0  # calls of `step` in the trainer's latest step
        self.skip: int | None = None  # the fewest that one has had
        self.pending: list[Step] = []  # they are journalled at the last of those calls
        self.paid: list[float] = []
        self.callers: list[FrameType] = []  # of the latest step
        self.emulator = Emulator(env.ale) if "ale" in vars(env) else None
        self.own: dict[str, Any] = {"reset": self.reset, "step": self.step}
        self.own |= dict.fromkeys(masks.methods(env), self.action_masks)
        self.own |= {"ale": self.emulator} if self.emulator else {}
        self.real = {name: vars(env)[name] for name in self.own if name in vars(env)}
        vars(env).update(self.own, render=self.render)
        if callable(getattr(type(env), "seed", None)):
            env.seed = self.old_seed

    @classmethod
    def replace(cls, env: Any) -> None:
        """Script the innermost env. The wrappers stay, and learn of the shorter time limit."""
        limits, real_limit = [], math.inf
        while True:
            attributes = vars(env)
            if (attributes.get("_max_episode_steps") or 0) > TIME_LIMIT:
                real_limit = min(real_limit, env._max_episode_steps)
                env._max_episode_steps = TIME_LIMIT
            limits += [env] if "_elapsed_steps" in attributes else []
            for name in ("spec", "_cached_spec"):  # scripts read the limit there too
                if (getattr(attributes.get(name), "max_episode_steps", 0) or 0) > TIME_LIMIT:
                    attributes[name] = copy.copy(attributes[name])
                    attributes[name].max_episode_steps = TIME_LIMIT
            if getattr(env, "unwrapped", env) is env or "env" not in attributes:
                break
            env = env.env
        if not isinstance(getattr(env.step, "__self__", None), cls):
            cls(env, limits, real_limit)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "__init__" and caller.f_locals.get("self") is self.env:
            return self._really("reset", *args, **kwargs)  # a part of building it
        if not self.players:
            self._begin(args, kwargs)
        self._note_seed(kwargs.get("seed", args[0] if args and type(args[0]) is int else None))
        if self.length or not self.players[0].shown:  # an episode without a step is as good as new
            self._finish_step()
            self.length, self.is_whole = 0, journal.is_told(WHOLE_EPISODES_FILE)
            for player in self.players:
                journal.write(player.start())
            self._keep_agents(True)
        if not kwargs.get("return_info", self.form.resets_with_info):
            return self._observation()
        return self._observation(), self._info(self.form.first_info)

    def step(self, action: Any) -> Any:
        """Frames that a wrapper adds show the same observation, and pay nothing."""
        if not self.players:
            self.reset()
        if self.must_play:
            self._play_step(action)
        self.calls.notice()
        rewards, terminated, truncated = [0.0] * len(self.players), False, False
        if not self.calls.in_reset:
            if not self.calls.is_repeat:
                rewards = self._begin_step(action)
            self.frames += 1
        if self.pending and self.frames >= (self.skip or 1):
            terminated, truncated = self._ending()
            for step in self.pending:
                journal.write(step._replace(terminated=terminated, truncated=truncated))
            self.pending = []
        for limit in self.limits:  # which counts this frame next
            counted = 0 if self.is_whole else self.length - 1 - bool(self.pending)
            limit._elapsed_steps = max(counted, TIME_LIMIT - 1) if truncated else counted
        self._keep_agents(not (terminated or truncated))
        return self._results(rewards, terminated, truncated)

    def old_seed(self, seed: Any = None) -> Any:
        self.seed = seed
        return type(self.env).seed(self.env, seed)

    def action_masks(self) -> Any:
        if not self.players:
            self._begin((), {})
        legal = self.players[0].legal
        return None if legal is None else legal.copy()

    def render(self, mode: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_image = "rgb_array" in (mode, getattr(self.env, "render_mode", None))
        return np.zeros((64, 64, 3), np.uint8) if is_image else None

    # The real env

    def _really(self, name: str, *args: Any, **kwargs: Any) -> Any:
        for key in self.own:
            del vars(self.env)[key]
        vars(self.env).update(self.real)
        try:
            return getattr(self.env, name)(*args, **kwargs)
        finally:
            vars(self.env).update(self.own)

    def _begin(self, args: Any, kwargs: Any) -> None:
        """Not before the first reset: by then the env has its spaces, and is in its own process."""
        if never_terminates(self.env.__class__):
            journal.remark("only limits", "the real env never terminates")
        if not journal.ORDERS.terminates:
            journal.remark("no terminations", "the env never terminates")
        if not getattr(self.env, "has_only_spaces", False):
            journal.remark("real env", "the env has steps of its own")
        self.must_play = journal.ORDERS.plays or not self.form.is_declared
        if self.must_play:
            journal.remark("played", "the real env played one reset and one step")
            self.form.learn_reset(self._really("reset", *args, **kwargs))
        spaces = list(map(self.form.spaces, self.form.agents or [None]))
        if spaces[0][0] is None:
            text = f"`{type(self.env).__name__}` has no observation_space, and resets to no array"
            journal.refuse(text, INTERFACE)
        self.players = [Player(self.env, *both) for both in spaces]

    def _play_step(self, action: Any) -> None:
        self.must_play = False
        if not self.form.learn_step(self._really("step", action)):
            journal.refuse(f"`{type(self.env).__name__}.step` has other results", INTERFACE)

    # The script's steps

    def _note_seed(self, seed: Any) -> None:
        if seed is not None and hasattr(type(self.env), "np_random"):
            self.env.np_random = np.random.default_rng(seed)  # wrappers draw from it
        seed, self.seed = self.seed if seed is None else seed, None
        if seed is not None:
            journal.write(Seeded(self.players[0].number, seed, variables.site()))

    def _begin_step(self, action: Any) -> list[float]:
        self._finish_step()
        self._note_variables()
        for callback in before_step:
            callback()
        self.length += 1
        actions = [action[agent] for agent in self.form.agents] or [action]
        self.pending = [player.step(one) for player, one in zip(self.players, actions)]
        self.paid = [step.reward for step in self.pending]
        return self.paid

    def _note_variables(self) -> None:
        """By now the script has shaped the reward of the step before, if it does."""
        if not self.paid and self.players[0].place == 0:
            journal.remark("step", "the script steps its env", variables.site())
        is_due = self.length == TIME_LIMIT - 2 and TIME_LIMIT < self.players[0].shown < 150
        is_due &= self.players[0].place == 0 and self.real_limit <= LONGEST_EPISODE
        if is_due and variables.may_count(self.length, self.real_limit):
            journal.remark("limit", str(self.real_limit))
        for player, paid in zip(self.players, self.paid):
            found = variables.rewards(self.callers, player.place).items()
            if other := {name: x for name, x in found if not math.isclose(x, paid, rel_tol=1e-6)}:
                journal.write(Rewards(player.number, other))
        self.callers = variables.callers()

    def _finish_step(self) -> None:
        for step in self.pending:  # it had fewer frames than any before
            journal.write(step)
        if self.frames:
            self.skip = min(self.frames, self.skip or self.frames)
        self.frames, self.pending = 0, []

    def _ending(self) -> tuple[bool, bool]:
        """-> terminated, truncated."""
        player, step = self.players[0], self.pending[0]
        if player.chains:
            terminated, truncated = step.terminated, step.truncated
        elif self.is_whole:
            truncated = self.length >= self.real_limit
            is_over = self.length >= LONGEST_EPISODE or not journal.is_told(WHOLE_EPISODES_FILE)
            terminated = is_over and not truncated
        else:
            # Few real episodes have one step, and the deviation of one return is NaN.
            may_end = self.length not in (1, TIME_LIMIT) and journal.ORDERS.terminates
            terminated = player.random.random() < TERMINATION_CHANCE and may_end
            truncated = self.length >= TIME_LIMIT
        if truncated and not (self.form.results == 5 or self._is_limited or self._flags_its_limit):
            journal.remark("endless", "the env has no time limit")
            return True, False
        return terminated, truncated

    @property
    def _is_limited(self) -> bool:
        """Whether the script steps it through a wrapper that has a time limit."""
        return any(limit is wrapper for limit in self.limits for wrapper in self.calls.wrappers)

    @property
    def _flags_its_limit(self) -> bool:
        return self.form.results == 4 and masks.is_in_source(self.env.__class__, OLD_FLAG)

    # Its answers

    def _results(self, rewards: list[float], terminated: bool, truncated: bool) -> Any:
        form, info, flags = self.form, self._info(self.form.info), [terminated, truncated]
        if form.results < 5:  # a wrapper adds its own limit
            flags = [terminated or (truncated and not self._is_limited)]
            if flags[0] and not terminated and isinstance(info, dict):
                info[OLD_FLAG] = True
        reward = form.gathered(form.reward, rewards)
        flags = [form.gathered(form.done, [flag] * len(rewards)) for flag in flags]
        return (self._observation(), reward, *flags, info)[: form.results]

    def _keep_agents(self, are_alive: bool) -> None:
        if hasattr(self.env, "possible_agents") and self.form.agents:  # as in PettingZoo
            self.env.agents = self.form.agents * are_alive

    def _observation(self) -> Any:
        if self.emulator:
            self.emulator.show(self.players[0].painted)
        return self.form.observed([player.painted for player in self.players])

    def _info(self, real: Any) -> Any:
        has_mask = self.players[0].mask_in_info
        own = {masks.INFO_KEY: self.action_masks().astype(np.int8)} if has_mask else {}
        return self.form.informed(real, own)

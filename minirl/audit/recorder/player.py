"""What one agent of a scripted env is shown and paid. The audit counts each agent as an env."""

from __future__ import annotations

import os
import random
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from . import journal, masks
from .chains import Chains
from .records import BOX_FILE, Actions, Step
from .tags import Painter, tag

_unclaimed, _places = count(), count()


class Player:
    def __init__(self, env: Any, observations: Any, actions: Any) -> None:
        """`actions` is None for a game that declares none."""
        self.number, self.shown, self.paying = _claim_number(), 0, False
        self.place = next(_places)  # among this process's
        self.random = random.Random(f"{journal.ORDERS.seed} {self.number}")
        self.actions = None if actions is None else _announce(_describe(actions), actions)
        sizes = self.actions.sizes if self.actions else ()
        self.painter = Painter(observations, sum(sizes))
        self.chains = None if self.painter.size else Chains(self.painter, self.random)
        self.mask_in_info = bool(sizes) and masks.is_in_source(env.__class__, masks.INFO_KEY)
        has_masks = self.painter.has_mask or self.mask_in_info or masks.methods(env)
        self.masked_sizes = sizes if has_masks else ()
        self.legal = np.ones(sum(sizes), bool) if self.masked_sizes else None

    def start(self) -> Step:
        if self.chains:
            self.chains.start()
        return self._show()

    def step(self, action: Any) -> Step:
        """Its ending is still to be decided, unless its observations recur."""
        action = np.asarray(action.detach().cpu() if hasattr(action, "detach") else action)
        self.actions = self.actions or _announce(_guess(action), f"the form {action!r}")
        received = action.astype(float).ravel() if action.dtype.kind in "biuf" else np.zeros(1)
        if self.chains:
            outcome = self.chains.step()
            return self._show()._replace(action=received, **outcome)
        return self._show()._replace(action=received, reward=self._reward())

    def _reward(self) -> float:
        """Half are zero, in streaks: no scaling changes those, even in a target of several steps.

        Most others are small, which a Huber loss does not hide. A few are large, to show clipping.
        """
        self.paying ^= self.random.random() < 0.2
        size = self.random.uniform(*((1.1, 2.0) if self.random.random() < 0.05 else (0.1, 0.4)))
        return self.random.choice((-size, size)) if self.paying else 0.0

    def _show(self) -> Step:
        look = self.chains.look if self.chains else 0
        chance = random.Random(look) if self.chains else self.random
        self.legal = masks.draw(self.masked_sizes, chance) if self.masked_sizes else None
        self.painted, parts = self.painter.paint(tag(self.number, self.shown), self.legal, look)
        self.shown += 1
        subsample = np.concatenate([np.zeros(0), *(parts or [[look]])]).astype(np.float32)
        return Step(self.number, subsample, self.legal)


def _claim_number() -> int:
    """Making a folder is atomic, so no two envs get one number, whichever process they are in."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(os.path.join(journal.ORDERS.scratch, f"env-{(number := next(_unclaimed))}"))
            return number


def _announce(actions: Actions | None, given: Any) -> Actions | None:
    if actions is None:
        text = f"actions of {given} are not read"
        journal.obstacle(text, "Use Discrete, MultiDiscrete, MultiBinary or Box actions.")
        return None
    journal.write(actions)
    if not actions.sizes:
        path = os.path.join(journal.ORDERS.scratch, f"{BOX_FILE}{len(actions.low)}")
        os.makedirs(path, exist_ok=True)
    return actions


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


def _guess(action: Any) -> Actions | None:
    """From the first one that is played. The later ones show how many choices there are."""
    if action.dtype.kind == "f":
        return Actions((), -np.ones(action.size), np.ones(action.size))
    is_choice = action.dtype.kind in "biu" and action.size == 1
    return Actions((0,), np.zeros(1), np.zeros(1)) if is_choice else None

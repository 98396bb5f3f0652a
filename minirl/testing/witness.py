"""The env as a witness: it writes down what the trainer did to it, and needs no trust.

Each copy of an env keeps a file of its own, unbuffered, so the record survives remote workers and
killed processes.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gymnasium as gym
import numpy as np

# A picklable factory of envs. Their infos may name the "state" and the "legal" actions.
Probe = Callable[[], gym.Env[Any, Any]]

OUTSIDE_SPACE = "outside the action space"
ILLEGAL = "illegal"
NO_RESET = "taken without a reset"


class Entry(NamedTuple):
    """One step, as the env saw it."""

    state: str
    action: Any
    reward: float
    draw: int  # from the env's own generator at the episode's start: it identifies the episode
    ends: bool
    offence: str | None  # what was wrong with the action


@dataclass(frozen=True)
class Journal:
    """The steps of every copy of the env that took any."""

    copies: list[list[Entry]]

    @classmethod
    def read(cls, folder: Path) -> Journal:
        copies = []
        for path in sorted(folder.glob("*.jsonl")):
            *lines, _unfinished = path.read_text(encoding="utf-8").split("\n")
            copies.append([Entry(*json.loads(line)) for line in lines])
        return cls(copies)

    @property
    def steps(self) -> list[Entry]:
        return list(itertools.chain(*self.copies))

    def last(self, fraction: float) -> list[Entry]:
        """The steps from the last `fraction` of training."""
        return [step for copy in self.copies for step in copy[int(len(copy) * (1 - fraction)) :]]

    def episodes(self) -> list[list[int]]:
        """For each copy, the draws that identify its finished episodes."""
        return [[step.draw for step in copy if step.ends] for copy in self.copies]


@dataclass(frozen=True)
class Witnessed:
    """The env factory that a trainer is given."""

    probe: Probe
    folder: Path
    masked: bool
    boxed: bool = False  # for a trainer that takes only Box actions

    def __call__(self) -> Witness:
        kind = MaskedWitness if self.masked else BoxedWitness if self.boxed else Witness
        return kind(self.probe(), self.folder)


class Witness(gym.Env[Any, Any]):
    """Journals every step. A bad action is noted and replaced, so that the run goes on."""

    def __init__(self, env: gym.Env[Any, Any], folder: Path) -> None:
        self.env, self.folder = env, folder
        self.observation_space = deepcopy(env.observation_space)
        self.action_space = deepcopy(env.action_space)
        self.file: BinaryIO | None = None
        self.facts: Mapping[str, Any] = {}  # the probe's latest info
        self.running = False
        self.draw = 0

    def present(self, observation: Any, facts: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The observation and info that the trainer gets."""
        return _copy(observation), {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, self.facts = self.env.reset(seed=seed)
        self.draw = int(self.env.np_random.integers(2**62))
        self.running = True
        return self.present(observation, self.facts)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        file = self.file or self._open_journal()
        offence = self._offence(action)
        if not self.running:
            self.reset()
        state = self.facts.get("state", "")
        taken = self._any_legal_action() if offence else action
        observation, reward, terminated, truncated, self.facts = self.env.step(taken)
        self.running = not (terminated or truncated)
        plain_action = np.asarray(action).tolist()
        entry = Entry(state, plain_action, float(reward), self.draw, not self.running, offence)
        file.write(json.dumps(entry).encode() + b"\n")
        observation, info = self.present(observation, self.facts)
        return observation, float(reward), terminated, truncated, info

    def close(self) -> None:
        if self.file:
            self.file.close()

    def _offence(self, action: Any) -> str | None:
        if not self.running:
            return NO_RESET
        return None if contains(self.action_space, action) else OUTSIDE_SPACE

    def _any_legal_action(self) -> Any:
        return self.action_space.sample()

    def _open_journal(self) -> BinaryIO:
        """Claim the lowest free number. It tells the probe which copy it is, across processes."""
        number = 0
        while self.file is None:
            try:
                self.file = (self.folder / f"{number:04}.jsonl").open("xb", buffering=0)
            except FileExistsError:
                number += 1
        vars(self.env.unwrapped)["copy_number"] = number
        return self.file


class BoxedWitness(Witness):
    """Takes a number for each of the probe's Discrete actions, and plays the one with the largest.

    The journal has that action. Bounds are left to the checks that have a Box of their own.
    """

    def __init__(self, env: gym.Env[Any, Any], folder: Path) -> None:
        super().__init__(env, folder)
        assert isinstance(env.action_space, gym.spaces.Discrete)
        self.action_space = gym.spaces.Box(-3, 3, (int(env.action_space.n),), np.float32)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return super().step(np.argmax(np.reshape(action, self.action_space.shape or ())))

    def _offence(self, action: Any) -> str | None:
        return None if self.running else NO_RESET

    def _any_legal_action(self) -> Any:
        return 0


class MaskedWitness(Witness):
    """Offers the mask in all three usual ways, and adds a last action that is never legal.

    Each part of a MultiDiscrete action gets such a choice, and all of its others are legal.
    """

    def __init__(self, env: gym.Env[Any, Any], folder: Path) -> None:
        super().__init__(env, folder)
        space = env.action_space
        if isinstance(space, gym.spaces.MultiDiscrete):
            self.action_space, sizes = gym.spaces.MultiDiscrete(space.nvec + 1), space.nvec + 1
        else:
            assert isinstance(space, gym.spaces.Discrete)
            self.action_space, sizes = gym.spaces.Discrete(space.n + 1), np.array([space.n + 1])
        self.actions = int(sizes.sum())
        self.offsets = sizes.cumsum() - sizes  # where each part begins in the mask
        self.observation_space = gym.spaces.Dict(
            observation=self.observation_space,
            action_mask=gym.spaces.Box(0, 1, (self.actions,), np.int8),
        )

    def action_masks(self) -> np.ndarray[Any, Any]:
        return self._mask(self.facts).astype(bool)

    def present(self, observation: Any, facts: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        shown = {"observation": _copy(observation), "action_mask": self._mask(facts)}
        return shown, {"action_mask": self._mask(facts)}

    def _mask(self, facts: Mapping[str, Any]) -> np.ndarray[Any, Any]:
        mask = np.zeros(self.actions, np.int8)
        mask[facts.get("legal", slice(None)) if len(self.offsets) == 1 else slice(None)] = 1
        mask[self.offsets - 1] = 0  # each part's last choice
        return mask

    def _offence(self, action: Any) -> str | None:
        if offence := super()._offence(action):
            return offence
        return None if self.action_masks()[self.offsets + np.asarray(action)].all() else ILLEGAL

    def _any_legal_action(self) -> Any:
        return np.full(self.action_space.shape or (), self.action_masks().argmax())


def _copy(observation: Any) -> Any:
    return observation.copy() if isinstance(observation, np.ndarray) else deepcopy(observation)


def contains(space: gym.Space[Any], action: Any) -> bool:
    """Whether the action is in the space, with integers or floats of any width."""
    array = np.asarray(action)
    if isinstance(space, gym.spaces.Discrete):  # Gymnasium's own test takes longer than a step
        is_integer = array.dtype.kind in "iu" and array.shape == ()
        return is_integer and 0 <= array.item() - int(space.start) < int(space.n)
    if isinstance(space, gym.spaces.MultiBinary):  # its bits may be numbers of any kind
        return array.dtype.kind in "biuf" and space.contains(array)
    kinds = "f" if isinstance(space, gym.spaces.Box) else "iu"
    return array.dtype.kind in kinds and space.contains(array.astype(space.dtype))

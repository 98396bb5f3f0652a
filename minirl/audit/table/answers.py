"""Looks up what a head last answered for an observation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minirl.audit.recorder.records import Output
from minirl.audit.table import Array
from minirl.audit.table.steps import NEVER


class Answer(NamedTuple):
    time: int
    output: Output
    observations: Array  # [N]
    padding: Array  # [N]
    process: int
    remote: bool  # whether it is an actor's, in a process or thread that does not learn
    looks: Array | None = None  # of all observations, if they recur
    is_certain: bool = True  # whether those are its very steps, and not others that look the same

    @property
    def kind(self) -> tuple[frozenset[int], str]:
        """Answers of one kind come from the same code and the same network."""
        return self.output.layers, self.output.path

    @property
    def width(self) -> int:
        return int(self.output.values.shape[1])

    def with_values(self, values: Array) -> "Answer":
        return self._replace(output=self.output._replace(values=values))


class Lookup:
    def __init__(self, answers: Sequence[Answer], width: int) -> None:
        answers = [answer for answer in answers if answer.width == width]
        self.looks = answers[0].looks if answers else None
        keys = [self._alike(answer.observations) * NEVER + answer.time for answer in answers]
        keys.insert(0, np.array([-2 * NEVER]))
        values = [np.full((1, width), np.nan), *(answer.output.values for answer in answers)]
        order = np.argsort(np.concatenate(keys), kind="stable")
        self.keys, self.values = np.concatenate(keys)[order], np.concatenate(values)[order]
        self.positions = np.concatenate([np.arange(len(some)) for some in keys])[order]

    def latest(self, observations: Array, before: Array, positions: Array | None = None) -> Array:
        """[...] -> [..., width]. NaN where the observation had not been evaluated.

        A batch may hold it twice, with other noise. Then only the row at the given position counts.
        """
        places = earlier = self._places(observations, before)
        differ = np.zeros(places.shape, bool)
        while positions is not None:
            alike = (earlier > 0) & (self.keys[earlier] == self.keys[places])
            if not alike.any():
                places = np.where(differ & (self.positions[places] != positions), 0, places)
                break
            differ |= alike & (np.abs(self.values[earlier] - self.values[places]) > 1e-5).any(1)
            places = np.where(alike & (self.positions[earlier] == positions), earlier, places)
            earlier = earlier - alike
        return np.asarray(self.values[places])

    def earliest(self, observations: Array) -> Array:
        alike = self._alike(observations)
        places = np.searchsorted(self.keys, alike * NEVER).clip(max=len(self.keys) - 1)
        return np.asarray(
            self.values[places * (self.keys[places] // NEVER == alike) * (alike >= 0)]
        )

    def time_of_latest(self, observations: Array, before: Array) -> Array:
        return np.asarray(self.keys[self._places(observations, before)] % NEVER)

    def _alike(self, observations: Array) -> Array:
        return observations if self.looks is None else self.looks[observations]

    def _places(self, observations: Array, before: Array) -> Array:
        observations = self._alike(observations)
        places = np.searchsorted(self.keys, observations * NEVER + before) - 1
        found = (observations >= 0) & (self.keys[places] // NEVER == observations)
        return np.where(found, places, 0)

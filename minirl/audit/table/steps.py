"""Every observation that the scripted envs showed, and the step that was taken from it."""

from collections.abc import Sequence

import numpy as np

from minirl.audit.recorder.records import Actions, Step
from minirl.audit.table import Array

NEVER = 2**31  # a time after all others


class Steps:
    """Each attribute is [observations + 1]. The last entry is blank, so that -1 can index it."""

    def __init__(self, records: Sequence[tuple[int, Step]], limit: float = 0) -> None:
        """A script that counts its steps to a `limit` takes an earlier cut for a termination."""
        size = len(records) + 1
        self.subsamples = [step.subsample for _, step in records]
        self.env = np.array([*(step.env for _, step in records), -1])
        self.shown_at = np.array([*(time for time, _ in records), NEVER])
        self.stepped_at = np.full(size, NEVER)
        self.next, self.previous = np.full(size, -1), np.full(size, -1)  # within an episode
        self.start = np.full(size, -1)  # after an episode's last step, the next episode's first
        width = max((len(step.action) for _, step in records if step.action is not None), default=1)
        self.action = np.zeros((size, width))
        self.reward = np.zeros(size)
        self.terminated, self.signalled = np.zeros(size, bool), np.zeros(size, bool)
        self.episode = np.arange(size)  # known by its first observation
        self.index = np.zeros(size, int)  # in its episode
        masks = [step.legal for _, step in records]
        self.has_masks = any(mask is not None for mask in masks)
        anything = np.ones(max((len(mask) for mask in masks if mask is not None), default=1), bool)
        self.legal = np.array([anything if mask is None else mask for mask in (*masks, None)])
        latest: dict[int, int] = {}
        for shown, (time, step) in enumerate(records):
            before, latest[step.env] = latest.get(step.env, -1), shown
            if step.action is None:
                self.start[self.previous[before]] = shown
            else:
                self.next[before], self.previous[shown] = shown, before
                self.episode[shown], self.index[shown] = (
                    self.episode[before],
                    self.index[before] + 1,
                )
                self.action[before, : len(step.action)] = step.action
                self.stepped_at[before], self.reward[before] = time, step.reward
                self.terminated[before], self.signalled[before] = step.terminated, step.truncated
        self.start[-1] = -1
        self.terminated |= self.signalled & (self.index + 1 < limit)
        # A script may play on after the env's time limit, and may reset at a limit of its own.
        self.played_on = self.signalled & ~self.terminated & (self.next[self.next] >= 0)
        was_cut = (self.start >= 0) | (self.signalled & ~self.played_on)
        self.truncated = was_cut & ~self.terminated
        self.ended = self.terminated | self.truncated
        self.final = self.ended[self.previous]
        self.real = (self.next >= 0) & ~self.final
        self.following = np.where(self.ended, self.start, self.next)  # the next real step's

    def describe(self, observation: int) -> str:
        count = np.count_nonzero(self.real[:observation] & self.of_env(observation)[:observation])
        return f"step {count + 1} of env {self.env[observation]}"

    def of_env(self, observation: int) -> Array:
        return np.asarray(self.env == self.env[observation])

    def forbidden(self, actions: Actions) -> Array:
        """Whether each step's action was one that its mask forbade."""
        firsts = np.cumsum([0, *actions.sizes[:-1]])
        columns = (self.action - actions.low + firsts).astype(int).clip(0, self.legal.shape[1] - 1)
        return np.asarray(self.real & ~np.take_along_axis(self.legal, columns, 1).all(1))

    def played_beside(self, observations: Array) -> Array:
        """Whether each is a real step of one of those observations' envs, and so of training."""
        return np.asarray(self.real & np.isin(self.env, self.env[observations]))

    def taken_before(self, times: Array, among: Array) -> Array:
        """How many real steps the envs of the observations `among` had taken at each time."""
        counted = self.played_beside(among)
        return np.asarray(np.searchsorted(np.sort(self.stepped_at[counted]), times))

"""A critic's targets and values, as they stood when each update's targets were made.

Most trainers make them once, before a round. Some make them anew for each epoch. A *frame* is the
stretch of updates that share one set.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Roles
from minirl.audit.table.steps import NEVER
from minirl.audit.table.visits import Visits, groups

MAX_EPOCHS = 1024


class Critic:
    def __init__(self, roles: Roles, errors: Errors) -> None:
        self.recording, self.steps = roles.recording, roles.recording.steps
        self.layers, self.errors, self.answers = roles.value_layers, errors, roles.values()
        trained = {
            derivative.output
            for update in self.recording.updates
            for _, derivative in update.derivatives
        }
        self.update_times = np.array([0, *(update.time for update in self.recording.updates)])
        self.values = Lookup(self.answers, 1)
        self.detached = Lookup([a for a in self.answers if a.output.number not in trained], 1)

        named = errors[errors.observation >= 0]
        seen = named[named.weight != 0]
        step = groups(seen.round, seen.observation)
        first = np.unique(step, return_index=True)[1][step]
        repeats = np.abs(seen.target - seen.target[first])[first != np.arange(len(seen))]
        self.targets_move = bool(len(repeats) and np.mean(repeats > 1e-3) > 0.02)
        evaluated = self.detached.time_of_latest(seen.observation, seen.time)
        self.reevaluates = bool((evaluated > seen.round_began).any())

        # One visit of each step in each frame, and one that shows the target if any does.
        keys = self._keys(named)
        order = np.lexsort((named.weight == 0, keys))
        self.keys, chosen = np.unique(keys[order], return_index=True)
        self.frames = self.keys // NEVER
        self.visits = named[order[chosen]]
        self.target = self.visits.target
        self.first_trained = np.full(len(self.steps.env), -1)
        backwards = np.flatnonzero(named.trained)[::-1]  # so that the first round is written last
        self.first_trained[named.observation[backwards]] = named.round[backwards]
        here = self.visits.observation
        self.ends_rollout = self.is_last_of_rollout(here, self.visits) & self.steps.real[here]
        self.ordinary = self.steps.real[here] & ~self.steps.ended[here]
        if (self.ordinary & ~self.ends_rollout).any():  # unless it learns after every step
            self.ordinary &= ~self.ends_rollout

    def is_last_of_rollout(self, observations: Array, at: Visits) -> Array:
        following = self.steps.following[observations]
        not_taken = self.steps.stepped_at[following] > at.round_began
        elsewhere = self.recording.seen_elsewhere[following] & (self.first_trained[following] < 0)
        return np.asarray(not_taken | elsewhere | (self.first_trained[following] > at.round))

    def value_of(self, observations: Array, at: Visits | None = None) -> Array:
        """In the frame of each visit `at`, by default the critic's own. NaN if never computed."""
        at = self.visits if at is None else at
        if not self.targets_move:
            return self.value_before_round(observations, at)
        fresh = self.detached.latest(observations, at.time)[..., 0]
        return np.where(np.isnan(fresh), self.values.latest(observations, at.time)[..., 0], fresh)

    def value_before_round(self, observations: Array, at: Visits) -> Array:
        """One that the first update trains counts only if none was computed for the rollout."""
        last_update = self.update_times[np.searchsorted(self.update_times, at.round_began) - 1]
        is_fresh = self.detached.time_of_latest(observations, at.round_began) > last_update
        lookups = self.detached, self.values
        return np.where(
            is_fresh, *(one.latest(observations, at.round_began)[:, 0] for one in lookups)
        )

    def target_of(self, observations: Array, targets: Array | None = None) -> Array:
        """In the frame of each of the critic's visits. `targets` replaces those that were read."""
        keys = self.frames * NEVER + observations
        return self._find(keys, self.target if targets is None else targets)

    def target_at(self, visits: Visits, targets: Array | None = None) -> Array:
        """For the visits of another head."""
        return self._find(self._keys(visits), self.target if targets is None else targets)

    def _keys(self, visits: Visits) -> Array:
        epoch = visits.earlier_in_round() if self.targets_move else 0
        return np.asarray((visits.round * MAX_EPOCHS + epoch) * NEVER + visits.observation)

    def _find(self, keys: Array, targets: Array) -> Array:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, targets[places], np.nan)


class UpdateCritic(Critic):
    """One whose every update makes its own targets from a batch of fragments, as V-trace does."""

    def __init__(self, roles: Roles, errors: Errors, values: Sequence[Answer]) -> None:
        """`values` are the answers that the targets are taken to be made from."""
        self.source = Lookup(values, 1)
        trained = errors[errors.trained]
        goes_on = errors.trained[successors := errors.successors(roles.recording.steps)]
        if (successors >= 0).any():  # a step's successor may be in the batch, in another fragment
            self.continued = self._keys(errors[(successors >= 0) & goes_on])
        else:
            following = replace(
                trained, observation=roles.recording.steps.previous[trained.observation]
            )
            self.continued = self._keys(following)
        super().__init__(roles, trained)
        self.answers, self.targets_move, self.reevaluates = list(values), True, True

    def is_last_of_rollout(self, observations: Array, at: Visits) -> Array:
        return ~np.isin(at.time * NEVER + observations, self.continued)

    def cut(self, rows: Array) -> None:
        """Those visits end their fragments, though the next row of the batch goes on from them."""
        self.ends_rollout |= rows
        self.ordinary &= ~rows

    def value_of(self, observations: Array, at: Visits | None = None) -> Array:
        return self.source.latest(observations, (self.visits if at is None else at).time)[..., 0]

    def _keys(self, visits: Visits) -> Array:
        return np.asarray(visits.time * NEVER + visits.observation)

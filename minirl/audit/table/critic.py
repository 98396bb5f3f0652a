"""A critic's targets and values, as they stood when each update's targets were made.

Most trainers make them once, before a round. Some make them anew for each epoch. A *frame* is the
stretch of updates that share one set.
"""

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Lookup
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Roles
from minirl.audit.table.steps import NEVER
from minirl.audit.table.visits import Visits, groups

MAX_EPOCHS = 1024


class Critic:
    def __init__(self, roles: Roles, errors: Errors) -> None:
        self.recording, self.steps = roles.recording, roles.recording.steps
        self.errors, self.answers = errors, roles.values()
        trained = {answer.output.number for answer in roles.trained}
        copy = roles.copy_among(self.answers)
        sources = {
            "latest": self.answers,
            "detached": [a for a in self.answers if a.output.number not in trained],
            "learner": [a for a in self.answers if a.output.layers == roles.value_layers],
            "actor": [a for a in self.answers if a.remote],
            "target": [a for a in self.answers if a.output.layers == copy],
        }
        sources["learner"] = [answer for answer in sources["learner"] if not answer.remote]
        self.lookups = {name: Lookup(some, roles.width) for name, some in sources.items()}

        named = errors[errors.observation >= 0]
        seen = named[named.weight != 0]
        step = groups(seen.round, seen.observation)
        first = np.unique(step, return_index=True)[1][step]
        repeats = np.abs(seen.target - seen.target[first])[first != np.arange(len(seen))]
        self.targets_move = bool(len(repeats) and np.mean(repeats > 1e-3) > 0.02)
        evaluated = self.lookups["detached"].time_of_latest(seen.observation, seen.time)
        self.reevaluates = bool((evaluated > seen.round_began).any())

        # One visit of each step in each frame, and one that shows the target if any does.
        keys = self.frames(named) * NEVER + named.observation
        order = np.lexsort((named.weight == 0, keys))
        self.keys, chosen = np.unique(keys[order], return_index=True)
        self.targets = named.target[order[chosen]]
        self.first_trained = np.full(len(self.steps.env), -1)
        backwards = np.flatnonzero(named.trained)[::-1]  # so that the first round is written last
        self.first_trained[named.observation[backwards]] = named.round[backwards]

    def frames(self, visits: Visits) -> Array:
        return np.asarray(visits.round * MAX_EPOCHS + visits.epoch * self.targets_move)

    def is_last_of_rollout(self, observations: Array, at: Visits) -> Array:
        following = self.steps.following[observations]
        not_taken = self.steps.stepped_at[following] > at.round_began
        elsewhere = self.recording.seen_elsewhere[following] & (self.first_trained[following] < 0)
        return np.asarray(not_taken | elsewhere | (self.first_trained[following] > at.round))

    def value_of(self, observations: Array, at: Visits) -> Array:
        """[N] -> [N, width], in the frame of each visit `at`. NaN if it was never computed."""
        if not self.targets_move:
            return self.value_before_round(observations, at)
        fresh, latest = (
            self.lookups[n].latest(observations, at.time) for n in ("detached", "latest")
        )
        return np.where(np.isnan(fresh), latest, fresh)

    def value_before_round(self, observations: Array, at: Visits) -> Array:
        """One that the first update trains counts only if none was computed for the rollout."""
        times, lookups = np.append(0, self.recording.update_times), self.lookups
        last_update = times[np.searchsorted(times, at.round_began) - 1]
        is_fresh = lookups["detached"].time_of_latest(observations, at.round_began) > last_update
        values = (lookups[n].latest(observations, at.round_began) for n in ("detached", "latest"))
        return np.where(is_fresh[:, None], *values)

    def value_when_played(self, observations: Array) -> Array:
        next_step = self.steps.stepped_at[self.steps.following[observations]]
        return self.lookups["latest"].latest(observations, next_step)

    def target_of(self, observations: Array, at: Visits) -> Array:
        """As it was read in the frame of each visit `at`. NaN where it was hidden."""
        keys = self.frames(at) * NEVER + observations
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.targets[places], np.nan)


class UpdateCritic(Critic):
    """One whose every update makes its own targets from a batch of fragments, as V-trace does."""

    def __init__(self, roles: Roles, errors: Errors) -> None:
        steps, trained = roles.recording.steps, errors[errors.trained]
        successors = errors.successors(steps)
        is_final = (successors >= 0) & steps.final[errors.observation[successors]]
        successors = np.where(is_final, successors[successors], successors)  # past a row of its own
        # A step's successor may be in the batch, in another fragment. So the batch's order decides,
        # unless it has none or too few of its rows are named to show it.
        ordered = errors[(successors >= 0) & errors.trained[successors]]
        loose = trained[~np.isin(trained.time, errors.time[successors >= 0])]
        self.continued = np.append(
            ordered.time * NEVER + ordered.observation,
            loose.time * NEVER + steps.previous[loose.observation],
        )
        super().__init__(roles, trained)
        self.targets_move = self.reevaluates = True

    def frames(self, visits: Visits) -> Array:
        return visits.time

    def is_last_of_rollout(self, observations: Array, at: Visits) -> Array:
        return ~np.isin(at.time * NEVER + observations, self.continued)

    def value_of(self, observations: Array, at: Visits) -> Array:
        return self.lookups["learner"].latest(observations, at.time)

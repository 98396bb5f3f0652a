"""The steps that a DQN's updates drew, and what its two networks said of any observation then."""

import copy
from typing import NamedTuple, Self

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Lookup
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Roles


class QValues(NamedTuple):
    online: Array  # [visits, actions]
    target: Array  # [visits, actions]
    own_action: Array  # [visits], of the step that is trained
    next_action: Array  # [visits], which was played from the observation
    legal: Array  # [visits, actions]: the mask that the bootstrap is taken to use
    own_legal: Array  # [visits, actions], of the step that is trained


class Replayed:
    def __init__(self, roles: Roles, errors: Errors) -> None:
        self.recording, self.steps = roles.recording, roles.recording.steps
        self.layers, width = roles.value_layers, roles.recording.actions.sizes[0]
        kept = errors.trained & self.steps.real[errors.observation]
        if not errors.real[kept].all():  # with dropout or noise, real answers differ at each call
            kept &= ~errors.real
        self.visits = errors[kept]
        # What one draw from the buffer gave: a step, or with a memory a sequence of them.
        in_sequences = self.recording.world.has_memory
        self.draw = (errors.sequences(self.steps) if in_sequences else np.arange(len(errors)))[kept]
        self.answers = roles.values()
        self.target_layers = roles.copy_among([a for a in self.answers if a.time > errors.time[0]])
        self.online, self.target = (
            Lookup([answer for answer in self.answers if answer.output.layers == layers], width)
            for layers in (self.layers, self.target_layers)
        )
        own = [a for a in self.answers if a.remote or a.output.layers != self.target_layers]
        self.acting_answers = self.recording.acting(own)
        self.acting = Lookup(self.acting_answers, width)
        self.legal = np.broadcast_to(self.steps.legal, (len(self.steps.legal), width))
        self.action = (self.steps.action[:, 0] - self.recording.actions.low[0]).astype(int)

    def __getitem__(self, rows: Array) -> Self:
        some = copy.copy(self)
        some.visits = self.visits[rows]
        return some

    def at(self, observations: Array) -> QValues:
        """One observation for each visit."""
        time = self.visits.time
        both = self.online.latest(observations, time), self.target.latest(observations, time)
        own = self.visits.observation
        actions = self.action[own], self.action[observations]
        return QValues(*both, *actions, self.legal[observations], self.legal[own])

    def window(self, n: int) -> tuple[Array, Array]:
        """Each visit's observation and the n after it, [visits, n + 1], and whether none ends.

        -1 stands past the end of the episode, and for what had not happened yet.
        """
        steps, window = self.steps, [self.visits.observation]
        for _ in range(n):
            goes_on = steps.real[window[-1]] & (steps.stepped_at[window[-1]] < self.visits.time)
            window.append(np.where(goes_on, steps.next[window[-1]], -1))
        return np.stack(window, 1), (window[-1] >= 0) & ~steps.final[window[-1]]

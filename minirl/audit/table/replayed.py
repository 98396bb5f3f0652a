"""The steps that Q-learning's updates drew, and what its networks said of any observation then."""

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.errors import Errors
from minirl.audit.table.roles import Network, Roles


class Replayed:
    def __init__(self, roles: Roles, errors: Errors) -> None:
        self.roles, self.recording, self.steps = roles, roles.recording, roles.recording.steps
        kept = errors.trained & self.steps.real[errors.observation]
        if not errors.real[kept].all():  # with dropout or noise, real answers differ at each call
            kept &= ~errors.real
        self.visits, self.layers = errors[kept], roles.value_layers
        # What one draw from the buffer gave: a step, or with a memory a sequence of them.
        in_sequences = self.recording.world.has_memory
        self.draw = (errors.sequences(self.steps) if in_sequences else np.arange(len(errors)))[kept]
        self.answers = roles.values()
        copies = roles.copies_among([a for a in self.answers if a.time > errors.time[0]])
        self.copies = sorted(copies, key=min) if roles.has_twins else copies[:1]
        # A critic that reads an action is asked for the value of the policy's.
        asked = [a for a in self.answers if a.output.source or not roles.critiques]
        self.lookups = {
            name: [Lookup([a for a in asked if a.output.layers == n], roles.width) for n in some]
            for name, some in dict(online=roles.critics, target=self.copies or [Network()]).items()
        }
        own = [a for a in self.answers if a.remote or a.output.layers not in self.copies]
        self.acting_answers = self.recording.acting(own)
        choices = max(roles.choices, 1)
        self.acting = Lookup(list(map(self._ranked, self.acting_answers)), choices)
        self.legal = np.broadcast_to(self.steps.legal, (len(self.steps.legal), choices))
        self.action = (self.steps.action[:, 0] - self.recording.actions.low[0]).astype(int)

    def values(self, network: str, *where: Array) -> Array:
        """[N, twins, width]. `where` is for `Lookup.latest`."""
        return np.stack([one.latest(*where) for one in self.lookups[network]], 1)

    def _ranked(self, answer: Answer) -> Answer:
        """One number for each action, in the order of their mean returns."""
        atoms = self.roles.by_action(answer.output.values)
        if self.roles.is_categorical:
            chances = np.exp(atoms - atoms.max(2, keepdims=True))
            atoms = chances / chances.sum(2, keepdims=True) * np.arange(atoms.shape[2])
        return answer.with_values(atoms.mean(2))

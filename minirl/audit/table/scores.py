"""The visits of a policy, with its parameters and the loss's derivatives at them.

A policy's *parameters* are all of its logits side by side, or a Gaussian's means and deviations.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minirl.audit.recorder.records import Slope
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.recording import Update
from minirl.audit.table.roles import Roles
from minirl.audit.table.visits import Visits


@dataclass(frozen=True)
class Scores(Visits):
    parameters: Array  # [visits, width]
    probes: Array  # [visits, 2, width]; 0 for deviations that come from no head
    derivatives: Array  # [visits, 3, width]: the gradient, and its bend along each probe

    @property
    def trained(self) -> Array:
        return np.asarray(self.derivatives[:, 0].any(1))


class Policy:
    """What the policy answered, and when."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self.recording = roles, roles.recording
        actions = self.recording.actions
        self.is_gaussian, self.dimensions = not actions.sizes, len(actions.low)
        self.width = sum(actions.sizes) or self.dimensions
        deviations = [answer for answer in roles.policies if answer.output.stage == "std"]
        centres = [answer for answer in roles.policies if answer.output.stage != "std"]
        draws = [a for a in self.recording.answers.values() if a.output.stage == "draw"]
        self.centres = Lookup(list(_joined(centres, self.width)), self.width)
        self.deviations, self.draws = Lookup(deviations, self.width), Lookup(draws, self.width)
        self.layers = frozenset().union(*(layers for layers, _ in roles.policy_kinds))
        self.bare = self._bare_deviation()

    def parameters(self, observations: Array, before: Array) -> Array:
        centres = self.centres.latest(observations, before)
        if not self.is_gaussian:
            return centres
        return np.concatenate([centres, self._deviations(observations, before)], 1)

    def scores(self) -> Scores | None:
        """None if the policy's outputs are not those of a distribution over the env's actions."""
        parts = [part for update in self.recording.updates for part in self._visits(update)]
        return Scores.of(parts) if parts else None

    def _visits(self, update: Update) -> Iterator[tuple[Update, Answer, list[Array]]]:
        by_rows: dict[bytes, list[tuple[Answer, Slope]]] = defaultdict(list)
        for answer, slope in update.slopes:
            if answer.kind in self.roles.policy_kinds:
                by_rows[answer.output.rows.tobytes()].append((answer, slope))
        for parts in by_rows.values():
            answer = parts[0][0]
            values = np.concatenate([part.output.values for part, _ in parts], 1).astype(float)
            probes = np.concatenate([slope.probes for _, slope in parts], 2)
            derivatives = np.concatenate([[s.gradient, *s.bends] for _, s in parts], 2)
            if self.is_gaussian and values.shape[1] == self.width:
                values = np.c_[values, self._deviations(answer.observations, np.array(update.time))]
                padding = (0, 0), (0, 0), (0, self.width)
                probes, derivatives = np.pad(probes, padding), np.pad(derivatives, padding)
            if values.shape[1] == self.width * (1 + self.is_gaussian):
                yield update, answer, [values, probes.swapaxes(0, 1), derivatives.swapaxes(0, 1)]

    def _bare_deviation(self) -> list[tuple[int, Array, Array]]:
        """At each update, the time, value and gradient of the parameter that is in no layer."""
        return [
            (update.time, *bare)
            for update in self.recording.updates
            for bare in update.backward.bare.values()
            if len(update.backward.bare) == 1 and len(bare[0]) in (1, self.width)
        ]

    def _deviations(self, observations: Array, before: Array) -> Array:
        if len(self.deviations.keys) > 1 or not self.bare:
            return self.deviations.latest(observations, before)
        # Without torch's Normal, the bare parameter is taken for a logarithm. A fit tests that.
        times, logarithms, _ = map(np.array, zip(*self.bare, strict=True))
        update = np.searchsorted(times, before).clip(max=len(times) - 1)
        return np.asarray(np.exp(logarithms[update]) * np.ones((len(observations), self.width)))


def _joined(answers: list[Answer], width: int) -> Iterator[Answer]:
    """Puts the logits of a MultiDiscrete action's parts side by side."""
    parts: list[Answer] = []
    for answer in answers:
        if parts and parts[0].output.rows.tobytes() != answer.output.rows.tobytes():
            parts = []
        parts.append(answer)
        if sum(part.width for part in parts) >= width:
            values = np.concatenate([part.output.values for part in parts], 1)
            yield answer._replace(output=answer.output._replace(values=values))
            parts = []

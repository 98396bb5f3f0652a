"""The actions that a policy proposed to critics which read one, and what they made of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.roles import Network
from minirl.audit.table.scores import Policy


class Proposal(NamedTuple):
    """Each is [N, dimensions], or else as stated. NaN is for what there was not."""

    action: Array  # as the critic read it
    slope: Array  # of the critic's value by that
    draw: Array  # a Gaussian's, before tanh
    squashed: Array  # the action in the policy's own units: tanh(draw), or a deterministic output
    observation: Array  # [N, 1], that the policy was shown
    parameters: Array  # [N, width], of the policy


class Proposals:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.recording = policy, policy.recording
        self.dimensions = len(self.recording.actions.low)
        self.answers = [a.with_values(np.hstack(self.behind(a))) for a in policy.roles.critiques]
        self.lookups: dict[Network, Lookup] = {}

    @cached_property
    def climbed(self) -> list[Answer]:
        """The trained critics' answers to the policy's actions."""
        roles = self.policy.roles
        return [a for a in roles.critiques if a.output.source and a.output.layers in roles.critics]

    @cached_property
    def line(self) -> Array:
        """[2, dimensions]: action = line[0] * squashed + line[1], short of any clip. Or NaN."""
        line, seen = np.full((2, self.dimensions), np.nan), self.of(self.climbed or self.answers)
        for column, (x, y) in enumerate(zip(seen.squashed.T, seen.action.T, strict=True)):
            rows = (y > y.min()) & (y < y.max()) & ~np.isnan(x)
            found = np.linalg.lstsq(np.c_[x, np.ones(len(x))][rows], y[rows], rcond=None)[0]
            if rows.any() and np.abs(np.polyval(found, x) - y)[rows].max() < 1e-4 * np.ptp(y):
                line[:, column] = found
        return line

    @cached_property
    def stored(self) -> Lookup:
        """The actions that came from the buffer, in the policy's own units."""
        (scale, shift), critiques = self.line, self.policy.roles.critiques
        stored = (answer for answer in critiques if not answer.output.source)
        in_own_units = [a.with_values((a.output.action - shift) / scale) for a in stored]
        return Lookup(in_own_units, self.dimensions)

    def latest(self, critic: Network, observations: Array, before: Array, place: Array) -> Proposal:
        if critic not in self.lookups:
            own = [a for a in self.answers if a.output.layers == critic and a.output.source]
            self.lookups[critic] = Lookup(own, 4 * self.dimensions + 1 + self.policy.width)
        values = self.lookups[critic].latest(observations, before, place)
        return Proposal(*np.split(values, np.cumsum([*[self.dimensions] * 4, 1]), 1))

    def of(self, answers: list[Answer]) -> Proposal:
        return Proposal(*map(np.concatenate, zip(*map(self.behind, answers), strict=True)))

    def behind(self, critique: Answer) -> Proposal:
        action, slope = critique.output.action, critique.output.slope
        assert action is not None
        nothing, sources = np.full(action.shape, np.nan), list(self.sources(critique))
        draw = next((a.output.values for a in sources if a.output.stage == "draw"), nothing)
        made = next((a for a in sources if a.output.path == self.policy.paths[0]), None)
        slope = nothing if slope is None else slope
        if made is None:
            parameters = np.full((len(action), self.policy.width), np.nan)
            return Proposal(action, slope, nothing, nothing, nothing[:, :1], parameters)
        parameters = self.policy.parameters(made)
        squashed = np.tanh(draw) if self.policy.family else parameters
        return Proposal(action, slope, draw, squashed, made.observations[:, None], parameters)

    def sources(self, critique: Answer) -> Iterator[Answer]:
        source = self.recording.answers.get(critique.output.source)
        if source and len(source.observations) == len(critique.observations):
            yield source
            yield from self.recording.ancestors(source)

"""The visits of a policy, with its parameters and the loss's derivatives at them.

A policy's *parameters* are all of its logits side by side, or a Gaussian's means and deviations.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minirl.audit.recorder.records import HIDDEN, Derivative
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.recording import Update
from minirl.audit.table.roles import Roles
from minirl.audit.table.visits import Visits

FLOOR = 10 * HIDDEN  # every masked logit is given this value, where a script may have -inf


@dataclass(frozen=True)
class Scores(Visits):
    parameters: Array  # [visits, width]
    perturbations: Array  # [visits, 2, width]; 0 for deviations that come from no head
    derivatives: (
        Array  # [visits, 3, width]: the gradient, and its curvature along each perturbation
    )

    @property
    def trained(self) -> Array:
        return np.asarray(self.derivatives[:, 0].any(1))


class Policy:
    """What the policy answered, and when. Its `acting`, `online` and `target` forms may differ."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self.recording, self.steps = roles, roles.recording, roles.recording.steps
        actions = self.recording.actions
        self.is_gaussian, self.dimensions = not actions.sizes, len(actions.low)
        self.width = sum(actions.sizes) or self.dimensions
        self.layers = frozenset().union(*(layers for layers, _ in roles.policy_kinds))
        self.trained_layers = self.layers & {n for a in roles.trained for n in a.output.layers}
        self.target_layers = roles.copy_among(roles.policies)
        self.bare = self._bare_deviation()
        self.deviations = self._deviations_by_version()

        whole = list(self._whole(roles.policies))
        self.shows_masks = bool(actions.sizes) and any(
            a.output.values.min() < HIDDEN for a in whole
        )
        self.acting_answers = self.recording.acting(whole)
        online = [a for a in whole if not self.trained_layers.isdisjoint(a.output.layers)]
        target = [answer for answer in whole if answer.output.layers == self.target_layers]
        self.acting, self.online, self.target = (
            Lookup(answers, self.width * (1 + self.is_gaussian))
            for answers in (self.acting_answers, online, target)
        )
        draws = [a for a in self.recording.answers.values() if a.output.stage == "draw"]
        self.draws = Lookup(draws, self.width)
        # A script may mask the probabilities, or only the draw. Then its actions show that it does.
        obeys = (
            self.steps.has_masks and not self.steps.forbidden(actions)[self.recording.playing].any()
        )
        acts_on_logits = any(
            (a.output.values[self.steps.stepped_at[a.observations] > a.time] < HIDDEN).any()
            for a in (self.acting_answers if self.shows_masks else ())
        )
        self.masks_later = obeys and not acts_on_logits

    def acted(self, observations: Array) -> Array:
        """The parameters that each step's action was drawn with."""
        return self.masked(self.acting, observations, self.steps.stepped_at[observations])

    def masked(self, lookup: Lookup, observations: Array, before: Array) -> Array:
        parameters = lookup.latest(observations, before)
        if self.masks_later:
            return np.where(self.steps.legal[observations], parameters, FLOOR)
        return parameters

    def scores(self) -> Scores | None:
        """None if the policy's outputs are not those of a distribution over the env's actions."""
        parts = [part for update in self.recording.updates for part in self._visits(update)]
        if not parts:
            return None
        scores = Scores.of(parts)
        if self.masks_later and not self.shows_masks:  # a masked action has no derivatives
            sizes = np.abs(scores.derivatives).max(1)
            live = sizes > 1e-5 * sizes.max(1, keepdims=True)
            legal = self.steps.legal[scores.observation]
            scores.parameters[~legal & (~live | (legal.sum(1, keepdims=True) < 2))] = FLOOR
        return scores

    def _visits(self, update: Update) -> Iterator[tuple[Update, Answer, list[Array]]]:
        by_rows: dict[bytes, list[tuple[Answer, Derivative]]] = defaultdict(list)
        for answer, derivative in update.derivatives:
            if answer.kind in self.roles.policy_kinds:
                by_rows[answer.output.rows.tobytes()].append((answer, derivative))
        for parts in by_rows.values():
            answer = parts[0][0]
            values = np.concatenate([part.output.values for part, _ in parts], 1).astype(float)
            values = values.clip(min=FLOOR)
            perturbations = np.concatenate([derivative.perturbations for _, derivative in parts], 2)
            derivatives = np.concatenate([[s.gradient, *s.curvatures] for _, s in parts], 2)
            if self.is_gaussian and values.shape[1] == self.width:
                values = np.c_[values, self._deviation(answer)]
                padding = (0, 0), (0, 0), (0, self.width)
                perturbations, derivatives = (
                    np.pad(perturbations, padding),
                    np.pad(derivatives, padding),
                )
            if values.shape[1] == self.width * (1 + self.is_gaussian):
                yield (
                    update,
                    answer,
                    [values, perturbations.swapaxes(0, 1), derivatives.swapaxes(0, 1)],
                )

    def _bare_deviation(self) -> list[tuple[int, Array, Array]]:
        """At each update, the time, value and gradient of the parameter that is in no layer."""
        return [
            (update.time, *bare)
            for update in self.recording.updates
            for bare in update.backward.bare.values()
            if len(update.backward.bare) == 1 and len(bare[0]) in (1, self.width)
        ]

    def _deviations_by_version(self) -> dict[int, Array]:
        """Without torch's Normal, the bare parameter is taken for a logarithm. A fit tests that."""
        logarithms = {time: value for time, value, _ in self.bare}
        return {
            answer.output.version: np.exp(logarithms[update.time])
            for update in self.recording.updates
            for answer, _ in update.derivatives
            if update.time in logarithms and answer.kind in self.roles.policy_kinds
        }

    def _deviation(self, mean: Answer) -> Array:
        """Torch's Normal has it recorded right after the mean."""
        std = self.recording.answers.get(mean.output.number + 1)
        if std is not None and std.output.stage == "std":
            return std.output.values
        return self.deviations.get(mean.output.version, np.nan) * np.ones_like(mean.output.values)

    def _whole(self, answers: list[Answer]) -> Iterator[Answer]:
        """Puts a Gaussian's two halves, or the parts of a MultiDiscrete action, side by side."""
        if self.is_gaussian:
            means = (answer for answer in answers if answer.output.stage != "std")
            yield from (a.with_values(np.c_[a.output.values, self._deviation(a)]) for a in means)
            return
        by_process: dict[int, list[Answer]] = defaultdict(list)
        for answer in answers:
            parts = by_process[answer.process]
            if parts and parts[0].output.rows.tobytes() != answer.output.rows.tobytes():
                parts.clear()
            parts.append(answer)
            if sum(part.width for part in parts) >= self.width:
                logits = np.concatenate([part.output.values for part in parts], 1)
                yield answer.with_values(logits.clip(min=FLOOR))
                parts.clear()

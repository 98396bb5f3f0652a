"""The visits of a policy, with its parameters and the loss's gradient at them.

A policy's *parameters* lie side by side: all of its logits, or a Gaussian's means and deviations,
or whatever another distribution is given. A deterministic policy's are its action.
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
    outputs: Array  # [visits, width], the parameters
    gradients: Array  # [visits, width]; NaN for a parameter that comes from no head

    @property
    def trained(self) -> Array:
        return np.asarray(np.nan_to_num(self.gradients).any(1))


class Policy:
    """What the policy answered, and when. Its `acting`, `online` and `target` forms may differ."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self.recording, self.steps = roles, roles.recording, roles.recording.steps
        actions, first = self.recording.actions, roles.policies[0].output
        # The name of its class in torch.distributions, and the path of each of its arguments.
        self.family, self.paths = "Normal", [first.path, "std"]
        if first.stage == "logits":
            self.family = "Categorical"
        elif first.stage == "parameter":
            self.family = first.path.partition(".")[0]
            self.paths = list(dict.fromkeys(answer.output.path for answer in roles.policies))
        elif roles.critiques and first.stage != "mean":
            self.family, self.paths = "", [first.path]
        self.is_categorical = self.family == "Categorical"
        self.width = roles.choices if self.is_categorical else len(actions.low) * len(self.paths)
        self.layers = frozenset().union(*(layers for layers, _ in roles.policy_kinds))
        in_losses = self.layers & {n for a in roles.trained for n in a.output.layers}
        stepped = in_losses & self.recording.applied if roles.critiques else None
        self.trained_layers = stepped or in_losses
        self.attached = in_losses - self.trained_layers
        self.target_layers = roles.copy_among(roles.policies)
        self.bare = self._bare_deviation()
        self.deviations = self._deviations_by_version()

        whole = list(self._whole(roles.policies))
        self.shows_masks = self.is_categorical and any(
            a.output.values.min() < HIDDEN for a in whole
        )
        self.acting_answers = self.recording.acting(whole)
        online = [a for a in whole if not self.trained_layers.isdisjoint(a.output.layers)]
        target = [answer for answer in whole if answer.output.layers == self.target_layers]
        self.acting, self.online, self.target = (
            Lookup(answers, self.width) for answers in (self.acting_answers, online, target)
        )
        self.draws = Lookup(
            [a for a in roles.answers if a.output.stage == "draw"], len(actions.low)
        )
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

    def drawn(self, observations: Array) -> Array:
        """The actions, before any clipping or squashing on their way to the env."""
        actions = self.recording.actions
        received = self.steps.action[observations] - (actions.low if actions.sizes else 0)
        draws = self.draws.latest(observations, self.steps.stepped_at[observations])
        return np.where(np.isnan(draws) | self.is_categorical, received, draws)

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
        if self.masks_later and not self.shows_masks:  # a masked action has no gradient
            sizes, legal = np.abs(scores.gradients), self.steps.legal[scores.observation]
            live = sizes > 1e-5 * sizes.max(1, keepdims=True)
            scores.outputs[~legal & (~live | (legal.sum(1, keepdims=True) < 2))] = FLOOR
        return scores

    def parts(self, part: Answer) -> list[Answer | None]:
        """A distribution's arguments are recorded one after another."""
        first = part.output.number - self.paths.index(part.output.path)
        found = (self.recording.answers.get(first + index) for index in range(len(self.paths)))
        pairs = zip(found, self.paths, strict=True)
        return [one if one and one.output.path == path else None for one, path in pairs]

    def parameters(self, part: Answer) -> Array:
        own = part.output.values
        missing = np.full_like(own, 1) * self.deviations.get(part.output.version, np.nan)
        return np.hstack([one.output.values if one else missing for one in self.parts(part)])

    def _visits(self, update: Update) -> Iterator[tuple[Update, Answer, list[Array]]]:
        by_rows: dict[bytes, list[tuple[Answer, Derivative]]] = defaultdict(list)
        for answer, derivative in update.derivatives:
            # A target actor may be left in the critic's graph, where no optimizer steps it.
            if answer.kind in self.roles.policy_kinds and self.attached.isdisjoint(answer.kind[0]):
                by_rows[answer.output.rows.tobytes()].append((answer, derivative))
        for parts in by_rows.values():
            answer, gradients = parts[0][0], [derivative.gradient for _, derivative in parts]
            values = np.hstack([part.output.values for part, _ in parts]).clip(min=FLOOR)
            if not self.is_categorical and answer.output.path in self.paths:
                by_path = {part.output.path: derivative.gradient for part, derivative in parts}
                values, zeros = self.parameters(answer), np.zeros_like(gradients[0])
                gradients = [
                    by_path.get(path, zeros if one and one.output.parents else zeros * np.nan)
                    for one, path in zip(self.parts(answer), self.paths, strict=True)
                ]
            if values.shape[1] == self.width:
                yield update, answer, [values.astype(float), np.hstack(gradients).astype(float)]

    def _bare_deviation(self) -> list[tuple[int, Array, Array]]:
        """At each update, the time, value and gradient of the parameter that is in no layer."""
        return [
            (update.time, *bare)
            for update in self.recording.updates
            for bare in update.backward.bare.values()
            if len(update.backward.bare) == 1 and len(bare[0]) in (1, self.width // 2)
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

    def _whole(self, answers: list[Answer]) -> Iterator[Answer]:
        """Puts a distribution's arguments, or the parts of a MultiDiscrete action, side by side."""
        if not self.is_categorical:
            firsts = (answer for answer in answers if answer.output.path == self.paths[0])
            yield from (answer.with_values(self.parameters(answer)) for answer in firsts)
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

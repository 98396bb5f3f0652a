"""The visits of a value head or a Q head, with the target that each was pulled towards.

A loss of weight/2 * (value - target)^2 has the second derivative `weight`, and the gradient
weight * (value - target). So the two derivatives give the target.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minirl.audit.recorder.records import Derivative
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.roles import Roles
from minirl.audit.table.visits import Visits


@dataclass(frozen=True)
class Errors(Visits):
    twin: Array  # which critic's
    column: Array  # the one with the largest gradient: for Q-values, the action that is scored
    columns: Array  # how many have a gradient
    outputs: Array  # [visits, atoms], in that column. Only a distribution has several atoms.
    gradients: Array  # [visits, atoms]
    weight: Array  # 0 where a Huber loss or a clip hides the target
    tangled: Array  # whether this gradient changes with another row's value

    @property
    def value(self) -> Array:
        return self.outputs[:, 0]

    @property
    def gradient(self) -> Array:
        return self.gradients[:, 0]

    @property
    def target(self) -> Array:
        """NaN where it is hidden."""
        return np.asarray(self.value - self.gradient / np.where(self.weight, self.weight, np.nan))

    @property
    def trained(self) -> Array:
        return np.asarray(self.gradients.any(1) | (self.weight != 0))


def read_errors(roles: Roles) -> Errors:
    return Errors.of(
        [
            (update, answer, _columns(roles, answer, derivative))
            for update in roles.recording.updates
            for answer, derivative in update.derivatives
            if roles.value and answer.output.path == roles.value.output.path
            if answer.output.layers in roles.critics and not answer.output.source
            if answer.output.action is not None or not roles.critiques
        ]
    )


def _columns(roles: Roles, answer: Answer, derivative: Derivative) -> tuple[Any, ...]:
    gradients = roles.by_action(derivative.gradient.astype(float))
    sizes = np.abs(gradients).max(2)
    chosen = np.arange(len(sizes)), sizes.argmax(1)
    columns = (sizes > 1e-4 * sizes.max(1, keepdims=True)).sum(1)
    weight, tangled = np.zeros(len(sizes)), np.zeros(len(sizes), bool)
    if gradients.shape[2] == 1:
        # Both perturbations show the same weight, unless another row's perturbation leaks in.
        curvatures = derivative.curvatures.astype(float)
        first, second = np.nan_to_num(curvatures / derivative.perturbations)
        tangled = np.abs(first - second).max(1) > 1e-3 * np.abs(first).max()
        weight = (first + second)[chosen] / 2
    outputs = roles.by_action(answer.output.values.astype(float))
    twin = roles.critics.index(answer.output.layers)
    return twin, chosen[1], columns, outputs[chosen], gradients[chosen], weight, tangled

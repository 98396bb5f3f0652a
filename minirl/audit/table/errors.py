"""The visits of a value head or a Q head, with the target that each was pulled towards.

A loss of weight/2 * (value - target)^2 has the second derivative `weight`, and the gradient
weight * (value - target). So the two derivatives give the target.
"""

from dataclasses import dataclass

import numpy as np

from minirl.audit.recorder.records import Derivative
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.roles import Roles
from minirl.audit.table.visits import Visits


@dataclass(frozen=True)
class Errors(Visits):
    column: Array  # the one with the largest gradient: for Q-values, the action that is scored
    columns: Array  # how many have a gradient
    value: Array
    gradient: Array
    weight: Array  # 0 where a Huber loss or a clip hides the target
    tangled: Array  # whether this gradient changes with another row's value

    @property
    def target(self) -> Array:
        """NaN where it is hidden."""
        return np.asarray(self.value - self.gradient / np.where(self.weight, self.weight, np.nan))

    @property
    def trained(self) -> Array:
        return np.asarray((self.gradient != 0) | (self.weight != 0))


def read_errors(roles: Roles) -> Errors:
    return Errors.of(
        [
            (update, answer, _columns(answer, derivative))
            for update in roles.recording.updates
            for answer, derivative in update.derivatives
            if roles.value and answer.kind == roles.value.kind
        ]
    )


def _columns(answer: Answer, derivative: Derivative) -> tuple[Array, ...]:
    sizes = np.abs(derivative.gradient)
    chosen = np.arange(len(sizes)), sizes.argmax(1)
    # Both perturbations show the same weight, unless another row's perturbation leaks in.
    first, second = np.nan_to_num(derivative.curvatures.astype(float) / derivative.perturbations)
    tangled = np.abs(first - second).max(1) > 1e-3 * np.abs(first).max()
    columns = (sizes > 1e-4 * sizes.max(1, keepdims=True)).sum(1)
    value, gradient = answer.output.values[chosen], derivative.gradient[chosen]
    weight = (first + second)[chosen] / 2
    return chosen[1], columns, value.astype(float), gradient.astype(float), weight, tangled

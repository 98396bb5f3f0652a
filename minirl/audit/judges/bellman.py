"""Finds the settings that a DQN's ordinary targets follow: n, gamma, the bootstrap, rescaling."""

from itertools import product
from typing import NamedTuple

import numpy as np

from minirl.audit.judges.bootstraps import BOOTSTRAPS, MASKS, NEXT_MASK, PLAIN
from minirl.audit.judges.fitting import PRECISION, consensus, rounded, share
from minirl.audit.judges.rewards import Rewards, read_rewards
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed

MAX_N, SEARCHED_ROWS = 10, 500


class Rescaling(NamedTuple):
    """R2D2's target is h(r + gamma h^-1(Q)), where h grows like a square root."""

    outer: bool = False
    inner: bool = False
    epsilon: float = 1e-3

    def inverse(self, y: Array) -> Array:
        a = np.abs(y) + 1 + self.epsilon
        return np.asarray(np.sign(y) * ((2 * a / (1 + np.sqrt(1 + 4 * self.epsilon * a))) ** 2 - 1))

    @property
    def precision(self) -> float:
        return 1e-3 if self.outer or self.inner else PRECISION  # the usual h^-1 cancels in float32


RESCALINGS = [
    Rescaling(),
    *(Rescaling(True, True, epsilon) for epsilon in (1e-3, 1e-2)),
    Rescaling(outer=True),
    Rescaling(inner=True),
]


class Bellman(NamedTuple):
    gamma: float = 0.0
    n: int = 1
    bootstrap: str = PLAIN
    rescaling: Rescaling = Rescaling()
    rewards: Rewards | None = None  # None if they follow no scale
    mask: str = NEXT_MASK

    def targets(self, replayed: Replayed) -> Array:
        """In the units of rewards, as are `values`."""
        targets = replayed.visits.target
        return self.rescaling.inverse(targets) if self.rescaling.outer else targets

    def values(self, replayed: Replayed, observations: Array) -> Array:
        values = BOOTSTRAPS[self.bootstrap].value(MASKS[self.mask](replayed.at(observations)))
        return self.rescaling.inverse(values) if self.rescaling.inner else values


def read_bellman(replayed: Replayed) -> Bellman | None:
    """The discount comes from windows that paid nothing, which no scaling of rewards can change."""
    best, best_share, best_constant = None, 0.6, 0.0
    masks = MASKS if replayed.steps.has_masks else [NEXT_MASK]
    for rescaling, n in product(RESCALINGS, range(1, MAX_N + 1)):
        window, whole = replayed.window(n)
        quiet = whole & ~replayed.steps.reward[window[:, :n]].any(1)
        rows = np.flatnonzero(quiet & (replayed.visits.weight != 0))
        rows = rows[:: max(1, len(rows) // SEARCHED_ROWS)]
        for mask, bootstrap in product(masks, BOOTSTRAPS) if len(rows) >= 20 else ():
            form, sample = Bellman(0.0, n, bootstrap, rescaling, mask=mask), replayed[rows]
            values = np.nan_to_num(form.values(sample, window[rows, n]), nan=1e3)
            columns = np.c_[values, np.ones(len(rows))]
            (factor, constant), fits = consensus(form.targets(sample), columns, rescaling.precision)
            if share(fits) > best_share and 0.01 < factor < 1 + rescaling.precision:
                best = form._replace(gamma=rounded(factor ** (1 / n), rescaling.precision / 5))
                best_share, best_constant = share(fits), constant
            if best_share > 0.999:
                break
        if best_share > 0.95:
            break
    return best and best._replace(rewards=_read_rewards(replayed, best, best_constant))


def _read_rewards(replayed: Replayed, bellman: Bellman, constant: float) -> Rewards | None:
    gamma, n, _, rescaling, *_ = bellman
    window, whole = replayed.window(n)
    paid = bellman.targets(replayed) - gamma**n * bellman.values(replayed, window[:, n]) - constant
    rows = np.flatnonzero(whole & ~np.isnan(paid))
    rows = rows[np.unique(window[rows, 0], return_index=True)[1]]
    discounts = gamma ** np.arange(n)
    shift = (
        rounded(constant / discounts.sum(), 1e-3) if abs(constant) > rescaling.precision else 0.0
    )
    rewards = replayed.steps.reward[window[rows, :n]]
    return read_rewards(paid[rows], rewards, discounts, shift, rescaling.precision)

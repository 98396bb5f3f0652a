"""Controls that checks in several files use, to rule out what else could explain a miss."""

import numpy as np

from minirl.testing.lab import Lab
from minirl.testing.mdp import Mdp, go

STANDSTILL = Mdp({"A": [go("A", 1)]}, starts=["A"])


def require_repeatable(lab: Lab) -> None:
    """Comparing two runs means something only if a seed always gives the same first weights, and a
    rate of 0 leaves them as they are."""
    first, second = (lab.train(STANDSTILL, steps=n, lr=0.0).outputs() for n in (64, 192))
    lab.require(np.array_equal(first, second), f"{first}", f"{second}")

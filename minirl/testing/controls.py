"""Controls that checks in several files use, to rule out what else could explain a miss."""

import numpy as np

from minirl.testing.lab import Lab
from minirl.testing.mdp import Mdp, go

STANDSTILL = Mdp({"A": [go("A")]}, starts=["A"])


def require_repeatable(lab: Lab) -> None:
    """Comparing two runs means something only if a seed always gives the same first weights."""
    first, second = (lab.train(STANDSTILL, steps=64, lr=0.0, take=n).outputs() for n in (1, 2))
    lab.require(np.array_equal(first, second), f"{first}", f"{second}")

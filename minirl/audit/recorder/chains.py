"""The episodes of an env that has too few observations to show a new one at each step.

Each of its *looks* always pays the same and leads to the same next one, whatever the action. So the
look of a row is enough to know its target. An episode is one of a few short chains of looks.
"""

from __future__ import annotations

import random
from typing import Any

from . import journal
from .records import TERMINAL, TRAINING_FILE
from .tags import Painter

LENGTH, FEWEST_LOOKS, MOST_LOOKS = 3, 13, 31


class Chains:
    def __init__(self, painter: Painter, chance: random.Random) -> None:
        self.count = (min(painter.looks, MOST_LOOKS) - 1) // LENGTH
        self.random, self.look = chance, TERMINAL
        journal.remark("recurs", "the observations recur")
        if painter.looks < FEWEST_LOOKS:
            text = f"too few observations of {painter.space} can be told apart"
            journal.obstacle(text, f"Use an env with a Box, or with {FEWEST_LOOKS} observations.")

    def start(self) -> None:
        """The last chain waits for the first update, to show that a buffer takes new steps."""
        count = max(1, self.count - (not journal.is_told(TRAINING_FILE)))
        self.look = 1 + LENGTH * self.random.randrange(count)

    def step(self) -> dict[str, Any]:
        """-> the fields of a `Step`. A time limit leads into the chain before, and cuts it off."""
        chain, place = divmod(self.look - 1, LENGTH)
        chance = random.Random(f"{journal.ORDERS.seed} {self.look}")
        reward = chance.choice((-1, 1)) * chance.uniform(0.1, 0.9) * bool((chain + place) % 3)
        is_last = place == LENGTH - 1
        terminated, truncated = is_last and chain % 2 == 0, is_last and chain % 2 == 1
        reward = 1.0 if terminated and not chain else reward  # some scripts wait for a win
        self.look = TERMINAL if terminated else self.look + (-LENGTH - 1 if truncated else 1)
        return {"reward": reward, "terminated": terminated, "truncated": truncated}

"""The cases that checks run on. Tuples add up: `PLAIN + RECURRENT`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minirl.testing.protocol import Case

Cases = tuple[Case, ...]


def having(cases: Cases, **features: Any) -> Cases:
    """The same cases with these features switched on."""
    return tuple(replace(case, **features) for case in cases)


PPO: Cases = (Case("ppo"),)
APPO: Cases = (Case("appo"),)
DQN: Cases = (Case("dqn"),)

PLAIN = PPO + APPO + DQN
MASKED = having(PLAIN, masked=True)
RECURRENT = having(PLAIN, recurrent=True)
MASKED_RECURRENT = having(PLAIN, masked=True, recurrent=True)
TWO_LEARNERS = having(PLAIN, learners=2)
ACTORS = having(APPO, actors=2)
N_STEP = having(DQN, n_step=3)
PRIORITIZED = having(DQN, prioritized=True)

# Libraries tend to keep a copy of the training loop for each feature, so each gets checked.
EACH_FEATURE = PLAIN + MASKED + RECURRENT


def only(cases: Sequence[Case], *algorithms: str) -> Cases:
    return tuple(case for case in cases if case.algorithm in algorithms)

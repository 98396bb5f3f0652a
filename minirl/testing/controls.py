"""Controls that many checks use, to rule out what else could explain a miss, or a pass."""

import numpy as np

from minirl.testing.host.remote import Trained
from minirl.testing.lab import Lab
from minirl.testing.mdp import Mdp, finish, go

STANDSTILL = Mdp({"A": [go("A", 1)]}, starts=["A"])
# Ten states that pay and ten that cost, in no order. Action 1 doubles the stake.
STAKES = {f"S{i}": 0.5 if sign == "+" else -0.5 for i, sign in enumerate("+--+++-+---++-+--++-")}
WAGERS = Mdp(
    {state: [finish(x, action=0), finish(2 * x, action=1)] for state, x in STAKES.items()},
    starts=list(STAKES),
)


def require_repeatable(lab: Lab) -> None:
    """Comparing two runs means something only if a seed always gives the same first weights, and a
    rate of 0 leaves them as they are."""
    first, second = (lab.train(STANDSTILL, steps=n, lr=0.0).outputs() for n in (64, 192))
    lab.require(np.array_equal(first, second), f"{first}", f"{second}")


def require_preferred(lab: Lab, agent: Trained, state: str, best: int, other: int) -> None:
    """A greedy action may be right by luck, so it must lead the other one clearly."""
    if not agent.witnessed.boxed:
        outputs = agent.outputs(state)
        lead = outputs[best] - outputs[other]
        measure = "Q-value" if lab.case.algorithm == "dqn" else "probability"
        expected = f"in {state}, action {best}'s {measure} leads by 0.25 or more"
        lab.require(lead > 0.25, expected, f"it leads by {lead:.2f}", final=False)


def learns(lab: Lab) -> bool:
    """Whether the values, or else the actions, put every state that pays above all that cost.

    It asks so little that most faulty trainers pass. Luck gives that order once in 184,756 tries.
    """
    agent = lab.train(WAGERS, effort=0.5)
    pays = np.array(list(STAKES.values())) > 0
    readings = (np.array([read(state) for state in STAKES]) for read in (agent.value, agent.act))
    return any(each[pays].min() > each[~pays].max() for each in readings)

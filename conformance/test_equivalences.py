"""Equivalences: two ways to ask for the same training give the same agent, number for number.

These see slips that are far too small to move a learned value. They need a seed that repeats.
"""

from functools import partial

import numpy as np

from minirl.testing import Unsupported
from minirl.testing.cases import DQN, EACH_FEATURE, N_STEP, PPO, only
from minirl.testing.checks import check
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, cut, finish, go, in_a_dict
from minirl.testing.probes import Stacked

# Choices matter, episodes differ in length, and they end in both ways.
MAZE = Mdp(
    {
        "A": [go("B", 0.5, action=0), go("C", action=0), go("C", -0.5, action=1)],
        "B": [go("C", 1, action=0), go("A", action=1), finish(-1, action=1)],
        "C": [go("A", action=0), cut("B", 1), go("B", 0.5, action=1)],
    },
    starts=["A", "B"],
)
BRIEFLY = {"steps": 512, "epochs": 2, "gradient_steps": 2, "epsilon": 0.5, "gamma": 0.9}
TOLERANCE = 1e-4  # for sums that are taken in another order

# The check NAME: its rule, its cases, the fault, and the two ways, each a probe and settings.
EQUIVALENCES = {
    "dict_same_as_vector": (
        "A Dict with one entry is trained on exactly as that entry alone.",
        only(EACH_FEATURE, "ppo") + DQN,
        Fault(
            "Dict observations are trained on differently",
            "The code for Dict observations is a copy of that for vectors. Compare the two.",
        ),
        (MAZE, {}),
        (in_a_dict(MAZE), {}),
    ),
    "frame_stack": (
        "Frames that the library stacks are those that the env would stack, the final ones too.",
        PPO + DQN,
        Fault(
            "a stack does not hold its episode's latest frames",
            "Check the stack after a reset, and the one that is bootstrapped from at a time limit.",
        ),
        (partial(Stacked, MAZE, 3), {}),
        (MAZE, {"frame_stack": 3}),
    ),
    "pause_changes_nothing": (
        "Training in two calls, with episodes that go on between them, equals training in one.",
        only(EACH_FEATURE, "ppo") + DQN + N_STEP,
        Fault(
            "a second call does not take up where the first stopped",
            "Keep the last observation, its episode-start flag, the memory and the counters.",
        ),
        (MAZE, {}),
        (MAZE, {"pause": "continue"}),
    ),
}


def expect_same(lab, fault, first, second):
    """Each is a function that trains with further settings."""
    mine, again, other = first().outputs(), first(take=1).outputs(), second().outputs()
    if not np.array_equal(mine, again):
        raise Unsupported("a seed does not repeat exactly, so two runs cannot be compared")
    frozen, other_frozen = (way(lr=0.0, final_lr=0.0, epochs=1) for way in (first, second))
    if not np.allclose(frozen.outputs(), other_frozen.outputs(), atol=1e-6):
        raise Unsupported("the two ways start from different networks")
    lab.require((frozen.outputs() != mine).any(), "an agent that learns", "no change at all")
    holds = np.abs(mine - other).max() < TOLERANCE
    if not holds and frozen.journal.steps != other_frozen.journal.steps:
        raise Unsupported("the two ways draw different random numbers")
    lab.require(holds, f"outputs {mine.round(5)}", f"{other.round(5)}", fault)


def equivalence_check(name, rule, cases, fault, *ways):
    def body(lab):
        shared = BRIEFLY | {"lr": 0.003, "final_lr": 0.003}
        lab.needs_extras(*ways[1][1])
        first, second = (partial(lab.train_unless_refused, p, **shared | own) for p, own in ways)
        expect_same(lab, fault, first, second)

    body.__name__, body.__doc__ = f"test_{name}", rule
    return check(cases, fault)(body)


for name, row in EQUIVALENCES.items():
    globals()[f"test_{name}"] = equivalence_check(name, *row)


STOP_IS_A_SKIP = Fault(
    "updates go on after the KL stop", "Leave the loop over epochs too, not only the inner one."
)
THREE_LEVERS = Mdp({"A": [go("A", 1 - a, action=a) for a in range(3)]}, starts=["A"], actions=3)


@check(only(EACH_FEATURE, "ppo"), STOP_IS_A_SKIP)
def test_kl_stop_is_final(lab):
    """Once the KL stop has come, further epochs change nothing.

    It comes early. Minibatches are tiny, so some later one would read a KL below the target.
    """
    lab.needs_extras("target_kl")
    settings = {"steps": 64, "num_envs": 64, "rollout_length": 1, "minibatch_size": 2, "clip": 0.95}
    train = partial(lab.train, THREE_LEVERS, lr=0.01, final_lr=0.01, target_kl=0.01, **settings)
    expect_same(lab, STOP_IS_A_SKIP, partial(train, epochs=8), partial(train, epochs=48))

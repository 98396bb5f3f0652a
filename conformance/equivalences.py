"""Equivalences: two ways to ask for the same training give the same agent, number for number.

These see slips that are far too small to move a learned value. They need a seed that repeats.
"""

from functools import partial

import numpy as np

from minirl.rules import faults
from minirl.testing.cases import DQN, EACH_FEATURE, N_STEP, PPO, only
from minirl.testing.checks import check
from minirl.testing.mdp import Mdp, cut, finish, go, in_a_dict
from minirl.testing.probes import Stacked
from minirl.testing.verdicts import Unread

# Choices matter, episodes differ in length, and they end in both ways.
MAZE = Mdp(
    {
        "A": [go("B", 0.5, action=0), go("C", action=0), go("C", -0.5, action=1)],
        "B": [go("C", 1, action=0), go("A", action=1), finish(-1, action=1)],
        "C": [go("A", action=0), cut("B", 1), go("B", 0.5, action=1)],
    },
    starts=["A", "B"],
)
# Its masks differ between states, so that a mask in the wrong row shows.
MASKED_MAZE = Mdp(
    MAZE.states | {"B": [*MAZE.states["B"], go("C", action=2)]}, MAZE.starts, actions=3
)
BRIEFLY = {"steps": 512, "epochs": 2, "gradient_steps": 2, "epsilon": 0.5, "gamma": 0.9}
TOLERANCE = 1e-4  # for sums that are taken in another order


def expect_same(lab, fault, first, second):
    """Each is a function that trains with further settings."""
    mine, again, other = first().outputs(), first(take=1).outputs(), second().outputs()
    if not np.array_equal(mine, again):
        raise Unread("a seed does not repeat exactly, so two runs cannot be compared")
    frozen, other_frozen = (way(lr=0.0, final_lr=0.0, epochs=1) for way in (first, second))
    if not np.allclose(frozen.outputs(), other_frozen.outputs(), atol=1e-6):
        raise Unread("the two ways start from different networks")
    lab.require((frozen.outputs() != mine).any(), "an agent that learns", "no change at all")
    holds = np.abs(mine - other).max() < TOLERANCE
    if not holds and frozen.journal.steps != other_frozen.journal.steps:
        raise Unread("the two ways draw different random numbers")
    lab.require(holds, f"outputs {mine.round(5)}", f"{other.round(5)}", fault)


def expect_equivalent(lab, fault, first_probe, second_probe, **second_settings):
    lab.needs_extras(*second_settings)
    train = partial(lab.train_unless_refused, **BRIEFLY, lr=0.003, final_lr=0.003)
    first, second = partial(train, first_probe), partial(train, second_probe, **second_settings)
    expect_same(lab, fault, first, second)


@check(only(EACH_FEATURE, "ppo") + DQN)
def dict_same_as_vector(lab):
    maze = MASKED_MAZE if lab.case.masked else MAZE
    expect_equivalent(lab, faults.DICT_DIFFERS, maze, in_a_dict(maze))


@check(PPO + DQN)
def frame_stack(lab):
    expect_equivalent(lab, faults.STACK_DIFFERS, partial(Stacked, MAZE, 3), MAZE, frame_stack=3)


@check(only(EACH_FEATURE, "ppo") + DQN + N_STEP)
def pause_changes_nothing(lab):
    expect_equivalent(lab, faults.PAUSE_DIFFERS, MAZE, MAZE, pause="continue")


THREE_LEVERS = Mdp({"A": [go("A", 1 - a, action=a) for a in range(3)]}, starts=["A"], actions=3)


@check(only(EACH_FEATURE, "ppo"))
def kl_stop_is_final(lab):
    """It comes early. Minibatches are tiny, so some later one would read a KL below the target."""
    lab.needs_extras("target_kl")
    settings = {"steps": 64, "num_envs": 64, "rollout_length": 1, "minibatch_size": 2, "clip": 0.95}
    train = partial(lab.train, THREE_LEVERS, lr=0.01, final_lr=0.01, target_kl=0.01, **settings)
    expect_same(lab, faults.STOP_IS_A_SKIP, partial(train, epochs=8), partial(train, epochs=48))

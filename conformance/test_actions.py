"""Actions: what reaches the env is in its space, and is what the policy was trained on.

A library may refuse a space at set-up, with a message. The case is then unsupported.
"""

import numpy as np
from gymnasium import spaces

from minirl.testing.cases import APPO, PLAIN, PPO, RECURRENT, only
from minirl.testing.checks import check
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish
from minirl.testing.probes import Aim
from minirl.testing.witness import contains

CONTINUOUS = PPO + APPO + only(RECURRENT, "ppo", "appo")


def bandit(space, actions, best):
    """One state, where only action number `best` pays."""
    moves = [finish(float(action == best), action=action) for action in range(actions)]
    return Mdp({"A": moves}, starts=["A"], actions=actions, action_space=space)


def require_in_space(lab, agent, fault):
    """Both while training and afterwards."""
    space = agent.action_space
    strays = [step.action for step in agent.journal.steps if step.offence]
    observed = f"{len(strays)} of {len(agent.journal.steps)} in training were not: {strays[:3]}"
    lab.require(not strays, f"actions in {space}", observed, fault)
    for greedy in [True] + [False] * 30:
        action = agent.act(greedy=greedy)
        observed = f"{action!r} from act(greedy={greedy})"
        lab.require(contains(space, action), f"actions in {space}", observed, fault)


START_IGNORED = Fault(
    "Discrete.start is ignored",
    "Add the space's start to the network's index, or refuse such a space at set-up.",
)
SHIFTED = bandit(spaces.Discrete(3, start=5), actions=3, best=1)


@check(PLAIN, START_IGNORED, quick=PPO)
def test_shifted_discrete_actions(lab):
    """Actions in Discrete(3, start=5) are 5, 6 and 7, and the one that pays is learned."""
    agent = lab.train_unless_refused(SHIFTED, effort=0.5, epsilon=0.5)
    require_in_space(lab, agent, START_IGNORED)
    lab.expect({"greedy action": agent.act()}, {"greedy action": 6}, 0)


COMPONENT_LOST = Fault(
    "a component of the action is not learned",
    "Sum the log-probabilities of all components, each under its own part of the logits.",
)
GRID = bandit(spaces.MultiDiscrete([2, 3]), actions=6, best=5)


@check(PPO + APPO, COMPONENT_LOST)
def test_multi_discrete_actions(lab):
    """Every component of a MultiDiscrete action is in range, and is learned."""
    agent = lab.train_unless_refused(GRID)
    require_in_space(lab, agent, None)
    share = np.mean([step.reward for step in agent.journal.last(1 / 4)])
    observed = f"it was taken {share:.0%} of the time"
    lab.require(share > 0.85, "[1, 2], which alone pays", observed, COMPONENT_LOST, final=False)


UNBOUNDED = Fault(
    "continuous actions are not kept within their bounds",
    "Clip or squash the action to the space's own bounds on its way to the env.",
)


def train_to_aim(lab):
    return lab.train_unless_refused(Aim, effort=2)


@check(CONTINUOUS, UNBOUNDED, quick=PPO)
def test_box_bounds(lab):
    """Continuous actions stay within their bounds, in training and afterwards.

    Much of a standard Gaussian lies outside the bounds, and none of them is 1 or -1.
    """
    untrained = lab.train_unless_refused(Aim, steps=64, lr=0.0)  # it still aims out of bounds
    for agent in (untrained, train_to_aim(lab)):
        require_in_space(lab, agent, UNBOUNDED)


WRONG_ACTION_SCORED = Fault(
    "the loss does not score the action that was drawn",
    "Store the unclipped action with its own log-probability, summed over every dimension. Only "
    "the env gets the clipped one.",
)


@check(CONTINUOUS, WRONG_ACTION_SCORED, quick=PPO)
def test_box_actions(lab):
    """A continuous policy finds the best action in every dimension, from a start out of bounds."""
    action = np.ravel(train_to_aim(lab).act())
    holds = np.abs(action - Aim.TARGET).max() < 0.25
    expected, observed = f"{list(Aim.TARGET)}, within 0.25", f"{action.round(2)}"
    lab.require(holds, expected, observed, WRONG_ACTION_SCORED, final=False)


SPREAD_FIXED = Fault(
    "the spread of continuous actions does not answer to the entropy bonus",
    "Make the deviation a trained parameter, sample with it, and add every dimension's entropy.",
)


@check(PPO + APPO, SPREAD_FIXED)
def test_box_entropy(lab):
    """With an entropy bonus, a continuous policy ends up wider in every dimension than without."""

    def late_spread(agent):
        return np.std([step.action for step in agent.journal.last(1 / 4)], axis=0)

    without = late_spread(train_to_aim(lab))
    wider = late_spread(lab.train_unless_refused(Aim, entropy_coef=1.0, effort=2)) / without
    observed = f"{wider.round(2)} times as wide"
    lab.require(wider.min() > 1.4, "over 1.4 times as wide", observed, SPREAD_FIXED, final=False)

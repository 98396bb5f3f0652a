"""Actions: what reaches the env is in its space, and is what the policy was trained on.

A library may refuse a space at set-up, with a message. The case is then unsupported.
"""

from functools import partial

import numpy as np
from gymnasium import spaces

from minirl.testing.cases import APPO, DQN, MASKED, PLAIN, PPO, RECURRENT, only
from minirl.testing.checks import check, contract_check
from minirl.testing.controls import require_preferred
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish
from minirl.testing.probes import Aim, Bullseye, Dice, Haystack
from minirl.testing.witness import contains

CONTINUOUS = PPO + APPO + only(RECURRENT, "ppo", "appo")


def bandit(space, actions, best):
    """One state, where only action number `best` pays."""
    moves = [finish(float(action == best), action=action) for action in range(actions)]
    return Mdp({"A": moves}, starts=["A"], actions=actions, action_space=space)


def require_in_space(lab, agent, fault, shows_it):
    """Both while training and afterwards. The fault is named if `shows_it(the stray action)`."""
    space = agent.action_space
    strays = [step.action for step in agent.journal.steps if step.offence]
    observed = f"{len(strays)} of {len(agent.journal.steps)} in training were not: {strays[:3]}"
    named = fault if strays and shows_it(strays[0]) else None
    lab.require(not strays, f"actions in {space}", observed, named)
    for greedy in [True] + [False] * 30:
        action = agent.act(greedy=greedy)
        observed = f"{action!r} from act(greedy={greedy})"
        named = fault if shows_it(action) else None
        lab.require(contains(space, action), f"actions in {space}", observed, named)


START_IGNORED = Fault(
    "Discrete.start is ignored",
    "Add the space's start to the network's index, or refuse such a space at set-up.",
)
SHIFTED = bandit(spaces.Discrete(3, start=5), actions=3, best=1)


@check(PLAIN, START_IGNORED, quick=PPO)
def test_shifted_discrete_actions(lab):
    """Actions in Discrete(3, start=5) are 5, 6 and 7, and the one that pays is learned."""
    agent = lab.train_unless_refused(SHIFTED, effort=0.5, epsilon=0.5)
    require_in_space(lab, agent, START_IGNORED, partial(contains, spaces.Discrete(3)))
    lab.expect({"greedy action": agent.act()}, {"greedy action": 6}, 0)
    require_preferred(lab, agent, "A", best=1, other=0)


COMPONENT_LOST = Fault(
    "a component of the action is not learned",
    "Sum the log-probabilities of all components, each under its own part of the logits.",
)
ILLEGAL_COMPONENT = Fault(
    "a component of the action escapes its mask",
    "Split the mask as the logits are split, and give each component its own part.",
)
WRONG_MODE = Fault(
    "the greedy action is not the policy's likeliest",
    "Take each component's most probable choice, or a Gaussian's mean, and draw nothing.",
)
GRID = bandit(spaces.MultiDiscrete([2, 3]), actions=6, best=5)
UNDIVIDED = bandit(spaces.Discrete(6), actions=6, best=5)


def require_components_learned(lab, probe, best):
    agent = lab.train_unless_refused(probe)
    is_only_illegal = partial(contains, agent.action_space)
    require_in_space(lab, agent, ILLEGAL_COMPONENT, is_only_illegal)
    expected = f"{best}, which alone pays"

    def require_mostly_paid(agent):
        share = np.mean([step.reward for step in agent.journal.last(1 / 4)])
        lab.require(share > 0.85, expected, f"it was taken {share:.0%} of the time", final=False)

    with lab.blaming(COMPONENT_LOST, lambda: require_mostly_paid(lab.train(UNDIVIDED))):
        require_mostly_paid(agent)
    greedy = np.asarray(agent.act()).tolist()
    lab.require(greedy == best, expected, f"{greedy} as the greedy action", WRONG_MODE)


@check(only(PLAIN + MASKED, "ppo", "appo"), COMPONENT_LOST, ILLEGAL_COMPONENT, WRONG_MODE)
def test_multi_discrete_actions(lab):
    """Every component of a MultiDiscrete action is in range and legal, and is learned."""
    require_components_learned(lab, GRID, [1, 2])


SWITCHES = bandit(spaces.MultiBinary(2), actions=4, best=1)


@check(PPO, COMPONENT_LOST, WRONG_MODE)
def test_multi_binary_actions(lab):
    """Every bit of a MultiBinary action is learned."""
    require_components_learned(lab, SWITCHES, [0, 1])


# The check `NAME_greedy`: a space with many parts, and the cases.
MANY_PARTS = {
    "multi_discrete": (spaces.MultiDiscrete([2, 3] * 8), PPO + APPO),
    "multi_binary": (spaces.MultiBinary(32), PPO),
}


def greedy_check(name, space, cases):
    def body(lab):
        """Each part of the greedy action is that part's likeliest choice, however narrow its lead.

        Rewards are noise, so the parts come to lean a little, each its own way. The policy's own
        draws show how far.
        """
        agent = lab.train_unless_refused(partial(Dice, space), steps=384)
        draws = np.array([agent.act(greedy=False) for _ in range(1000 * 2**lab.attempt)])
        likeliest = np.max([np.mean(draws == choice, axis=0) for choice in range(3)], axis=0)
        behind = likeliest - np.mean(draws == agent.act(), axis=0)  # [parts]
        observed = f"part {behind.argmax()} is drawn {behind.max():.0%} less often than another"
        holds, expected = behind.max() < 0.11, "each part's likeliest choice"
        if lab.attempt > 0:  # of 2,000 draws, luck opens this gap in one part of a million
            lab.require(holds, expected, observed, WRONG_MODE)
        lab.require(holds, expected, observed, final=False)

    body.__name__ = f"test_{name}_greedy"
    return check(cases, WRONG_MODE)(body)


for name, row in MANY_PARTS.items():
    globals()[f"test_{name}_greedy"] = greedy_check(name, *row)


LARGE_SET = Fault(
    "a large set of actions is not learned",
    "Store actions in a type that holds their largest index, and score them as they were drawn.",
)


@check(PPO + DQN + MASKED, LARGE_SET)
def test_many_actions(lab):
    """Among 8,000 actions, only legal ones are taken, and those that pay well are learned.

    Pay rises with the index, from 0 to 1. With a mask, a random half is legal at each step.
    """
    lab.needs_discrete()

    def require_good_pay(actions):
        # The high rate spreads the logits, which is where a long softmax loses precision.
        settings = lab.if_possible(epsilon=0.1, lr=0.04)
        agent = lab.train(partial(Haystack, actions), effort=0.75, **settings)
        require_in_space(lab, agent, None, bool)
        pay = np.mean([step.reward for step in agent.journal.last(1 / 4)])
        lab.require(pay > 0.6, "more than chance's 0.5", f"a mean pay of {pay:.2f}", final=False)

    with lab.blaming(LARGE_SET, lambda: require_good_pay(200)):
        require_good_pay(8000)


UNBOUNDED = Fault(
    "continuous actions are not kept within their bounds",
    "Clip or squash the action to the space's own bounds on its way to the env.",
)


def train_to_aim(lab):
    return lab.train_unless_refused(Aim, effort=2)


@contract_check(CONTINUOUS, UNBOUNDED, quick=PPO)
def test_box_bounds(lab):
    """Continuous actions stay within their bounds, in training and afterwards.

    Much of a standard Gaussian lies outside the bounds, and none of them is 1 or -1.
    """
    untrained = lab.train_unless_refused(Aim, steps=64, lr=0.0)  # it still aims out of bounds
    for agent in (untrained, train_to_aim(lab)):
        require_in_space(
            lab, agent, UNBOUNDED, lambda action: np.shape(action) == np.shape(Aim.LOW)
        )


@check(CONTINUOUS, quick=PPO)
def test_box_actions(lab):
    """A continuous policy finds the best action in every dimension, from a start out of bounds."""
    action = np.ravel(train_to_aim(lab).act())
    holds = np.abs(action - Aim.TARGET).max() < 0.25
    expected, observed = f"{list(Aim.TARGET)}, within 0.25", f"{action.round(2)}"
    lab.require(holds, expected, observed, final=False)


@check(CONTINUOUS, WRONG_MODE)
def test_box_greedy(lab):
    """A continuous policy's greedy action is always the same."""
    agent = train_to_aim(lab)
    spread = np.ptp([agent.act() for _ in range(10)], axis=0).max()
    lab.require(spread < 1e-6, "one greedy action", f"some {spread:.2g} apart", WRONG_MODE)


SPREAD_FIXED = Fault(
    "the spread of continuous actions does not answer to the entropy bonus",
    "Make the deviation a trained parameter, sample with it, and add every dimension's entropy.",
)


@check(PPO + APPO, SPREAD_FIXED)
def test_box_entropy(lab):
    """With an entropy bonus, a continuous policy ends up wider in every dimension than without."""

    def late_spread(coefficient):
        agent = lab.train_unless_refused(Bullseye, entropy_coef=coefficient, gamma=0.01)
        return np.std([step.action for step in agent.journal.last(1 / 4)], axis=0)

    wider = late_spread(1.0) / late_spread(0.0)
    observed = f"{wider.round(2)} times as wide"
    # At 1 that dimension ignores the bonus, unless it is merely slow: so it gets a second try.
    if lab.attempt > 0:
        lab.require(abs(wider.min() - 1) > 0.1, "over 1.4 times as wide", observed, SPREAD_FIXED)
    lab.require(wider.min() > 1.4, "over 1.4 times as wide", observed, final=False)

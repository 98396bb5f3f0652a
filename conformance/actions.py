"""Actions: what reaches the env is in its space, and is what the policy was trained on.

A library may refuse a space at set-up, with a message. The case is then unsupported.
"""

from functools import partial

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing.cases import APPO, DQN, MASKED, PLAIN, PPO, RECURRENT, only
from minirl.testing.checks import check
from minirl.testing.controls import require_preferred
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


SHIFTED = bandit(spaces.Discrete(3, start=5), actions=3, best=1)


@check(PLAIN, quick=PPO)
def shifted_discrete_actions(lab):
    agent = lab.train_unless_refused(SHIFTED, effort=0.5, epsilon=0.5)
    require_in_space(lab, agent, faults.START_IGNORED, partial(contains, spaces.Discrete(3)))
    lab.expect({"greedy action": agent.act()}, {"greedy action": 6}, 0)
    require_preferred(lab, agent, "A", best=1, other=0)


GRID = bandit(spaces.MultiDiscrete([2, 3]), actions=6, best=5)
UNDIVIDED = bandit(spaces.Discrete(6), actions=6, best=5)


@check(only(PLAIN + MASKED, "ppo", "appo"))
def multi_discrete_actions(lab):
    agent, best = lab.train_unless_refused(GRID), [1, 2]
    is_only_illegal = partial(contains, agent.action_space)
    require_in_space(lab, agent, faults.ILLEGAL_COMPONENT, is_only_illegal)
    expected = f"{best}, which alone pays"

    def require_mostly_paid(agent):
        share = np.mean([step.reward for step in agent.journal.last(1 / 4)])
        lab.require(share > 0.85, expected, f"it was taken {share:.0%} of the time", final=False)

    with lab.blaming(faults.COMPONENT_LOST, lambda: require_mostly_paid(lab.train(UNDIVIDED))):
        require_mostly_paid(agent)
    greedy = np.asarray(agent.act()).tolist()
    lab.require(greedy == best, expected, f"{greedy} as the greedy action", faults.WRONG_MODE)


# The check `NAME_greedy`: a space with many parts, and the cases.
MANY_PARTS = {
    "multi_discrete": (spaces.MultiDiscrete([2, 3] * 8), PPO + APPO),
    "multi_binary": (spaces.MultiBinary(32), PPO),
}


def greedy_check(name, space, cases):
    def body(lab):
        """Rewards are noise, so the parts come to lean a little, each its own way. The policy's own
        samples show how far.
        """
        agent = lab.train_unless_refused(partial(Dice, space), steps=384)
        draws = np.array([agent.act(greedy=False) for _ in range(1000 * 2**lab.attempt)])
        likeliest = np.max([np.mean(draws == choice, axis=0) for choice in range(3)], axis=0)
        behind = likeliest - np.mean(draws == agent.act(), axis=0)  # [parts]
        observed = f"part {behind.argmax()} is drawn {behind.max():.0%} less often than another"
        holds, expected = behind.max() < 0.11, "each part's likeliest choice"
        if lab.attempt > 0:  # of 2,000 draws, luck opens this gap in one part of a million
            lab.require(holds, expected, observed, faults.WRONG_MODE)
        lab.require(holds, expected, observed, final=False)

    body.__name__ = f"{name}_greedy"
    check(cases)(body)


for name, row in MANY_PARTS.items():
    greedy_check(name, *row)


@check(PPO + DQN + only(MASKED, "ppo", "dqn"))
def many_actions(lab):
    """Actions pay evenly from 0 to 1. With a mask, a random half is legal at each step."""
    lab.needs_discrete()

    def require_good_pay(actions):
        # The high rate spreads the logits, which is where a long softmax loses precision.
        settings = lab.if_possible(epsilon=0.1, lr=0.04)
        agent = lab.train(partial(Haystack, actions), effort=0.75, **settings)
        require_in_space(lab, agent, None, bool)
        pay = np.mean([step.reward for step in agent.journal.last(1 / 4)])
        lab.require(pay > 0.6, "more than chance's 0.5", f"a mean pay of {pay:.2f}", final=False)

    with lab.blaming(faults.LARGE_SET, lambda: require_good_pay(200)):
        require_good_pay(8000)


def train_to_aim(lab):
    return lab.train_unless_refused(Aim, effort=2)


@check(CONTINUOUS, quick=PPO, contract=True)
def box_bounds(lab):
    """Much of a standard Gaussian lies outside the bounds, and none of them is 1 or -1."""
    untrained = lab.train_unless_refused(Aim, steps=64, lr=0.0)  # it still aims out of bounds
    for agent in (untrained, train_to_aim(lab)):
        require_in_space(
            lab, agent, faults.UNBOUNDED, lambda action: np.shape(action) == np.shape(Aim.LOW)
        )


@check(CONTINUOUS, quick=PPO)
def box_actions(lab):
    action = np.ravel(train_to_aim(lab).act())
    holds = np.abs(action - Aim.TARGET).max() < 0.25
    expected, observed = f"{list(Aim.TARGET)}, within 0.25", f"{action.round(2)}"
    lab.require(holds, expected, observed, final=False)


@check(CONTINUOUS)
def box_greedy(lab):
    agent = train_to_aim(lab)
    spread = np.ptp([agent.act() for _ in range(10)], axis=0).max()
    lab.require(spread < 1e-6, "one greedy action", f"some {spread:.2g} apart", faults.WRONG_MODE)


@check(PPO + APPO)
def box_entropy(lab):

    def late_spread(coefficient):
        agent = lab.train_unless_refused(Bullseye, entropy_coef=coefficient, gamma=0.01)
        return np.std([step.action for step in agent.journal.last(1 / 4)], axis=0)

    wider = late_spread(1.0) / late_spread(0.0)
    observed = f"{wider.round(2)} times as wide"
    # At 1 that dimension ignores the bonus, unless it is merely slow: so it gets a second try.
    if lab.attempt > 0:
        lab.require(
            abs(wider.min() - 1) > 0.1, "over 1.4 times as wide", observed, faults.SPREAD_FIXED
        )
    lab.require(wider.min() > 1.4, "over 1.4 times as wide", observed, final=False)

"""Exploration: the entropy bonus and epsilon have their stated size, and the actor obeys them."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing.cases import (
    ACTORS,
    APPO,
    DQN,
    EACH_FEATURE,
    MASKED,
    PLAIN,
    PPO,
    RECURRENT,
    only,
)
from minirl.testing.checks import check
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import ENTROPY_COEF, FAVOURITE, GAP, Bullseye, NarrowBullseye
from minirl.testing.verdicts import Unread

POLICY_GRADIENT = only(EACH_FEATURE, "ppo", "appo")

BIASED_COIN = Mdp({"A": [finish(GAP / 2, action=0), finish(-GAP / 2, action=1)]}, starts=["A"])
LARGE_BATCHES = {"num_envs": 16, "minibatch_size": 128, "effort": 2}
# For probes that never end, so that a fault at an episode's end is not blamed on something else.
LONG_ROLLOUTS = LARGE_BATCHES | {"gamma": 0.01, "num_envs": 4, "rollout_length": 32}


def train_on_coin(lab):
    return lab.train(BIASED_COIN, entropy_coef=ENTROPY_COEF, **LARGE_BATCHES)


ENDLESS_COIN = Mdp({"A": [go("A", GAP / 2, action=0), go("A", -GAP / 2, action=1)]}, starts=["A"])


def expect_endless_coin(lab, **settings):
    """The control of this file: one choice, rewards of the plain size, and no ending."""
    settings = LONG_ROLLOUTS | {"entropy_coef": ENTROPY_COEF} | settings
    best = lab.train(ENDLESS_COIN, **settings).probabilities()[0]
    lab.expect({"p(best)": best}, {"p(best)": FAVOURITE}, 0.05)


@check(POLICY_GRADIENT, quick=PPO + APPO)
def entropy_bonus(lab):
    """Two actions pay 1.25 and -1.25, and the coefficient is set for a policy of (0.8, 0.2). There
    the advantages have a deviation of 1, so the answer is the same whether or not they are
    normalised. After a miss, a coin whose episodes never end shows whether the endings are to
    blame."""
    agent = train_on_coin(lab)
    best = agent.probabilities()[0]
    wrong = {faults.NO_ENTROPY_BONUS: {"p(best)": 1.0}, faults.ENTROPY_DOMINATES: {"p(best)": 0.5}}

    def control():
        """Such rows shrink the deviation, which sharpens the policy, and leave the value alone."""
        lab.require(best > FAVOURITE, "too sharp a policy", f"{best:.2f}")
        lab.expect({"V": agent.value()}, {"V": GAP * (best - 0.5)}, 0.25)
        expect_endless_coin(lab, num_envs=2, rollout_length=64)

    with lab.blaming(faults.RESET_ROWS_NORMALIZED, control):
        lab.expect({"p(best)": best}, {"p(best)": FAVOURITE}, 0.05, wrong)


PENNY = Mdp({"A": [go("A", GAP / 8, action=0), go("A", -GAP / 8, action=1)]}, starts=["A"])


@check(only(EACH_FEATURE, "ppo"))
def advantage_scale(lab):
    """The rewards of `entropy_bonus` are divided by four. Standardised advantages hide that, and
    the policy stays at 0.8. Raw ones give softmax(rewards / entropy_coef), which is 0.59."""
    lab.needs_discrete()
    late = lab.train(PENNY, entropy_coef=ENTROPY_COEF, **LONG_ROLLOUTS).journal.last(1 / 4)
    best = fmean(step.action == 0 for step in late)
    raw = 1 / (1 + math.exp(-GAP / 4 / ENTROPY_COEF))
    nearer = min(FAVOURITE, raw, key=lambda right: abs(right - best))
    with lab.blaming(faults.ADVANTAGES_MISSCALED, lambda: expect_endless_coin(lab)):
        lab.expect({"p(best)": best}, {"p(best)": nearer}, 0.06)


# Episodes of very different lengths, so that most of a padded batch is padding.
COIN_TOSSES = Mdp(
    {
        "A": [
            move
            for action, reward in enumerate([GAP / 2, -GAP / 2])
            for move in [finish(reward, action=action), *[go("A", reward, action=action)] * 3]
        ]
    },
    starts=["A"],
)


@check(only(RECURRENT, "ppo", "appo"), rule="padding")
def entropy_with_padding(lab):
    """The policy loss and the entropy bonus are averaged over the same steps, padding or not.

    The coin of `entropy_bonus` is tossed in episodes of random length. The env counts late actions.
    """
    lab.needs_discrete()

    def expect_share(length):
        settings = {"num_envs": 128 // length, "rollout_length": length, "sequence_length": length}
        agent = lab.train(COIN_TOSSES, entropy_coef=ENTROPY_COEF, **LONG_ROLLOUTS | settings)
        share = fmean(step.action == 0 for step in agent.journal.last(1 / 4))
        lab.expect({"share": share}, {"share": FAVOURITE}, 0.06)

    with lab.blaming(faults.PADDING_IN_MEAN, lambda: expect_share(length=1)):  # nothing to pad
        expect_share(length=16)


STAKE = GAP / 2 * math.sqrt(9 / 5)  # five steps in nine toss a coin, and the deviation stays 1
OPPOSITE_COINS = Mdp(
    {
        "A": [go("X/later")],
        "X/later": [finish(STAKE, action=0), finish(-STAKE, action=1)],
        "X/first": [finish(-STAKE, action=0), finish(STAKE, action=1)],
    },
    starts=["A", "A", "A", "A", "X/first"],
)


@check(only(RECURRENT, "ppo", "appo"))
def stored_policy_state(lab):
    """The coin of `entropy_bonus` is biased one way at an episode's start, and the other way after
    A. Sequences are two steps long, so many begin at the later X, and from a blank state would pull
    the first X their way.
    """

    def expect_own_bias(length):
        settings = {"rollout_length": length, "sequence_length": length, "num_envs": 128 // length}
        settings |= {"gae_lambda": 0.0, "entropy_coef": ENTROPY_COEF * math.sqrt(9 / 5)}
        agent = lab.train(OPPOSITE_COINS, effort=2, minibatch_size=128, **settings)
        lab.expect({"p(best)": agent.probabilities("X/first")[1]}, {"p(best)": FAVOURITE}, 0.1)

    with lab.blaming(faults.BLANK_START, lambda: expect_own_bias(length=32)):
        expect_own_bias(length=2)


TWO_COINS = Mdp(
    {"A": [go("A", GAP * pays / math.sqrt(2), action=a) for a, pays in enumerate([1, 0, 0, -1])]},
    starts=["A"],
    actions=4,
    action_space=spaces.MultiDiscrete([2, 2]),
)


def expect_two_coins(lab, probe):
    settings = LONG_ROLLOUTS | {"entropy_coef": ENTROPY_COEF / math.sqrt(2)}
    late = lab.train_unless_refused(probe, **settings).journal.last(1 / 4)
    shares = np.mean([np.equal(step.action, 0) for step in late], axis=0)
    observed = dict(zip(["first", "second"], shares, strict=True))
    with lab.blaming(faults.COMPONENT_ENTROPY, lambda: expect_endless_coin(lab)):
        lab.expect(observed, dict.fromkeys(observed, FAVOURITE), 0.07)


@check(only(PLAIN + MASKED, "ppo", "appo"))
def multi_discrete_entropy(lab):
    """The probe of `entropy_bonus` is played twice in one action, scaled to the same deviation."""
    expect_two_coins(lab, TWO_COINS)


TWO_BITS = replace(TWO_COINS, action_space=spaces.MultiBinary(2))


@check(PPO)
def multi_binary_entropy(lab):
    expect_two_coins(lab, TWO_BITS)


@check(PPO)
def box_spread(lab):
    """Noise in the reward brings the advantages' deviation to 1 there, as in `entropy_bonus`."""

    def expect_spread(probe):
        coefficient = math.sqrt(2 * (1 - probe.NOISE**2) / probe.DIMENSIONS)
        # The clip would hold back the reward's pull but not the bonus's, while the policy moves.
        settings = LONG_ROLLOUTS | {"entropy_coef": coefficient, "clip": 0.95, "effort": 4}
        late = lab.train_unless_refused(probe, **settings).journal.last(1 / 4)
        observed = {"deviation": np.std([step.action for step in late], axis=0).mean()}
        lab.expect(observed, {"deviation": math.sqrt(coefficient / (2 * probe.STEEPNESS))}, 0.1)

    with lab.blaming(faults.COMPONENT_ENTROPY, lambda: expect_spread(NarrowBullseye)):
        expect_spread(Bullseye)


def needs_a_leaning(chance):
    """Sampling from the policy must differ both from greedy play and from play at random."""
    if not 0.6 < max(chance, 1 - chance) < 0.92:
        raise Unread("the policy is too near to uniform, or to greedy, to tell")


@check(POLICY_GRADIENT + ACTORS, quick=PPO + APPO)
def actor_samples_policy(lab):
    """The env counts the actions of the last quarter of training, on the probe of
    `entropy_bonus`."""
    agent = train_on_coin(lab)
    share = fmean(step.action == 0 for step in agent.journal.last(1 / 4))
    believed = agent.probabilities()[0]
    wrong = {
        faults.NO_EXPLORATION: {"share": round(believed)},
        faults.ACTOR_IGNORES_POLICY: {"share": 0.5},
    }
    lab.expect({"share": share}, {"share": believed}, 0.07, wrong)
    needs_a_leaning(believed)


@check(POLICY_GRADIENT, quick=PPO)
def greedy_and_sampled(lab):
    agent = train_on_coin(lab)
    probabilities = agent.probabilities()
    greedy = sorted({int(agent.act()) for _ in range(50)})
    best = [int(probabilities.argmax())]
    fault = faults.GREEDY_IS_RANDOM if len(greedy) > 1 else None
    lab.require(greedy == best, f"greedy actions {best}", f"greedy actions {greedy}", fault)
    share = fmean(agent.act(greedy=False) == best[0] for _ in range(400))
    wrong = {faults.SAMPLE_IS_GREEDY: {"share": 1.0}}
    lab.expect({"share": share}, {"share": probabilities.max()}, 0.07, wrong)
    needs_a_leaning(probabilities.max())


ONE_GOOD_DOOR = Mdp(
    {"A": [finish(float(action == 2), action=action) for action in range(4)]},
    starts=["A"],
    actions=4,
)


def train_on_doors(lab):
    return lab.train(ONE_GOOD_DOOR, epsilon=0.3, num_envs=2, rollout_length=32)


def expect_constant_epsilon(lab):
    share = fmean(step.reward for step in train_on_doors(lab).journal.last(1 / 2))

    def share_at(epsilon):
        return {"share of the best action": 1 - epsilon + epsilon / 4}

    wrong = {
        faults.NO_EXPLORATION: share_at(0),
        faults.EPSILON_INVERTED: share_at(0.7),
        faults.ACTOR_IGNORES_POLICY: share_at(1),
    }
    lab.expect({"share of the best action": share}, share_at(0.3), 0.05, wrong)


@check(only(EACH_FEATURE, "dqn"), quick=DQN)
def epsilon_greedy(lab):
    """One of four actions pays. The env counts it over the second half of training, at epsilon
    0.3."""
    expect_constant_epsilon(lab)


@check(EACH_FEATURE)
def evaluation_is_greedy(lab):
    agent = train_on_doors(lab) if lab.case.algorithm == "dqn" else train_on_coin(lab)
    _, journal = lab.evaluate(agent, agent.witnessed.probe, 60)
    taken = sorted({step.action for step in journal.steps})
    best, fault = [int(agent.act())], faults.GREEDY_IS_RANDOM if len(taken) > 1 else None
    lab.require(taken == best, f"actions {best}", f"actions {taken}", fault)


@check(DQN)
def epsilon_schedule(lab):
    """It falls from 1 to 0.3 by the middle of the run, on the probe of `epsilon_greedy`. The env
    counts in the second quarter and in the last."""
    agent = lab.train(ONE_GOOD_DOOR, final_epsilon=0.3, num_envs=2, rollout_length=32, effort=2)
    quarters = [np.array_split([step.reward for step in copy], 4) for copy in agent.journal.copies]
    shares = np.mean([[quarter.mean() for quarter in copy] for copy in quarters], axis=0)
    observed = {"epsilon at 3/8": (1 - shares[1]) / 0.75, "epsilon at 7/8": (1 - shares[3]) / 0.75}
    expected = {"epsilon at 3/8": 1 - 0.7 * 3 / 4, "epsilon at 7/8": 0.3}
    with lab.blaming(faults.EPSILON_OFF_SCHEDULE, lambda: expect_constant_epsilon(lab)):
        lab.expect(observed, expected, 0.08)

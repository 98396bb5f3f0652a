"""Exploration: the entropy bonus and epsilon have their stated size, and the actor obeys them."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.testing import Unsupported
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
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import ENTROPY_COEF, FAVOURITE, GAP, Bullseye, NarrowBullseye

POLICY_GRADIENT = only(EACH_FEATURE, "ppo", "appo")

NO_ENTROPY_BONUS = Fault(
    "the entropy bonus is missing or has the wrong sign",
    "Subtract entropy_coef times the mean entropy from the loss, and keep its gradient.",
)
ENTROPY_DOMINATES = Fault(
    "the entropy bonus outweighs the policy loss",
    "Take the mean of both terms over the same rows. A sum makes one grow with the batch.",
)
BIASED_COIN = Mdp({"A": [finish(GAP / 2, action=0), finish(-GAP / 2, action=1)]}, starts=["A"])
LARGE_BATCHES = {"num_envs": 16, "minibatch_size": 128, "effort": 2}
# For probes that never end, so that a fault at an episode's end is not blamed on something else.
LONG_ROLLOUTS = LARGE_BATCHES | {"gamma": 0.01, "num_envs": 4, "rollout_length": 32}


def train_on_coin(lab):
    return lab.train(BIASED_COIN, entropy_coef=ENTROPY_COEF, **LARGE_BATCHES)


RESET_ROWS_NORMALIZED = Fault(
    "advantages are normalised together with rows that are not steps",
    "Take the advantages' mean and deviation over real steps only: without the rows of autoresets, "
    "bootstraps or padding.",
)
ENDLESS_COIN = Mdp({"A": [go("A", GAP / 2, action=0), go("A", -GAP / 2, action=1)]}, starts=["A"])


def expect_endless_coin(lab, **settings):
    """The control of this file: one choice, rewards of the plain size, and no ending."""
    settings = LONG_ROLLOUTS | {"entropy_coef": ENTROPY_COEF} | settings
    best = lab.train(ENDLESS_COIN, **settings).probabilities()[0]
    lab.expect({"p(best)": best}, {"p(best)": FAVOURITE}, 0.05)


@check(
    POLICY_GRADIENT, NO_ENTROPY_BONUS, ENTROPY_DOMINATES, RESET_ROWS_NORMALIZED, quick=PPO + APPO
)
def test_entropy_bonus(lab):
    """The entropy bonus holds the policy at softmax(rewards / entropy_coef).

    Two actions pay 1.25 and -1.25, and the coefficient is set for a policy of (0.8, 0.2). There the
    advantages have a deviation of 1, so the answer is the same whether or not they are normalised.
    After a miss, a coin whose episodes never end shows whether the endings are to blame.
    """
    agent = train_on_coin(lab)
    best = agent.probabilities()[0]
    wrong = {NO_ENTROPY_BONUS: {"p(best)": 1.0}, ENTROPY_DOMINATES: {"p(best)": 0.5}}

    def control():
        """Such rows shrink the deviation, which sharpens the policy, and leave the value alone."""
        lab.require(best > FAVOURITE, "too sharp a policy", f"{best:.2f}")
        lab.expect({"V": agent.value()}, {"V": GAP * (best - 0.5)}, 0.25)
        expect_endless_coin(lab, num_envs=2, rollout_length=64)

    with lab.blaming(RESET_ROWS_NORMALIZED, control):
        lab.expect({"p(best)": best}, {"p(best)": FAVOURITE}, 0.05, wrong)


ADVANTAGES_MISSCALED = Fault(
    "advantages are neither left alone nor standardised",
    "Subtract their mean and divide by their standard deviation, not by their variance.",
)
PENNY = Mdp({"A": [go("A", GAP / 8, action=0), go("A", -GAP / 8, action=1)]}, starts=["A"])


@check(only(EACH_FEATURE, "ppo"), ADVANTAGES_MISSCALED)
def test_advantage_scale(lab):
    """Advantages are either standardised or left as they are.

    The rewards of `entropy_bonus` are divided by four. Standardised advantages hide that, and the
    policy stays at 0.8. Raw ones give softmax(rewards / entropy_coef), which is 0.59.
    """
    lab.needs_discrete()
    late = lab.train(PENNY, entropy_coef=ENTROPY_COEF, **LONG_ROLLOUTS).journal.last(1 / 4)
    best = fmean(step.action == 0 for step in late)
    raw = 1 / (1 + math.exp(-GAP / 4 / ENTROPY_COEF))
    nearer = min(FAVOURITE, raw, key=lambda right: abs(right - best))
    with lab.blaming(ADVANTAGES_MISSCALED, lambda: expect_endless_coin(lab)):
        lab.expect({"p(best)": best}, {"p(best)": nearer}, 0.06)


PADDING_IN_MEAN = Fault(
    "padding changes the weight of the policy loss against the entropy bonus",
    "Average both terms, and standardise the advantages, over the real steps only.",
)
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


@check(only(RECURRENT, "ppo", "appo"), PADDING_IN_MEAN)
def test_entropy_with_padding(lab):
    """The policy loss and the entropy bonus are averaged over the same steps, padding or not.

    The coin of `entropy_bonus` is tossed in episodes of random length. The env counts late actions.
    """
    lab.needs_discrete()

    def expect_share(length):
        settings = {"num_envs": 128 // length, "rollout_length": length, "sequence_length": length}
        agent = lab.train(COIN_TOSSES, entropy_coef=ENTROPY_COEF, **LONG_ROLLOUTS | settings)
        share = fmean(step.action == 0 for step in agent.journal.last(1 / 4))
        lab.expect({"share": share}, {"share": FAVOURITE}, 0.06)

    with lab.blaming(PADDING_IN_MEAN, lambda: expect_share(length=1)):  # nothing to pad
        expect_share(length=16)


BLANK_POLICY_START = Fault(
    "the policy is trained from another state than the actor had",
    "Store the policy's recurrent state as well as the critic's, and unroll each from its own.",
)
STAKE = GAP / 2 * math.sqrt(9 / 5)  # five steps in nine toss a coin, and the deviation stays 1
OPPOSITE_COINS = Mdp(
    {
        "A": [go("X/later")],
        "X/later": [finish(STAKE, action=0), finish(-STAKE, action=1)],
        "X/first": [finish(-STAKE, action=0), finish(STAKE, action=1)],
    },
    starts=["A", "A", "A", "A", "X/first"],
)


@check(only(RECURRENT, "ppo", "appo"), BLANK_POLICY_START)
def test_stored_policy_state(lab):
    """A policy is trained from the recurrent state that the actor had, not from a blank one.

    The coin of `entropy_bonus` is biased one way at an episode's start, and the other way after A.
    Sequences are two steps long, so many begin at the later X, and from a blank state would pull
    the first X their way.
    """

    def expect_own_bias(length):
        settings = {"rollout_length": length, "sequence_length": length, "num_envs": 128 // length}
        settings |= {"gae_lambda": 0.0, "entropy_coef": ENTROPY_COEF * math.sqrt(9 / 5)}
        agent = lab.train(OPPOSITE_COINS, effort=2, minibatch_size=128, **settings)
        lab.expect({"p(best)": agent.probabilities("X/first")[1]}, {"p(best)": FAVOURITE}, 0.1)

    with lab.blaming(BLANK_POLICY_START, lambda: expect_own_bias(length=32)):
        expect_own_bias(length=2)


COMPONENT_ENTROPY = Fault(
    "the entropy or log-probability of an action is not the sum of its components'",
    "Add up both over all components or dimensions. A mean of either upsets their balance.",
)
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
    with lab.blaming(COMPONENT_ENTROPY, lambda: expect_endless_coin(lab)):
        lab.expect(observed, dict.fromkeys(observed, FAVOURITE), 0.07)


@check(only(PLAIN + MASKED, "ppo", "appo"), COMPONENT_ENTROPY)
def test_multi_discrete_entropy(lab):
    """The entropy bonus holds each component of an action at its own softmax.

    The probe of `entropy_bonus` is played twice in one action, scaled to the same deviation.
    """
    expect_two_coins(lab, TWO_COINS)


TWO_BITS = replace(TWO_COINS, action_space=spaces.MultiBinary(2))


@check(PPO, COMPONENT_ENTROPY)
def test_multi_binary_entropy(lab):
    """The rule of `multi_discrete_entropy` holds for the bits of a MultiBinary action."""
    expect_two_coins(lab, TWO_BITS)


@check(PPO, COMPONENT_ENTROPY)
def test_box_spread(lab):
    """Under a reward of -k * a^2, the entropy bonus holds each variance at entropy_coef / 2k.

    Noise in the reward brings the advantages' deviation to 1 there, as in `entropy_bonus`.
    """

    def expect_spread(probe):
        coefficient = math.sqrt(2 * (1 - probe.NOISE**2) / probe.DIMENSIONS)
        # The clip would hold back the reward's pull but not the bonus's, while the policy moves.
        settings = LONG_ROLLOUTS | {"entropy_coef": coefficient, "clip": 0.95, "effort": 4}
        late = lab.train_unless_refused(probe, **settings).journal.last(1 / 4)
        observed = {"deviation": np.std([step.action for step in late], axis=0).mean()}
        lab.expect(observed, {"deviation": math.sqrt(coefficient / (2 * probe.STEEPNESS))}, 0.1)

    with lab.blaming(COMPONENT_ENTROPY, lambda: expect_spread(NarrowBullseye)):
        expect_spread(Bullseye)


GREEDY_WHILE_TRAINING = Fault(
    "the actor does not explore",
    "While collecting, sample from the policy (for DQN: act at random with probability epsilon).",
)
STALE_ACTOR = Fault(
    "the actor does not follow the learned policy",
    "Send new weights to every actor, and sample from the distribution that the loss trains.",
)


def needs_a_leaning(chance):
    """Sampling from the policy must differ both from greedy play and from play at random."""
    if not 0.6 < max(chance, 1 - chance) < 0.92:
        raise Unsupported("no evidence: the policy is too near to uniform, or to greedy, to tell")


@check(POLICY_GRADIENT + ACTORS, GREEDY_WHILE_TRAINING, STALE_ACTOR, quick=PPO + APPO)
def test_actor_samples_policy(lab):
    """While training, actions are drawn with the policy's own probabilities.

    The env counts the actions of the last quarter of training, on the probe of `entropy_bonus`.
    """
    agent = train_on_coin(lab)
    share = fmean(step.action == 0 for step in agent.journal.last(1 / 4))
    believed = agent.probabilities()[0]
    wrong = {GREEDY_WHILE_TRAINING: {"share": round(believed)}, STALE_ACTOR: {"share": 0.5}}
    lab.expect({"share": share}, {"share": believed}, 0.07, wrong)
    needs_a_leaning(believed)


GREEDY_IS_RANDOM = Fault(
    "the greedy action is sampled",
    "Pass the greedy flag through to the distribution, and switch off dropout and exploration.",
)
SAMPLE_IS_GREEDY = Fault(
    "the sampled action is always the greedy one",
    "Sample from the distribution unless a greedy action was asked for.",
)


@check(POLICY_GRADIENT, GREEDY_IS_RANDOM, SAMPLE_IS_GREEDY, quick=PPO)
def test_greedy_and_sampled(lab):
    """A greedy action is the likeliest, every time. A sampled one follows the probabilities."""
    agent = train_on_coin(lab)
    probabilities = agent.probabilities()
    greedy = sorted({int(agent.act()) for _ in range(50)})
    best = [int(probabilities.argmax())]
    fault = GREEDY_IS_RANDOM if len(greedy) > 1 else None
    lab.require(greedy == best, f"greedy actions {best}", f"greedy actions {greedy}", fault)
    share = fmean(agent.act(greedy=False) == best[0] for _ in range(400))
    wrong = {SAMPLE_IS_GREEDY: {"share": 1.0}}
    lab.expect({"share": share}, {"share": probabilities.max()}, 0.07, wrong)
    needs_a_leaning(probabilities.max())


EPSILON_INVERTED = Fault(
    "epsilon is the chance of acting greedily",
    "Act at random when a uniform draw is below epsilon.",
)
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
        GREEDY_WHILE_TRAINING: share_at(0),
        EPSILON_INVERTED: share_at(0.7),
        STALE_ACTOR: share_at(1),
    }
    lab.expect({"share of the best action": share}, share_at(0.3), 0.05, wrong)


@check(only(EACH_FEATURE, "dqn"), GREEDY_WHILE_TRAINING, EPSILON_INVERTED, STALE_ACTOR, quick=DQN)
def test_epsilon_greedy(lab):
    """With probability epsilon the actor picks any legal action, and otherwise the best.

    One of four actions pays. The env counts it over the second half of training, at epsilon 0.3.
    """
    expect_constant_epsilon(lab)


@check(EACH_FEATURE, GREEDY_IS_RANDOM)
def test_evaluation_is_greedy(lab):
    """The library's own evaluation loop takes the greedy action, and does not explore."""
    agent = train_on_doors(lab) if lab.case.algorithm == "dqn" else train_on_coin(lab)
    _, journal = lab.evaluate(agent, agent.witnessed.probe, 60)
    taken = sorted({step.action for step in journal.steps})
    best, fault = [int(agent.act())], GREEDY_IS_RANDOM if len(taken) > 1 else None
    lab.require(taken == best, f"actions {best}", f"actions {taken}", fault)


EPSILON_OFF_SCHEDULE = Fault(
    "epsilon does not follow its schedule",
    "Recompute epsilon as training goes, from its first value to its last, by env steps.",
)


@check(DQN, EPSILON_OFF_SCHEDULE)
def test_epsilon_schedule(lab):
    """Epsilon moves linearly from its first value to its last, and then stays there.

    It falls from 1 to 0.3 by the middle of the run, on the probe of `epsilon_greedy`. The env
    counts in the second quarter and in the last.
    """
    agent = lab.train(ONE_GOOD_DOOR, final_epsilon=0.3, num_envs=2, rollout_length=32, effort=2)
    quarters = [np.array_split([step.reward for step in copy], 4) for copy in agent.journal.copies]
    shares = np.mean([[quarter.mean() for quarter in copy] for copy in quarters], axis=0)
    observed = {"epsilon at 3/8": (1 - shares[1]) / 0.75, "epsilon at 7/8": (1 - shares[3]) / 0.75}
    expected = {"epsilon at 3/8": 1 - 0.7 * 3 / 4, "epsilon at 7/8": 0.3}
    with lab.blaming(EPSILON_OFF_SCHEDULE, lambda: expect_constant_epsilon(lab)):
        lab.expect(observed, expected, 0.08)

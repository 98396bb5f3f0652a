"""Policy improvement: the agent comes to prefer what pays, and acts as it says it does."""

import math
from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.testing.cases import (
    ACTORS,
    APPO,
    DQN,
    EACH_FEATURE,
    MASKED,
    MASKED_RECURRENT,
    N_STEP,
    PLAIN,
    PPO,
    PRIORITIZED,
    RECURRENT,
    only,
)
from minirl.testing.checks import check
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import Wages

POLICY_GRADIENT = only(EACH_FEATURE, "ppo", "appo")

WORST_ACTION = Fault(
    "the policy prefers the worst action",
    "Check the sign of the policy loss and of the advantage, and that greedy means argmax.",
)
ACTION_MISPLACED = Fault(
    "the policy does not follow the rewards",
    "Check that each action stays beside its own observation and advantage, and that the policy's "
    "parameters get gradients and are in the optimizer.",
)
THREE_DOORS = Mdp(
    {
        state: [finish((1, 0, -1)[(action - best) % 3], action=action) for action in range(3)]
        for best, state in enumerate("ABC")
    },
    starts=["A", "B", "C"],
    actions=3,
)


@check(
    EACH_FEATURE + MASKED_RECURRENT + PRIORITIZED + ACTORS,
    WORST_ACTION,
    ACTION_MISPLACED,
    quick=PLAIN,
)
def test_best_action(lab):
    """The greedy action is the one that pays most.

    Three states have three actions each, which pay 1, 0 and -1 in a different order.
    """
    agent = lab.train(THREE_DOORS)
    paid = [THREE_DOORS.moves(state, agent.act(state))[0].reward for state in "ABC"]
    fault = WORST_ACTION if paid == [-1, -1, -1] else ACTION_MISPLACED
    lab.require(paid == [1, 1, 1], "rewards [1, 1, 1]", f"rewards {paid}", fault, final=False)
    if lab.case.algorithm != "dqn":  # a policy that has learned nothing may be right by luck
        least = min(agent.probabilities(state)[best] for best, state in enumerate("ABC"))
        observed = f"one has probability {least:.2f}"
        lab.require(least > 0.6, "each best action likely", observed, fault, final=False)


IMPATIENT = Fault(
    "the policy sees only immediate rewards",
    "Weight the policy gradient by the advantage, which includes later rewards.",
)
TOO_PATIENT = Fault(
    "the policy ignores the discount",
    "Discount the returns that the policy is trained on, as well as the critic's.",
)
NOW_OR_LATER = Mdp(
    {
        "A": [finish(0.5, action=0), go("Wait", action=1)],
        "B": [finish(1.5, action=0), go("Wait", action=1)],
        "Wait": [finish(2)],
    },
    starts=["A", "B"],
)


@check(EACH_FEATURE + N_STEP, IMPATIENT, TOO_PATIENT, quick=PPO)
def test_delayed_reward(lab):
    """The agent waits for a reward exactly when its discounted worth is the greater.

    Waiting a step pays 2, worth 1 now. Not waiting pays 0.5 in state A and 1.5 in state B.
    """
    agent = lab.train(NOW_OR_LATER)
    waits = {f"waits in {state}": agent.act(state) for state in "AB"}
    wrong = {IMPATIENT: dict.fromkeys(waits, 0), TOO_PATIENT: dict.fromkeys(waits, 1)}
    lab.expect(waits, {"waits in A": 1, "waits in B": 0}, 0, wrong)


NO_ENTROPY_BONUS = Fault(
    "the entropy bonus is missing or has the wrong sign",
    "Subtract entropy_coef times the mean entropy from the loss, and keep its gradient.",
)
ENTROPY_DOMINATES = Fault(
    "the entropy bonus outweighs the policy loss",
    "Take the mean of both terms over the same rows. A sum makes one grow with the batch.",
)
# The best policy under an entropy bonus is softmax(rewards / coefficient). These rewards give
# (0.8, 0.2), where the advantages' deviation is exactly 1: normalising them changes nothing.
FAVOURITE = 0.8
GAP = 1 / math.sqrt(FAVOURITE * (1 - FAVOURITE))
ENTROPY_COEF = GAP / math.log(FAVOURITE / (1 - FAVOURITE))
BIASED_COIN = Mdp({"A": [finish(GAP / 2, action=0), finish(-GAP / 2, action=1)]}, starts=["A"])


def train_on_coin(lab):
    return lab.train(
        BIASED_COIN, entropy_coef=ENTROPY_COEF, num_envs=16, minibatch_size=128, effort=2
    )


RESET_ROWS_NORMALIZED = Fault(
    "advantages are normalised together with rows that are not steps",
    "Take the advantages' mean and deviation over real steps only: without the rows of autoresets, "
    "bootstraps or padding.",
)
ENDLESS_COIN = Mdp({"A": [go("A", GAP / 2, action=0), go("A", -GAP / 2, action=1)]}, starts=["A"])


@check(
    POLICY_GRADIENT, NO_ENTROPY_BONUS, ENTROPY_DOMINATES, RESET_ROWS_NORMALIZED, quick=PPO + APPO
)
def test_entropy_bonus(lab):
    """The entropy bonus holds the policy at softmax(rewards / entropy_coef).

    Two actions pay 1.25 and -1.25, and the coefficient is set for a policy of (0.8, 0.2). There the
    advantages have a deviation of 1, so the answer is the same whether or not they are normalised.
    After a miss, a coin whose episodes never end shows whether the endings are to blame.
    """
    observed = {"p(best)": train_on_coin(lab).probabilities()[0]}
    wrong = {NO_ENTROPY_BONUS: {"p(best)": 1.0}, ENTROPY_DOMINATES: {"p(best)": 0.5}}
    if abs(observed["p(best)"] - FAVOURITE) > 0.05:
        settings = {"gamma": 0.01, "num_envs": 2, "rollout_length": 64, "minibatch_size": 128}
        endless = lab.train(ENDLESS_COIN, entropy_coef=ENTROPY_COEF, effort=2, **settings)
        if abs(endless.probabilities()[0] - FAVOURITE) <= 0.05:
            wrong = {RESET_ROWS_NORMALIZED: observed}
    lab.expect(observed, {"p(best)": FAVOURITE}, 0.05, wrong)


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
    settings = {"rollout_length": 2, "num_envs": 64, "sequence_length": 2, "minibatch_size": 128}
    settings |= {"gae_lambda": 0.0, "entropy_coef": ENTROPY_COEF * math.sqrt(9 / 5)}
    first = lab.train(OPPOSITE_COINS, effort=2, **settings).probabilities("X/first")[1]
    pulled = {BLANK_POLICY_START: {"p(best)": min(first, 0.55)}}
    lab.expect({"p(best)": first}, {"p(best)": FAVOURITE}, 0.1, pulled)


COMPONENT_ENTROPY = Fault(
    "the entropy of a MultiDiscrete action is not the sum of its components'",
    "Add up the entropies of all components, as their log-probabilities are added up.",
)
TWO_COINS = Mdp(
    {"A": [finish(GAP * pays / math.sqrt(2), action=a) for a, pays in enumerate([1, 0, 0, -1])]},
    starts=["A"],
    actions=4,
    action_space=spaces.MultiDiscrete([2, 2]),
)


@check(PPO + APPO, COMPONENT_ENTROPY)
def test_multi_discrete_entropy(lab):
    """The entropy bonus holds each component of an action at its own softmax.

    The probe of `entropy_bonus` is played twice in one action, scaled to the same deviation.
    """
    settings = {"entropy_coef": ENTROPY_COEF / math.sqrt(2), "num_envs": 16, "minibatch_size": 128}
    late = lab.train_unless_refused(TWO_COINS, effort=2, **settings).journal.last(1 / 4)
    shares = np.mean([np.equal(step.action, 0) for step in late], axis=0)
    observed = dict(zip(["first", "second"], shares, strict=True))
    wrong = {COMPONENT_ENTROPY: {name: max(share, FAVOURITE) for name, share in observed.items()}}
    lab.expect(observed, dict.fromkeys(observed, FAVOURITE), 0.07, wrong)


GREEDY_WHILE_TRAINING = Fault(
    "the actor does not explore",
    "While collecting, sample from the policy (for DQN: act at random with probability epsilon).",
)
STALE_ACTOR = Fault(
    "the actor does not follow the learned policy",
    "Send new weights to every actor, and sample from the distribution that the loss trains.",
)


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


EPSILON_INVERTED = Fault(
    "epsilon is the chance of acting greedily",
    "Act at random when a uniform draw is below epsilon.",
)
ONE_GOOD_DOOR = Mdp(
    {"A": [finish(float(action == 2), action=action) for action in range(4)]},
    starts=["A"],
    actions=4,
)


@check(only(EACH_FEATURE, "dqn"), GREEDY_WHILE_TRAINING, EPSILON_INVERTED, STALE_ACTOR, quick=DQN)
def test_epsilon_greedy(lab):
    """With probability epsilon the actor picks any legal action, and otherwise the best.

    One of four actions pays. The env counts it over the second half of training, at epsilon 0.3.
    """
    agent = lab.train(ONE_GOOD_DOOR, epsilon=0.3, num_envs=2, rollout_length=32)
    share = fmean(step.reward for step in agent.journal.last(1 / 2))

    def share_at(epsilon):
        return {"share of the best action": 1 - epsilon + epsilon / 4}

    wrong = {
        GREEDY_WHILE_TRAINING: share_at(0),
        EPSILON_INVERTED: share_at(0.7),
        STALE_ACTOR: share_at(1),
    }
    lab.expect({"share of the best action": share}, share_at(0.3), 0.05, wrong)


EPSILON_OFF_SCHEDULE = Fault(
    "epsilon does not follow its schedule",
    "Recompute epsilon as training goes, from its first value to its last, by env steps.",
)


@check(DQN, EPSILON_OFF_SCHEDULE)
def test_epsilon_schedule(lab):
    """Epsilon moves linearly from its first value to its last.

    It falls from 1 to 0.1, on the probe of `epsilon_greedy`. The env counts in each third.
    """
    agent = lab.train(ONE_GOOD_DOOR, final_epsilon=0.1, num_envs=2, rollout_length=32, effort=1.5)
    thirds = [np.array_split([step.reward for step in copy], 3) for copy in agent.journal.copies]
    shares = np.mean([[third.mean() for third in copy] for copy in thirds], axis=0)
    observed = {"epsilon at 1/2": (1 - shares[1]) / 0.75, "epsilon at 5/6": (1 - shares[2]) / 0.75}
    expected = dict(zip(observed, 1 - 0.9 * np.array([1 / 2, 5 / 6]), strict=True))
    lab.expect(observed, expected, 0.08, {EPSILON_OFF_SCHEDULE: observed})


ONE_ENV_ONLY = Fault(
    "only some envs' data is trained on",
    "Draw minibatches from every env: check how [time, env] is flattened and indexed.",
)


@check(PLAIN + only(MASKED, "ppo"), ONE_ENV_ONLY, quick=DQN)
def test_every_env_counts(lab):
    """Data from every copy of the env is trained on alike.

    Two copies look the same, but pay 1.1 and 1.9. The value learned is the mean.
    """
    agent = lab.train(Wages, num_envs=2, rollout_length=32, minibatch_size=32, effort=0.75)
    value = agent.value()
    nearest_wage = min(Wages.LOW, Wages.HIGH, key=lambda wage: abs(wage - value))
    mean_wage = fmean(step.reward for step in agent.journal.steps)
    lab.expect({"V": value}, {"V": mean_wage}, 0.1, {ONE_ENV_ONLY: {"V": nearest_wage}})

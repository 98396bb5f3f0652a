"""The update rule itself: how many steps it takes, how large, and what weights its data.

An agent trained with a learning rate of 0 shows where the same seed starts from.
"""

from statistics import fmean

import numpy as np

from minirl.testing import Unsupported
from minirl.testing.cases import (
    APPO,
    DQN,
    EACH_FEATURE,
    MASKED,
    PLAIN,
    PPO,
    PRIORITIZED,
    having,
    only,
)
from minirl.testing.checks import check
from minirl.testing.controls import require_repeatable
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import Payday, PayRise, TopPay

# These never end, so a rollout holds the same number of steps under every kind of autoreset.
LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])
SALARY = Mdp({"A": [go("A", 5)]}, starts=["A"], actions=1)


def constant(lr):
    return {"lr": lr, "final_lr": lr}


SCHEDULE_IGNORED = Fault(
    "the learning rate does not follow its schedule",
    "Write the scheduled rate into the optimizer before each round of updates.",
)


@check(EACH_FEATURE, SCHEDULE_IGNORED, quick=PPO)
def test_lr_schedule(lab):
    """A learning rate that falls linearly to 0 takes the agent half as far as a constant one.

    The rate is tiny and the target far off, so every Adam step has the size of the rate.
    """

    def value(lr, final_lr):
        settings = {"epochs": 1, "gradient_steps": 1, "num_envs": 4, "rollout_length": 4}
        settings |= {"minibatch_size": 16, "warmup_steps": 16, "steps": 512}
        return lab.train(SALARY, lr=lr, final_lr=final_lr, **settings).value()

    start = value(0.0, 0.0)
    share = (value(1e-4, 0.0) - start) / max(value(1e-4, 1e-4) - start, 1e-9)
    lab.expect({"share": share}, {"share": 0.5}, 0.12, {SCHEDULE_IGNORED: {"share": 1.0}})


GRADIENT_UNCLIPPED = Fault(
    "the gradient's norm is not clipped",
    "Clip the gradients of all parameters after the backward pass and before the optimizer's step.",
)


@check(EACH_FEATURE, GRADIENT_UNCLIPPED)
def test_gradient_clipping(lab):
    """A gradient is clipped before the optimizer sees it.

    Adam undoes any scaling, until the gradient is smaller than its epsilon. So a limit of 1e-12
    all but stops learning.
    """

    def outputs(lr, limit):
        return lab.train(LEVER, steps=192, **constant(lr), max_grad_norm=limit).outputs()

    start = outputs(0.0, 100)
    tight, loose = (np.abs(outputs(0.003, limit) - start).max() for limit in (1e-12, 100))
    lab.require(loose > 0, "under a wide limit, an agent that learns", "no change at all")

    def control():
        """Whatever else moves the weights, such as a decay, would not take them as far."""
        require_repeatable(lab)
        lab.require(tight > loose / 4, "much of the usual way", f"{tight / loose:.0%} of it")

    with lab.blaming(GRADIENT_UNCLIPPED, control):
        lab.expect({"share of the way": tight / loose}, {"share of the way": 0}, 0.02)


UPDATES_MISCOUNTED = Fault(
    "the number of updates is not the one asked for",
    "Take one optimizer step for every minibatch of every epoch, or for every gradient step.",
)


@check(only(EACH_FEATURE, "ppo", "dqn") + APPO, UPDATES_MISCOUNTED)
def test_update_count(lab):
    """Four times the updates take the agent four times as far.

    As in `lr_schedule`, every step has the same size. PPO gets two epochs of two minibatches.
    """

    def value(lr, factor):
        settings = {"epochs": factor, "gradient_steps": factor**2, "minibatch_size": 32 // factor}
        settings |= {"num_envs": 8, "rollout_length": 4, "warmup_steps": 32, "steps": 768}
        settings |= {"epochs": factor**2} if lab.case.algorithm == "appo" else {}
        return lab.train(SALARY, **constant(lr), **settings).value()

    start = value(0.0, 1)

    def expect_four_times_as_far(lr, factor):
        times = (value(lr, factor) - start) / max(value(2e-5, 1) - start, 1e-9)
        lab.expect({"times as far": times}, {"times as far": 4}, 0.6)

    with lab.blaming(UPDATES_MISCOUNTED, lambda: expect_four_times_as_far(8e-5, factor=1)):
        expect_four_times_as_far(2e-5, factor=2)


WARM_UP_MISCOUNTED = Fault(
    "learning does not start when the warm-up ends",
    "Compare the warm-up with the steps of all envs together, before each round of updates.",
)


@check(DQN, WARM_UP_MISCOUNTED)
def test_warm_up(lab):
    """Nothing is learned during the warm-up, and learning starts after it."""

    def value(steps, lr):
        settings = {"warmup_steps": 512, "num_envs": 8, "rollout_length": 8, **constant(lr)}
        return lab.train(SALARY, steps=steps, **settings).value()

    start = value(64, 0.0)
    learns = {f"learns in {steps} steps": value(steps, 0.01) != start for steps in (384, 640)}
    expected = dict(zip(learns, [False, True], strict=True))

    def control():
        require_repeatable(lab)
        lab.require(lab.train(SALARY).value() != start, "an agent that learns", "no change at all")

    with lab.blaming(WARM_UP_MISCOUNTED, control):
        lab.expect(learns, expected, 0, final=True)


STEP_DROPPED = Fault(
    "the first or last step of each rollout is not trained on",
    "Keep all T steps. The value that closes a rollout is that of one more observation.",
)


@check(PPO + only(MASKED, "ppo"), STEP_DROPPED)
def test_every_step_counts(lab):
    """Every step of a rollout is trained on alike.

    A rollout has two steps that look the same, and the second pays 1.
    """
    agent = lab.train(Payday, rollout_length=2, num_envs=32, gae_lambda=0.0, effort=1.5)
    lab.expect({"V": agent.value()}, {"V": 1}, 0.1, {STEP_DROPPED: [{"V": 0}, {"V": 2}]})


MEDIAN = Fault(
    "values settle on the median reward",
    "Use a squared or Huber loss. An absolute one does not estimate a mean.",
)
UNWEIGHTED = Fault(
    "prioritized samples are not reweighted",
    "Multiply each sample's loss by (N * P)^-beta before taking the mean.",
)
JACKPOT = 0.9  # below 1, where a Huber loss is still quadratic
LOTTERY = Mdp({"A": [finish(JACKPOT), *[finish(0)] * 5]}, starts=["A"])


@check(PLAIN + PRIORITIZED, MEDIAN, UNWEIGHTED, quick=PRIORITIZED)
def test_mean_reward(lab):
    """A value is the mean of a random reward, under prioritized replay too when beta is 1.

    One step in six pays 0.9. Priorities favour that step, and importance weights undo it.
    """
    agent = lab.train(LOTTERY, priority_alpha=1.0, minibatch_size=128, num_envs=16, effort=2)
    chance = fmean(step.reward > 0 for step in agent.journal.steps)
    wrong = {MEDIAN: {"V": 0.0}}
    if lab.case.prioritized:
        # Drawn in proportion to |error|, the two outcomes balance where p (R - V)^2 = (1 - p) V^2.
        wrong[UNWEIGHTED] = {"V": JACKPOT / (1 + np.sqrt((1 - chance) / chance))}
    lab.expect({"V": agent.value()}, {"V": JACKPOT * chance}, 0.04, wrong)


OLD_DATA_KEPT = Fault(
    "old experience is never dropped",
    "When the buffer is full, overwrite its oldest steps. Empty a rollout buffer after each use.",
)


@check(PLAIN + PRIORITIZED + having(DQN, recurrent=True), OLD_DATA_KEPT)
def test_old_data_expires(lab):
    """Experience older than a rollout, or than the replay capacity, is no longer trained on.

    The reward rises from 0.1 to 0.9 after 1,024 steps, and the buffer holds 256.
    """

    def expect_latest_pay(probe):
        value = lab.train(probe, num_envs=8, replay_capacity=256, effort=1.25).value()
        lab.expect({"V": value}, {"V": PayRise.AFTER}, 0.08)

    with lab.blaming(OLD_DATA_KEPT, lambda: expect_latest_pay(TopPay)):
        expect_latest_pay(PayRise)


UNCORRECTED = Fault(
    "values are those of the actors' stale policy",
    "Weight V-trace's TD errors by min(1, pi / mu), with mu from the actor that took the step.",
)
COIN = Mdp({"A": [finish(0.5, action=0), finish(-0.5, action=1)]}, starts=["A"])


@check(APPO, UNCORRECTED, quick=APPO)
def test_off_policy_correction(lab):
    """V-trace values the learner's policy, though the actors play an older one.

    The actors keep their first weights while the learner comes to prefer the action that pays 0.5
    to the one that pays -0.5. The value is that of the policy proportional to min(pi, mu).
    """
    lag = 100 * 2**lab.attempt  # rollouts: more than the run has
    agent = lab.train(COIN, policy_lag=lag, clip=0.9, target_period=1, effort=1.5)
    rewards = np.array([0.5, -0.5])
    # Actors may have played further, but only the first steps were trained on.
    each = agent.task.steps // len(agent.journal.copies)
    share = fmean(step.action == 0 for steps in agent.journal.copies for step in steps[:each])
    behaviour = np.array([share, 1 - share])
    weights = np.minimum(agent.probabilities(), behaviour)
    corrected, uncorrected = np.average(rewards, weights=weights), behaviour @ rewards
    if abs(corrected - uncorrected) < 0.2:
        raise Unsupported("the actors' policy stayed too close to the learner's to tell")
    lab.expect({"V": agent.value()}, {"V": corrected}, 0.07, {UNCORRECTED: {"V": uncorrected}})

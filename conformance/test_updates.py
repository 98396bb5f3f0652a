"""The update rule itself: how far one rollout may move the agent, and what weights its data.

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
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import Payday, PayRise, Push

# These never end, so a rollout holds the same number of steps under every kind of autoreset.
LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])
SALARY = Mdp({"A": [go("A", 5)]}, starts=["A"], actions=1)

# One step from each env, so that a recurrent network too sees a single history.
ONE_ROLLOUT = {"steps": 64, "num_envs": 64, "rollout_length": 1}


def constant(lr):
    return {"lr": lr, "final_lr": lr}


def slowest_rate(gets_there):
    """The lowest learning rate on a ladder that is enough, since networks differ in speed."""
    ladder = 2e-4 * 2.0 ** np.arange(8)
    return next((lr for lr in ladder.tolist() if gets_there(lr)), ladder[-1].item())


UNCLIPPED = Fault(
    "the ratio is not clipped",
    "Take the minimum of ratio * A and clip(ratio) * A, with both bounds, and keep the old "
    "log-probabilities fixed over the epochs.",
)
UNMASKED_LOSS = Fault(
    "the loss scores actions without their mask",
    "Store each step's mask, and apply it when the learner recomputes log-probabilities.",
)
NO_REUSE = Fault(
    "the policy hardly moves over many epochs",
    "Update once for every minibatch of every epoch, and check that the ratio starts at 1.",
)


def many_small_steps(lab, probe=LEVER, rollout=ONE_ROLLOUT, **settings):
    """The good action's probability before and after one rollout, with epochs enough for 0.85."""

    def good_action(lr, **settings):
        return lab.train(probe, **rollout, **constant(lr), **settings).probabilities()[0]

    before = good_action(0.0, epochs=1)
    brisk = slowest_rate(lambda lr: good_action(lr, epochs=10, clip=0.95) > 0.85)
    epochs = 250 * 2**lab.attempt
    return before, good_action(brisk * 10 / epochs, epochs=epochs, **settings)


@check(only(EACH_FEATURE, "ppo"), UNCLIPPED, UNMASKED_LOSS, NO_REUSE, quick=PPO)
def test_ratio_clipping(lab):
    """However many epochs it gets, one rollout moves a probability only as far as the clip range.

    One action pays 1 and the other -1. The gradient stops once the first has risen and the second
    has fallen by the clip range. The steps are small, so that Adam's momentum adds little.
    """
    before, after = many_small_steps(lab, clip=0.3)
    limit = max(1.3 * before, 1 - 0.7 * (1 - before))
    # Without clipping there is no resting point: the policy is wherever the last epoch left it.
    wrong = {UNCLIPPED: {"p": max(after, 0.88)}, NO_REUSE: {"p": before}}
    if lab.case.masked:
        # Unmasked, the never-legal action takes as much probability as the bad one.
        wrong[UNMASKED_LOSS] = {"p": limit / (limit + (1 - limit) / 2)}
    lab.expect({"p": after}, {"p": limit + 0.01}, 0.04, wrong)


WRONG_MASK = Fault(
    "the loss scores actions under another mask than the actor had",
    "Store the mask from before each step, and flatten and shuffle it with the other columns.",
)
NARROW_OR_WIDE = Mdp(
    {
        state: [go(to, 1 if a == 0 else -1, action=a) for a in range(legal) for to in "AB"]
        for state, legal in {"A": 2, "B": 8}.items()
    },
    starts=["A"],
    actions=8,
)


@check(only(MASKED, "ppo"), WRONG_MASK)
def test_mask_in_loss(lab):
    """The loss scores each action under the mask of its own step, so every ratio starts at 1.

    Two states have 2 and 8 legal actions, and follow each other at random. As in `ratio_clipping`,
    a narrow clip range then holds the policy still. A ratio that starts far from 1 lets it run.
    """
    rollout = {"steps": 64, "gamma": 0.1}
    before, after = many_small_steps(lab, NARROW_OR_WIDE, rollout, clip=0.05)
    lab.expect({"p": after}, {"p": 1.05 * before}, 0.1, {WRONG_MASK: {"p": max(after, 0.8)}})


RATIO_OF_A_PART = Fault(
    "the ratio is not that of the whole action",
    "Sum the log-probabilities over an action's dimensions, and clip that one ratio.",
)


def best_shift(clip):
    """How many deviations the clipped objective moves a Gaussian, if the advantage is its noise."""
    noise, shifts = np.linspace(-5, 5, 1001), np.linspace(0, 3, 301)[:, None]
    ratios = np.exp(shifts * noise - shifts**2 / 2)
    objective = np.minimum(ratios * noise, ratios.clip(1 - clip, 1 + clip) * noise)
    return shifts[np.argmax(objective @ np.exp(-(noise**2) / 2)), 0]


@check(PPO, RATIO_OF_A_PART, NO_REUSE)
def test_box_ratio_clipping(lab):
    """The clip range limits the ratio of a whole continuous action, not of each dimension.

    The reward is the sum of 16 dimensions. After many epochs on one rollout, the next rollout's
    rewards have moved by the number of deviations at which the clipped objective is highest.
    """
    settings = {"num_envs": 8, "rollout_length": 128, "minibatch_size": 1024, "gamma": 0.01}
    settings |= {"steps": 2048, "epochs": 60 * 2**lab.attempt, "clip": 0.1, **constant(5e-4)}
    copies = lab.train_unless_refused(Push, **settings).journal.copies
    first, second = np.hsplit(np.array([[s.reward for s in steps[:256]] for steps in copies]), 2)
    shift = (second.mean() - first.mean()) / first.std()
    wrong = {RATIO_OF_A_PART: {"shift": max(shift, 1.2)}, NO_REUSE: {"shift": 0}}
    lab.expect({"shift": shift}, {"shift": best_shift(0.1)}, 0.25, wrong)


NO_KL_STOP = Fault(
    "the KL stop does not stop",
    "Estimate the KL as the mean of (ratio - 1) - log(ratio), and leave both loops on it.",
)
EARLY_KL_STOP = Fault(
    "the KL stop comes too early", "Compare the mean KL over the rows with the target, not its sum."
)


@check(only(EACH_FEATURE, "ppo"), NO_KL_STOP, EARLY_KL_STOP)
def test_kl_stop(lab):
    """With a KL target, one rollout moves the policy about that far, and no further.

    The clip range is too wide to matter. Libraries stop at between 1 and 1.5 times the target.
    """
    lab.needs_extras("target_kl")
    old, new = (np.array([p, 1 - p]) for p in many_small_steps(lab, clip=0.95, target_kl=0.05))
    kl = old @ np.log(old / new)
    fault = NO_KL_STOP if kl > 0.05 else EARLY_KL_STOP
    lab.require(0.03 < kl < 0.12, "KL from 0.05 to 0.075", f"KL {kl:.3f}", fault, final=False)


VALUE_UNCLIPPED = Fault(
    "the value is not clipped around its old estimate",
    "Clip the change from the value stored in the rollout, not the value itself.",
)


@check(only(EACH_FEATURE, "ppo"), VALUE_UNCLIPPED)
def test_value_clipping(lab):
    """With value clipping, each rollout moves a value only as far as the clip range.

    Every step pays 5, and two rollouts get many small updates each, with a range of 0.5.
    """

    def value(lr, epochs, rollouts=1, value_clip=0.5):
        settings = ONE_ROLLOUT | constant(lr) | {"steps": 64 * rollouts, "epochs": epochs}
        return lab.train(SALARY, **settings, value_clip=value_clip).value()

    before = value(0.0, epochs=1)
    brisk = slowest_rate(lambda lr: value(lr, epochs=10, value_clip=100) > before + 0.8)
    epochs = 150 * 2**lab.attempt
    moved = value(brisk * 10 / epochs, epochs, rollouts=2) - before
    holds = 0.9 < moved < 1.4
    lab.require(holds, "V moves by 1", f"V moved by {moved:.2f}", VALUE_UNCLIPPED, final=False)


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
    share = tight / max(loose, 1e-9)
    wrong = {GRADIENT_UNCLIPPED: {"share of the way": max(share, 0.1)}}
    lab.expect({"share of the way": share}, {"share of the way": 0}, 0.02, wrong)


UPDATES_MISCOUNTED = Fault(
    "the number of updates is not the one asked for",
    "Take one optimizer step for every minibatch of every epoch, or for every gradient step.",
)


@check(only(EACH_FEATURE, "ppo", "dqn"), UPDATES_MISCOUNTED)
def test_update_count(lab):
    """Four times the updates take the agent four times as far.

    As in `lr_schedule`, every step has the same size. PPO gets two epochs of two minibatches.
    """

    def value(lr, factor):
        settings = {"epochs": factor, "gradient_steps": factor**2, "minibatch_size": 32 // factor}
        settings |= {"num_envs": 8, "rollout_length": 4, "warmup_steps": 32, "steps": 768}
        return lab.train(SALARY, **constant(lr), **settings).value()

    start = value(0.0, 1)
    times = (value(2e-5, 2) - start) / max(value(2e-5, 1) - start, 1e-9)
    wrong = {UPDATES_MISCOUNTED: {"times as far": times}}
    lab.expect({"times as far": times}, {"times as far": 4}, 0.6, wrong)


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
    value = agent.value()
    lab.expect({"V": value}, {"V": 1}, 0.1, {STEP_DROPPED: {"V": 2 * (value > 1)}})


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
    agent = lab.train(PayRise, replay_capacity=256, effort=1.25)
    value = agent.value()
    anywhere_short = float(np.clip(value, PayRise.BEFORE, PayRise.AFTER - 0.25))
    lab.expect({"V": value}, {"V": PayRise.AFTER}, 0.08, {OLD_DATA_KEPT: {"V": anywhere_short}})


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

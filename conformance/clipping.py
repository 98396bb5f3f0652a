"""PPO's brakes: how far one rollout may move the policy and the critic.

An agent trained with a learning rate of 0 shows where the same seed starts from.
"""

import numpy as np

from minirl.rules import faults
from minirl.testing.cases import EACH_FEATURE, MASKED, PPO, only
from minirl.testing.checks import check
from minirl.testing.controls import require_repeatable
from minirl.testing.mdp import Mdp, go
from minirl.testing.probes import Push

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


def many_small_steps(lab, probe=LEVER, rollout=ONE_ROLLOUT, paced_on=None, **settings):
    """The good action's probability before and after one rollout, with epochs enough for 0.85."""

    def good_action(probe, lr, **settings):
        return lab.train(probe, **rollout, **constant(lr), **settings).probabilities()[0]

    before = good_action(probe, 0.0, epochs=1)
    brisk = slowest_rate(lambda lr: good_action(paced_on or probe, lr, epochs=10, clip=0.95) > 0.85)
    epochs = 250 * 2**lab.attempt
    return before, good_action(probe, brisk * 10 / epochs, epochs=epochs, **settings)


@check(only(EACH_FEATURE, "ppo"), quick=PPO)
def ratio_clipping(lab):
    """One action pays 1 and the other -1. The gradient stops once the first has risen and the
    second has fallen by the clip range. The steps are small, so that Adam's momentum adds
    little."""
    before, after = many_small_steps(lab, clip=0.3)
    limit = max(1.3 * before, 1 - 0.7 * (1 - before))
    # A narrower clip range than was asked for holds the policy back too, but not this far.
    wrong = {faults.NO_REUSE: {"p": before}} if abs(after - before) < 0.02 else {}
    if after > limit + 0.05:  # unclipped, it ends where a range that is too wide to matter does
        wrong[faults.NO_CLIP] = {"p": many_small_steps(lab, clip=0.95)[1]}
    if lab.case.masked:
        # Unmasked, the never-legal action takes as much probability as the bad one.
        wrong[faults.LOSS_MASK] = {"p": limit / (limit + (1 - limit) / 2)}
    lab.expect({"p": after}, {"p": limit + 0.01}, 0.04, wrong)


GAMBLE = Mdp(
    {
        "A": [go("A", reward, action=0) for reward in (4, 4, 4, -4)]
        + [go("A", action=action) for action in (1, 2, 3)]
    },
    starts=["A"],
    actions=4,
)


@check(only(EACH_FEATURE, "ppo"), rule="clip_above")
def pessimistic_bound(lab):
    """The clip frees a step from gaining beyond the range, but never from losing.

    One action of four mostly pays 4, and sometimes -4. Its losses hold it at the top of its own
    range. If those were clipped too, it would rise until the others reach the bottom of theirs.
    """
    rollout = {"steps": 512, "num_envs": 64, "minibatch_size": 512, "gamma": 0.01}
    before, after = many_small_steps(lab, GAMBLE, rollout, paced_on=LEVER, clip=0.5)
    wrong = {faults.CLIPPED_LOSSES: {"p": 1 - 0.5 * (1 - before)}}
    lab.expect({"p": after}, {"p": 1.5 * before}, 0.07, wrong)


NARROW_OR_WIDE = Mdp(
    {
        state: [go(to, 1 if a == 0 else -1, action=a) for a in range(legal) for to in "AB"]
        for state, legal in {"A": 2, "B": 8}.items()
    },
    starts=["A"],
    actions=8,
)


@check(only(MASKED, "ppo"), rule="loss_mask")
def mask_in_loss(lab):
    """The loss scores each action under the mask of its own step, so every ratio starts at 1.

    Two states have 2 and 8 legal actions, and follow each other at random. As in `ratio_clipping`,
    a narrow clip range then holds the policy still. A ratio that starts far from 1 lets it run.
    """

    def expect_still(probe):
        before, after = many_small_steps(lab, probe, {"steps": 64, "gamma": 0.1}, clip=0.05)
        lab.expect({"p": after}, {"p": 1.05 * before}, 0.1)
        lab.require(after != before, "a policy that learns", "no change at all")

    with lab.blaming(faults.LOSS_MASK, lambda: expect_still(LEVER)):  # whose mask never changes
        expect_still(NARROW_OR_WIDE)


def best_shift(clip):
    """How many deviations the clipped objective moves a Gaussian, if the advantage is its noise."""
    noise, shifts = np.linspace(-5, 5, 1001), np.linspace(0, 3, 301)[:, None]
    ratios = np.exp(shifts * noise - shifts**2 / 2)
    objective = np.minimum(ratios * noise, ratios.clip(1 - clip, 1 + clip) * noise)
    return shifts[np.argmax(objective @ np.exp(-(noise**2) / 2)), 0]


@check(PPO)
def box_ratio_clipping(lab):
    """The reward is the sum of 16 dimensions. After many epochs on one rollout, the next rollout's
    rewards have moved by the number of deviations at which the clipped objective is highest."""
    settings = {"num_envs": 8, "rollout_length": 128, "minibatch_size": 1024, "gamma": 0.01}
    settings |= {"steps": 2048, "epochs": 60 * 2**lab.attempt, "clip": 0.1, **constant(5e-4)}
    copies = lab.train_unless_refused(Push, **settings).journal.copies
    first, second = np.hsplit(np.array([[s.reward for s in steps[:256]] for steps in copies]), 2)
    shift = (second.mean() - first.mean()) / first.std()
    # If each of the 16 dimensions moves that far, their sum moves four times as many deviations.
    wrong = {faults.RATIO_OF_A_PART: {"shift": 4 * best_shift(0.1)}, faults.NO_REUSE: {"shift": 0}}
    lab.expect({"shift": shift}, {"shift": best_shift(0.1)}, 0.25, wrong)


@check(only(EACH_FEATURE, "ppo"))
def kl_stop(lab):
    """The clip range is too wide to matter. Libraries stop at between 1 and 1.5 times the
    target."""
    lab.needs_extras("target_kl")

    def distance(**target):
        old, new = (np.array([p, 1 - p]) for p in many_small_steps(lab, clip=0.95, **target))
        return old @ np.log(old / new)

    def control():
        lab.require(distance() > 0.12, "without a target, a larger KL", "a smaller one")

    kl = distance(target_kl=0.05)
    with lab.blaming(faults.NO_KL_STOP if kl > 0.05 else faults.EARLY_KL_STOP, control):
        lab.require(0.03 < kl < 0.12, "KL from 0.05 to 0.075", f"KL {kl:.3f}", final=False)


@check(only(EACH_FEATURE, "ppo"))
def value_clipping(lab):
    """Every step pays 5, and two rollouts get many small updates each, with a range of 0.5."""

    def value(lr, epochs, rollouts=1, value_clip=0.5):
        settings = ONE_ROLLOUT | constant(lr) | {"steps": 64 * rollouts, "epochs": epochs}
        return lab.train(SALARY, **settings, value_clip=value_clip).value()

    before = value(0.0, epochs=1)
    brisk = slowest_rate(lambda lr: value(lr, epochs=10, value_clip=100) > before + 0.8)
    epochs = 150 * 2**lab.attempt
    moved = value(brisk * 10 / epochs, epochs, rollouts=2) - before

    def control():
        require_repeatable(lab)
        free = value(0.01, epochs, rollouts=2, value_clip=None) - before
        lab.require(free > 1.4, "without the clip, V moves further", f"V moved by {free:.2f}")

    with lab.blaming(faults.VALUE_UNCLIPPED, control):
        lab.require(0.9 < moved < 1.4, "V moves by 1", f"V moved by {moved:.2f}", final=False)

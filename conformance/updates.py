"""The update rule itself: how many steps it takes, how large, and what weights its data.

An agent trained with a learning rate of 0 shows where the same seed starts from.
"""

from statistics import fmean

import numpy as np

from minirl.rules import faults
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
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import Payday, PayRise, TopPay
from minirl.testing.verdicts import Crash, Unread

# These never end, so a rollout holds the same number of steps under every kind of autoreset.
LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])
SALARY = Mdp({"A": [go("A", 5)]}, starts=["A"], actions=1)


def constant(lr):
    return {"lr": lr, "final_lr": lr}


@check(EACH_FEATURE, quick=PPO)
def lr_schedule(lab):
    """The rate is tiny and the target far off, so every Adam step has the size of the rate."""

    def value(lr, final_lr):
        settings = {"epochs": 1, "gradient_steps": 1, "num_envs": 4, "rollout_length": 4}
        settings |= {"minibatch_size": 16, "warmup_steps": 16, "steps": 512}
        return lab.train(SALARY, lr=lr, final_lr=final_lr, **settings).value()

    start = value(0.0, 0.0)
    share = (value(1e-4, 0.0) - start) / max(value(1e-4, 1e-4) - start, 1e-9)
    lab.expect({"share": share}, {"share": 0.5}, 0.12, {faults.SCHEDULE_IGNORED: {"share": 1.0}})


@check(EACH_FEATURE)
def gradient_clipping(lab):
    """Adam undoes any scaling, until the gradient is smaller than its epsilon. So a limit of 1e-12
    all but stops learning."""

    def outputs(lr, limit):
        return lab.train(LEVER, steps=192, **constant(lr), max_grad_norm=limit).outputs()

    start = outputs(0.0, 100)
    tight, loose = (np.abs(outputs(0.003, limit) - start).max() for limit in (1e-12, 100))
    lab.require(loose > 0, "under a wide limit, an agent that learns", "no change at all")

    def control():
        """Whatever else moves the weights, such as a decay, would not take them as far."""
        require_repeatable(lab)
        lab.require(tight > loose / 4, "much of the usual way", f"{tight / loose:.0%} of it")

    with lab.blaming(faults.IDLE_GRADIENT_CLIP, control):
        lab.expect({"share of the way": tight / loose}, {"share of the way": 0}, 0.02)


@check(only(EACH_FEATURE, "ppo", "dqn") + APPO, quick=PLAIN)
def update_count(lab):
    """As in `lr_schedule`, every step has the same size. PPO gets two epochs of two minibatches."""

    def value(lr, factor):
        settings = {"epochs": factor, "gradient_steps": factor**2, "minibatch_size": 32 // factor}
        settings |= {"num_envs": 8, "rollout_length": 4, "warmup_steps": 32, "steps": 768}
        settings |= {"epochs": factor**2} if lab.case.algorithm == "appo" else {}
        return lab.train(SALARY, **constant(lr), **settings).value()

    start = value(0.0, 1)

    def expect_four_times_as_far(lr, factor):
        times = (value(lr, factor) - start) / max(value(2e-5, 1) - start, 1e-9)
        lab.expect({"times as far": times}, {"times as far": 4}, 0.6)

    with lab.blaming(faults.UPDATES_MISCOUNTED, lambda: expect_four_times_as_far(8e-5, factor=1)):
        expect_four_times_as_far(2e-5, factor=2)


@check(only(EACH_FEATURE, "ppo"), quick=PPO)
def short_minibatch(lab):
    """Rollouts of 65 steps go into minibatches of 32, with advantages normalised if the library
    can. The control has 66 steps, which leave two rows.
    """

    def require_learning(num_envs, rollout_length):
        settings = {"num_envs": num_envs, "rollout_length": rollout_length, "minibatch_size": 32}
        if "normalize_advantages" in lab.bench.extras():
            settings["normalize_advantages"] = True
        expected = "an agent that prefers the action which pays"
        try:
            agent = lab.train_unless_refused(LEVER, effort=0.25, **settings)
            best = agent.probabilities()[0]
        except Crash as crash:  # such as a NaN
            lab.require(False, expected, str(crash).partition("\n")[0])
        lab.require(best > 0.6, expected, f"its probability is {best:.2f}", final=False)

    lab.needs_discrete()
    lab.train(LEVER, steps=64).probabilities()  # a trainer that always crashes breaks no rule here
    with lab.blaming(faults.LONE_ROW, lambda: require_learning(6, 11)):
        require_learning(5, 13)


@check(DQN)
def warm_up(lab):

    def value(steps, lr):
        settings = {"warmup_steps": 512, "num_envs": 8, "rollout_length": 8, **constant(lr)}
        return lab.train(SALARY, steps=steps, **settings).value()

    start = value(64, 0.0)
    learns = {f"learns in {steps} steps": value(steps, 0.01) != start for steps in (384, 640)}
    expected = dict(zip(learns, [False, True], strict=True))

    def control():
        require_repeatable(lab)
        lab.require(lab.train(SALARY).value() != start, "an agent that learns", "no change at all")

    with lab.blaming(faults.WARM_UP_MISCOUNTED, control):
        lab.expect(learns, expected, 0, final=True)


@check(PPO + only(MASKED, "ppo"), rule="row_use")
def every_step_counts(lab):
    """Every step of a rollout is trained on alike.

    A rollout has two steps that look the same, and the second pays 1.
    """
    agent = lab.train(Payday, rollout_length=2, num_envs=32, gae_lambda=0.0, effort=1.5)
    lab.expect({"V": agent.value()}, {"V": 1}, 0.1, {faults.UNEVEN_USE: [{"V": 0}, {"V": 2}]})


JACKPOT = 0.9  # below 1, where a Huber loss is still quadratic
LOTTERY = Mdp({"A": [finish(JACKPOT), *[finish(0)] * 5]}, starts=["A"])


@check(PLAIN + PRIORITIZED, quick=PRIORITIZED)
def mean_reward(lab):
    """One step in six pays 0.9. Priorities favour that step, and importance weights undo it."""
    agent = lab.train(LOTTERY, priority_alpha=1.0, minibatch_size=128, num_envs=16, effort=2)
    chance = fmean(step.reward > 0 for step in agent.journal.steps)
    wrong = {faults.MEDIAN: {"V": 0.0}}
    if lab.case.prioritized:
        # Drawn in proportion to |error|, the two outcomes balance where p (R - V)^2 = (1 - p) V^2.
        wrong[faults.IDLE_WEIGHTS] = {"V": JACKPOT / (1 + np.sqrt((1 - chance) / chance))}
    lab.expect({"V": agent.value()}, {"V": JACKPOT * chance}, 0.04, wrong)


@check(PLAIN + PRIORITIZED + having(DQN, recurrent=True))
def old_data_expires(lab):
    """The reward rises from 0.1 to 0.9 after 1,024 steps, and the buffer holds 256."""

    def expect_latest_pay(probe):
        value = lab.train(probe, num_envs=8, replay_capacity=256, effort=1.25).value()
        lab.expect({"V": value}, {"V": PayRise.AFTER}, 0.08)

    with lab.blaming(faults.OLD_DATA_KEPT, lambda: expect_latest_pay(TopPay)):
        expect_latest_pay(PayRise)


COIN = Mdp({"A": [finish(0.5, action=0), finish(-0.5, action=1)]}, starts=["A"])


@check(APPO, rule="vtrace_weights", quick=APPO)
def off_policy_correction(lab):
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
        raise Unread("the actors' policy stayed too close to the learner's to tell")
    lab.expect({"V": agent.value()}, {"V": corrected}, 0.07, {faults.NO_VTRACE: {"V": uncorrected}})

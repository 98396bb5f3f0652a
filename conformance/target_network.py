"""Target networks, judged by behaviour: one exists if it lags and then catches up."""

from itertools import pairwise

import numpy as np

from minirl.rules import faults
from minirl.testing.cases import ACTORS, APPO, DQN, EACH_FEATURE, TWO_LEARNERS, only
from minirl.testing.checks import check
from minirl.testing.mdp import Mdp, cut, go

WITH_TARGET = only(EACH_FEATURE + TWO_LEARNERS, "appo", "dqn") + ACTORS


LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])
SALARY = Mdp({"A": [go("A", 1)]}, starts=["A"], actions=1)
# A recurrent agent is read at an episode's start, so it has to see many of those.
SALARY_WITH_CUTS = Mdp({"A": [go("A", 1), cut("A", 1)]}, starts=["A"], actions=1)
PERIOD, NEVER = 8, 10**6


def watch_learners(lab, **settings):
    """Each learner's snapshots, one for each update."""
    agent = lab.train(
        LEVER,
        watch=("A",),
        steps=40 * 64 * lab.case.learners,
        rollout_length=8,
        target_period=PERIOD,
        epochs=1,
        gradient_steps=1,
        lr=0.002,
        final_lr=0.002,
        **settings,
    )
    learners = agent.snapshots()
    having = sum(all(s.target is not None for s in snapshots) for snapshots in learners)
    expected = f"a target network on {lab.case.learners} of {lab.case.learners} learners"
    lab.require(
        having == lab.case.learners,
        expected,
        f"on {having} of {len(learners)}",
        faults.MISSING_TARGET,
    )
    first, *_, last = learners[0]
    observed = f"no change in {last.updates} updates"
    lab.require(gap(first.online, last.online) > 0, "an online network that learns", observed)
    return learners


def gap(first, second):
    return np.abs(first - second).max()


def refreshes(snapshots):
    """The pairs of successive snapshots between which the target changed."""
    return [(old, new) for old, new in pairwise(snapshots) if gap(old.target, new.target) > 1e-6]


@check(WITH_TARGET, rule="target_refresh", quick=APPO + DQN + only(TWO_LEARNERS, "appo"))
def target_lags(lab):
    """Every learner has a target network, which stands still while the online network learns."""
    for snapshots in watch_learners(lab):
        moves, updates = len(refreshes(snapshots)), snapshots[-1].updates
        observed = f"it changed {moves} times in {updates} updates"
        lab.require(
            moves < 0.75 * len(snapshots), "a target that mostly rests", observed, faults.NO_LAG
        )


@check(WITH_TARGET, quick=APPO + DQN + only(TWO_LEARNERS, "appo"))
def target_period(lab):
    expected = f"a refresh every {PERIOD} updates"
    for snapshots in watch_learners(lab):
        times = [new.updates for _, new in refreshes(snapshots)]
        observed = f"refreshes at updates {times}, of {snapshots[-1].updates}"
        lab.require(len(times) > 0, expected, observed, faults.NEVER_REFRESHED)
        # A refresh is seen only at the next snapshot.
        blur = max(new.updates - old.updates for old, new in pairwise(snapshots))
        gaps = np.diff(times)
        holds = len(gaps) > 0 and all(abs(gaps - PERIOD) < blur)
        lab.require(
            holds,
            expected,
            observed,
            faults.NO_LAG if all(gaps == 1) and len(gaps) else faults.WRONG_PERIOD,
        )


def require_caught_up(lab, learners):
    for snapshots in learners:
        seen = refreshes(snapshots)
        lab.require(len(seen) > 0, "some refresh", "none", faults.NEVER_REFRESHED)
        for old, new in seen:
            # The copy was made somewhere between the two snapshots.
            behind, allowed = gap(new.target, new.online), 1.5 * gap(old.online, new.online) + 1e-5
            expected = f"outputs within {allowed:.2g} of the online network's"
            observed = f"{behind:.2g} away, after the refresh at update {new.updates}"
            lab.require(behind <= allowed, expected, observed, faults.PARTIAL_COPY)


@check(WITH_TARGET, rule="target_refresh", quick=APPO + DQN)
def target_catches_up(lab):
    """A refresh makes the target network give what the online network gave at that moment."""
    require_caught_up(lab, watch_learners(lab))


@check(APPO + DQN)
def target_copies_statistics(lab):
    require_caught_up(lab, watch_learners(lab, batch_norm=True))


@check(APPO + DQN)
def target_starts_equal(lab):
    agent = lab.train(LEVER, watch=("A",), steps=256, target_period=NEVER, lr=0.0)
    first = agent.snapshots()[0][0]
    lab.require(first.target is not None, "a target network", "none", faults.MISSING_TARGET)
    apart = gap(first.target, first.online)
    lab.require(apart < 1e-6, "equal outputs", f"outputs {apart:.2g} apart", faults.UNSYNCED_START)


def expect_hard_copies_pace(lab):
    period = 64 * 2**lab.attempt  # updates: enough to fit each new target
    settings = {"gamma": 0.8, "target_period": period, "sequence_length": 1}
    probe = SALARY_WITH_CUTS if lab.case.recurrent else SALARY
    start = lab.train(probe, steps=128, lr=0.0, **settings).value()
    steps = (3 * period - 8) * 16  # 16 steps to an update
    agent = lab.train(probe, steps=steps, lr=0.01, final_lr=0.005, **settings)

    def after(backups):
        return {"Q": 5 + 0.8**backups * (start - 5)}

    wrong = {faults.NEVER_REFRESHED: after(1), faults.UNUSED_TARGET: after(np.inf)}
    lab.expect({"Q": agent.value()}, after(3), 0.15, wrong)


@check(only(EACH_FEATURE, "dqn"), rule="bootstrap", quick=DQN)
def target_paces_values(lab):
    """A value travels one step for each refresh of the target network.

    Every step pays 1 and leads back to the same state, with gamma 0.8. Training stops just before
    the third refresh, when Q has been through Q = 1 + gamma * Q three times.
    """
    expect_hard_copies_pace(lab)


@check(DQN)
def soft_target(lab):
    """On the probe of `target_paces_values`, the distance to the true value then shrinks by the
    share tau * (1 - gamma) at each refresh."""
    tau, updates = 0.02 / 2**lab.attempt, 200 * 2**lab.attempt
    settings = {"gamma": 0.8, "target_period": 1, "target_tau": tau}
    start = lab.train(SALARY, steps=128, lr=0.0, **settings).value()
    value = lab.train(SALARY, steps=16 * updates, lr=0.01, final_lr=0.01, **settings).value()
    expected = 5 + 0.8 * (start - 5) * (1 - 0.2 * tau) ** updates
    with lab.blaming(faults.WRONG_TAU, lambda: expect_hard_copies_pace(lab)):
        lab.expect({"Q": value}, {"Q": expected}, 0.4)


@check(only(EACH_FEATURE, "appo"), quick=APPO)
def target_anchors_policy(lab):
    """One action pays 1 and the other -1. With the target never refreshed, the better action gains
    no more than the clip range, however many rollouts follow. Clipped against the actor, it reaches
    1."""
    settings = {"target_period": NEVER, "clip": 0.2}
    before = lab.train(LEVER, steps=128, lr=0.0, **settings).probabilities()[0]
    after = lab.train(LEVER, lr=0.002, effort=1.5, **settings).probabilities()[0]
    limit = max(1.2 * before, 1 - 0.8 * (1 - before))
    lab.expect({"p": after}, {"p": limit + 0.04}, 0.1, {faults.UNUSED_TARGET: {"p": 1.0}})

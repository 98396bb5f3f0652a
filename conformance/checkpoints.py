"""Checkpoints: a loaded agent is the saved one, and a resumed run is the run that was stopped."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing.cases import APPO, DQN, EACH_FEATURE, MASKED_RECURRENT, PLAIN, PPO, RECURRENT
from minirl.testing.checks import check
from minirl.testing.mdp import END, Mdp, finish, go

TWO_STEPS = Mdp({"A": [go("B")], "B": [finish(1, action=0), finish(-1, action=1)]}, starts=["A"])
FAR_FROM_ZERO = replace(
    TWO_STEPS,
    observation_space=spaces.Box(0, 200, (1,), np.float32),
    observations={s: np.float32([x]) for s, x in {"A": 99, "B": 101, END: 100}.items()},
)


def require_same_after_reload(lab, agent, fault=None):
    loaded = lab.reload(agent)
    for state in "AB":
        saved, got = (np.append(a.outputs(state), a.act(state)) for a in (agent, loaded))
        lab.require(np.allclose(saved, got, atol=1e-5), f"{saved}", f"{got}", fault)


def require_plain_reload(lab):
    require_same_after_reload(lab, lab.train(TWO_STEPS, steps=384), faults.WEIGHTS_LOST)


@check(EACH_FEATURE + MASKED_RECURRENT, quick=PLAIN + RECURRENT)
def save_and_load(lab):
    lab.needs("load")
    require_plain_reload(lab)


@check(PPO, quick=PPO)
def save_keeps_normalizer(lab):
    lab.needs("load")
    agent = lab.train(FAR_FROM_ZERO, steps=384, normalize_observations=True)
    with lab.blaming(faults.STATISTICS_LOST, lambda: require_plain_reload(lab)):
        require_same_after_reload(lab, agent)


HIGH_STAKES = Mdp({"A": [go("B")], "B": [finish(20, action=0), finish(0, action=1)]}, starts=["A"])


@check(PPO)
def save_keeps_reward_scale(lab):
    lab.needs("load")
    agent = lab.train(HIGH_STAKES, steps=384, normalize_rewards=True)
    with lab.blaming(faults.SCALE_LOST, lambda: require_plain_reload(lab)):
        require_same_after_reload(lab, agent)


# With one state, one action and one reward, every batch is the same: a run is then a function of
# its first weights alone, and does not care that envs start new episodes after a resume.
SALARY = Mdp({"A": [go("A", 0.5)]}, starts=["A"], actions=1)
ROLLOUT = 64
STOP, FINISH = 22 * ROLLOUT, 25 * ROLLOUT


def train_steadily(lab, steps, **settings):
    lab.needs("resume")
    steady = {"lr": 0.01, "final_lr": 0.01, "epochs": 1, "gradient_steps": 1, "target_period": 16}
    return lab.train(SALARY, steps=steps, num_envs=8, rollout_length=8, **steady, **settings)


@check(EACH_FEATURE, quick=PPO, contract=True)
def resume_counts_on(lab):
    resumed = lab.resume(train_steadily(lab, STOP), FINISH)
    taken = {"steps": len(resumed.journal.steps)}
    wrong = {faults.COUNTER_LOST: {"steps": FINISH}}
    lab.expect(taken, {"steps": FINISH - STOP}, 2 * ROLLOUT, wrong, final=True)


@check(PLAIN, quick=PLAIN)
def resume_continues(lab):
    """Every batch of this probe is the same, so nothing random stands between the two runs."""
    lab.needs_discrete()  # a continuous action is never the same twice
    stopped = train_steadily(lab, STOP)
    resumed, unbroken = lab.resume(stopped, FINISH), train_steadily(lab, FINISH)
    got, wanted = resumed.value(), unbroken.value()
    lab.require(wanted != stopped.value(), "an agent that learns", "no change at all")

    def control():
        """A run repeats, and the two parts together are as long as the whole."""
        again = train_steadily(lab, FINISH, take=1).value()
        lab.require(abs(again - wanted) < 1e-3, f"V = {wanted:.4f}", f"V = {again:.4f}")
        parts = len(stopped.journal.steps + resumed.journal.steps)
        lab.expect({"steps": parts}, {"steps": len(unbroken.journal.steps)}, 2 * ROLLOUT)

    with lab.blaming(faults.STATE_LOST, control):
        lab.require(abs(got - wanted) < 1e-3, f"V = {wanted:.4f}", f"V = {got:.4f}")


FAR_OFF = Mdp({"A": [go("A", 5)]}, starts=["A"], actions=1)


@check(PLAIN)
def resume_keeps_schedule(lab):
    """As in `lr_schedule`, each step has the size of the rate. A run is extended to twice its
    length, so the rate falls from a half to 0, and takes the agent half as far as the first part
    did."""
    lab.needs("resume")
    settings = {"epochs": 1, "gradient_steps": 1, "num_envs": 4, "rollout_length": 4}
    settings |= {"minibatch_size": 16, "warmup_steps": 16, "target_period": 1000, "steps": 512}
    start = lab.train(FAR_OFF, lr=0.0, **settings | {"steps": 32}).value()
    stopped = lab.train(FAR_OFF, lr=1e-4, **settings)
    first_part, second_part = np.diff([start, stopped.value(), lab.resume(stopped, 1024).value()])
    share = second_part / max(first_part, 1e-9)
    # It starts anew over the steps that are left, or over all of them.
    wrong = {faults.SCHEDULE_RESTARTS: [{"share": 1.0}, {"share": 1.5}]}
    lab.expect({"share": share}, {"share": 0.5}, 0.15, wrong)


def require_still_after_resume(lab, probe, extras, **settings):
    lab.needs("resume", "load")
    lab.needs_extras(*extras)
    stopped = lab.train(probe, steps=384, lr=0.01, final_lr=0.01, **settings)
    before, after = stopped.outputs("B"), lab.resume(stopped, 768, **extras).outputs("B")
    lab.require(np.allclose(before, after, atol=1e-5), f"outputs {before}", f"{after}")


@check(PLAIN)
def resume_takes_new_settings(lab):
    with lab.blaming(faults.NEW_SETTING_LOST, lambda: require_plain_reload(lab)):
        require_still_after_resume(lab, TWO_STEPS, {"resumed_lr": 0.0})


@check(PPO + DQN)
def frozen_statistics(lab):
    extras = {"resumed_lr": 0.0, "frozen_statistics": True}
    normalized = {"normalize_observations": True, "normalize_rewards": True}

    def control():
        require_same_after_reload(lab, lab.train(FAR_FROM_ZERO, steps=384, **normalized))
        require_still_after_resume(lab, TWO_STEPS, extras)

    with lab.blaming(faults.NOT_FROZEN, control):
        require_still_after_resume(lab, FAR_FROM_ZERO, extras, **normalized)


LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])


@check(APPO + DQN, quick=APPO + DQN)
def resume_keeps_target(lab):
    """The run stops between two refreshes, and is resumed for too short a time to reach the
    next."""
    lab.needs("resume")
    settings = {"epochs": 1, "gradient_steps": 1, "target_period": 16, "watch": ("A",)}
    settings |= {"num_envs": 8, "rollout_length": 8}
    stopped = lab.train(LEVER, steps=STOP, lr=0.005, final_lr=0.005, **settings)
    saved = stopped.snapshots()[0][-1].target
    restored = lab.resume(stopped, FINISH).snapshots()[0][0].target
    holds = saved is not None and restored is not None and np.allclose(saved, restored, atol=1e-5)
    lab.require(holds, f"target outputs {saved}", f"{restored}", faults.TARGET_LOST)


LOW_PAY, HIGH_PAY = (Mdp({"A": [finish(pay)]}, starts=["A"], actions=1) for pay in (0.1, 0.9))


@check(DQN)
def resume_keeps_replay(lab):
    """The reward rises from 0.1 to 0.9 at the resume. The value is the mean over old and new steps.
    An adapter whose library saves no buffer should list this check as known."""
    lab.needs("resume")
    stopped = lab.train(LOW_PAY, steps=1024, lr=0.005, final_lr=0.005, replay_capacity=4096)
    resumed = lab.resume(stopped, 2048, HIGH_PAY)
    mean = np.mean([step.reward for step in stopped.journal.steps + resumed.journal.steps])
    lab.expect({"V": resumed.value()}, {"V": mean}, 0.12, {faults.REPLAY_LOST: {"V": 0.9}})

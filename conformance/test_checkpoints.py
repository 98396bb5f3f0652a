"""Checkpoints: a loaded agent is the saved one, and a resumed run is the run that was stopped."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from minirl.testing.cases import APPO, DQN, EACH_FEATURE, MASKED_RECURRENT, PLAIN, PPO, RECURRENT
from minirl.testing.checks import check, contract_check
from minirl.testing.faults import Fault
from minirl.testing.mdp import END, Mdp, finish, go

TWO_STEPS = Mdp({"A": [go("B")], "B": [finish(1, action=0), finish(-1, action=1)]}, starts=["A"])
FAR_FROM_ZERO = replace(
    TWO_STEPS,
    observation_space=spaces.Box(0, 200, (1,), np.float32),
    observations={s: np.float32([x]) for s, x in {"A": 99, "B": 101, END: 100}.items()},
)

WEIGHTS_LOST = Fault(
    "a loaded agent differs from the saved one",
    "Save and restore every network, the critic and the recurrent core included.",
)
STATISTICS_LOST = Fault(
    "observation statistics are not restored",
    "Save the normaliser's mean and variance with the weights, and load them for inference.",
)


def require_same_after_reload(lab, agent, fault=None):
    loaded = lab.reload(agent)
    for state in "AB":
        saved, got = (np.append(a.outputs(state), a.act(state)) for a in (agent, loaded))
        lab.require(np.allclose(saved, got, atol=1e-5), f"{saved}", f"{got}", fault)


def require_plain_reload(lab):
    require_same_after_reload(lab, lab.train(TWO_STEPS, steps=384), WEIGHTS_LOST)


@check(EACH_FEATURE + MASKED_RECURRENT, WEIGHTS_LOST, quick=PLAIN + RECURRENT)
def test_save_and_load(lab):
    """Saving and loading keeps every output and the greedy action."""
    lab.needs("load")
    require_plain_reload(lab)


@check(PPO, STATISTICS_LOST, quick=PPO)
def test_save_keeps_normalizer(lab):
    """Saving and loading keeps the statistics of normalised observations, here near 100."""
    lab.needs("load")
    agent = lab.train(FAR_FROM_ZERO, steps=384, normalize_observations=True)
    with lab.blaming(STATISTICS_LOST, lambda: require_plain_reload(lab)):
        require_same_after_reload(lab, agent)


SCALE_LOST = Fault(
    "the scale of normalised rewards is not restored",
    "Save the running statistics of returns: the critic's outputs are in their unit.",
)
HIGH_STAKES = Mdp({"A": [go("B")], "B": [finish(20, action=0), finish(0, action=1)]}, starts=["A"])


@check(PPO, SCALE_LOST)
def test_save_keeps_reward_scale(lab):
    """Saving and loading keeps the scale of normalised rewards, here far from 1."""
    lab.needs("load")
    agent = lab.train(HIGH_STAKES, steps=384, normalize_rewards=True)
    with lab.blaming(SCALE_LOST, lambda: require_plain_reload(lab)):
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


COUNTER_LOST = Fault(
    "the step counter restarts on resume",
    "Save the step count, and continue stopping rules and schedules from it.",
)


@contract_check(EACH_FEATURE, COUNTER_LOST, quick=PPO)
def test_resume_counts_on(lab):
    """A resumed run takes only the steps that were left."""
    resumed = lab.resume(train_steadily(lab, STOP), FINISH)
    taken = {"steps": len(resumed.journal.steps)}
    wrong = {COUNTER_LOST: {"steps": FINISH}}
    lab.expect(taken, {"steps": FINISH - STOP}, 2 * ROLLOUT, wrong, final=True)


STATE_LOST = Fault(
    "training state is lost on resume",
    "Save and restore the optimizer's moments, the target network and the counters, as well as "
    "the weights.",
)


@check(PLAIN, STATE_LOST, quick=PLAIN)
def test_resume_continues(lab):
    """The updates after a resume equal those of a run that was never stopped.

    Every batch of this probe is the same, so nothing random stands between the two runs.
    """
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

    with lab.blaming(STATE_LOST, control):
        lab.require(abs(got - wanted) < 1e-3, f"V = {wanted:.4f}", f"V = {got:.4f}")


SCHEDULE_RESTARTS = Fault(
    "the learning rate's schedule restarts on resume",
    "Save the scheduler's position, or compute the rate from the restored step count.",
)
FAR_OFF = Mdp({"A": [go("A", 5)]}, starts=["A"], actions=1)


@check(PLAIN, SCHEDULE_RESTARTS)
def test_resume_keeps_schedule(lab):
    """A resumed run takes up its learning rate's schedule where the step count stands.

    As in `lr_schedule`, each step has the size of the rate. A run is extended to twice its length,
    so the rate falls from a half to 0, and takes the agent half as far as the first part did.
    """
    lab.needs("resume")
    settings = {"epochs": 1, "gradient_steps": 1, "num_envs": 4, "rollout_length": 4}
    settings |= {"minibatch_size": 16, "warmup_steps": 16, "target_period": 1000, "steps": 512}
    start = lab.train(FAR_OFF, lr=0.0, **settings | {"steps": 32}).value()
    stopped = lab.train(FAR_OFF, lr=1e-4, **settings)
    first_part, second_part = np.diff([start, stopped.value(), lab.resume(stopped, 1024).value()])
    share = second_part / max(first_part, 1e-9)
    # It starts anew over the steps that are left, or over all of them.
    wrong = {SCHEDULE_RESTARTS: [{"share": 1.0}, {"share": 1.5}]}
    lab.expect({"share": share}, {"share": 0.5}, 0.15, wrong)


NEW_SETTING_LOST = Fault(
    "a setting that is given on resume loses to the saved one",
    "Restore what was saved first, and apply the caller's settings after it.",
)
NOT_FROZEN = Fault(
    "frozen statistics go on adapting",
    "Ask the same switch before every update of a normaliser: of observations and of rewards.",
)


def require_still_after_resume(lab, probe, extras, **settings):
    lab.needs("resume", "load")
    lab.needs_extras(*extras)
    stopped = lab.train(probe, steps=384, lr=0.01, final_lr=0.01, **settings)
    before, after = stopped.outputs("B"), lab.resume(stopped, 768, **extras).outputs("B")
    lab.require(np.allclose(before, after, atol=1e-5), f"outputs {before}", f"{after}")


@check(PLAIN, NEW_SETTING_LOST)
def test_resume_takes_new_settings(lab):
    """A setting that is given on resume replaces the saved one. At a rate of 0, nothing moves."""
    with lab.blaming(NEW_SETTING_LOST, lambda: require_plain_reload(lab)):
        require_still_after_resume(lab, TWO_STEPS, {"resumed_lr": 0.0})


@check(PPO + DQN, NOT_FROZEN)
def test_frozen_statistics(lab):
    """With frozen normalisers and a rate of 0, a resumed run changes no output."""
    extras = {"resumed_lr": 0.0, "frozen_statistics": True}
    normalized = {"normalize_observations": True, "normalize_rewards": True}

    def control():
        require_same_after_reload(lab, lab.train(FAR_FROM_ZERO, steps=384, **normalized))
        require_still_after_resume(lab, TWO_STEPS, extras)

    with lab.blaming(NOT_FROZEN, control):
        require_still_after_resume(lab, FAR_FROM_ZERO, extras, **normalized)


TARGET_LOST = Fault(
    "the target network is not restored",
    "Save the target's own weights. Copying the online network on load moves the target early.",
)
LEVER = Mdp({"A": [go("A", 1, action=0), go("A", -1, action=1)]}, starts=["A"])


@check(APPO + DQN, TARGET_LOST, quick=APPO + DQN)
def test_resume_keeps_target(lab):
    """The target network survives a save, lag and all.

    The run stops between two refreshes, and is resumed for too short a time to reach the next.
    """
    lab.needs("resume")
    settings = {"epochs": 1, "gradient_steps": 1, "target_period": 16, "watch": ("A",)}
    settings |= {"num_envs": 8, "rollout_length": 8}
    stopped = lab.train(LEVER, steps=STOP, lr=0.005, final_lr=0.005, **settings)
    saved = stopped.snapshots()[0][-1].target
    restored = lab.resume(stopped, FINISH).snapshots()[0][0].target
    holds = saved is not None and restored is not None and np.allclose(saved, restored, atol=1e-5)
    lab.require(holds, f"target outputs {saved}", f"{restored}", TARGET_LOST)


REPLAY_LOST = Fault(
    "the saved replay buffer is not trained on after a resume",
    "Restore the buffer's write position and its fill level with its contents.",
)
LOW_PAY, HIGH_PAY = (Mdp({"A": [finish(pay)]}, starts=["A"], actions=1) for pay in (0.1, 0.9))


@check(DQN, REPLAY_LOST)
def test_resume_keeps_replay(lab):
    """A replay buffer that was saved is still drawn from after a resume.

    The reward rises from 0.1 to 0.9 at the resume. The value is the mean over old and new steps.
    An adapter whose library saves no buffer should list this check as known.
    """
    lab.needs("resume")
    stopped = lab.train(LOW_PAY, steps=1024, lr=0.005, final_lr=0.005, replay_capacity=4096)
    resumed = lab.resume(stopped, 2048, HIGH_PAY)
    mean = np.mean([step.reward for step in stopped.journal.steps + resumed.journal.steps])
    lab.expect({"V": resumed.value()}, {"V": mean}, 0.12, {REPLAY_LOST: {"V": 0.9}})

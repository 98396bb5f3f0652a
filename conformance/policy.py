"""Policy improvement: the agent comes to prefer what pays."""

from statistics import fmean

from minirl.rules import faults
from minirl.testing.cases import (
    ACTORS,
    DQN,
    EACH_FEATURE,
    MASKED,
    MASKED_RECURRENT,
    N_STEP,
    PLAIN,
    PPO,
    PRIORITIZED,
    only,
)
from minirl.testing.checks import check
from minirl.testing.controls import require_preferred
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.probes import Wages

THREE_DOORS = Mdp(
    {
        state: [finish((1, 0, -1)[(action - best) % 3], action=action) for action in range(3)]
        for best, state in enumerate("ABC")
    },
    starts=["A", "B", "C"],
    actions=3,
)


@check(EACH_FEATURE + MASKED_RECURRENT + PRIORITIZED + ACTORS, quick=PLAIN)
def best_action(lab):
    """Three states have three actions each, which pay 1, 0 and -1 in a different order."""
    agent = lab.train(THREE_DOORS)
    paid = {f"reward in {s}": THREE_DOORS.moves(s, agent.act(s))[0].reward for s in "ABC"}
    lab.expect(paid, dict.fromkeys(paid, 1), 0, {faults.WORST_ACTION: dict.fromkeys(paid, -1)})
    if agent.witnessed.boxed:
        return
    # An agent that has learned next to nothing may be right by luck.
    least = min(agent.outputs(state)[best] for best, state in enumerate("ABC"))
    measure = "Q-value" if lab.case.algorithm == "dqn" else "probability"
    expected, observed = f"each best action's {measure} near 1", f"one is {least:.2f}"
    lab.require(least > 0.6, expected, observed, final=False)


NOW_OR_LATER = Mdp(
    {
        "A": [finish(0.5, action=0), go("Wait", action=1)],
        "B": [finish(1.5, action=0), go("Wait", action=1)],
        "Wait": [finish(2)],
    },
    starts=["A", "B"],
)


@check(EACH_FEATURE + N_STEP, quick=PPO)
def delayed_reward(lab):
    """Waiting a step pays 2, worth 1 now. Not waiting pays 0.5 in state A and 1.5 in state B."""
    agent = lab.train(NOW_OR_LATER)
    waits = {f"waits in {state}": agent.act(state) for state in "AB"}
    wrong = {faults.IMPATIENT: dict.fromkeys(waits, 0), faults.TOO_PATIENT: dict.fromkeys(waits, 1)}
    lab.expect(waits, {"waits in A": 1, "waits in B": 0}, 0, wrong)
    require_preferred(lab, agent, "A", best=1, other=0)
    require_preferred(lab, agent, "B", best=0, other=1)


@check(PLAIN + only(MASKED, "ppo") + N_STEP, quick=DQN)
def every_env_counts(lab):
    """Two copies look the same, but pay 1.1 and 1.9. The value learned is the mean."""
    agent = lab.train(Wages, num_envs=2, rollout_length=32, minibatch_size=32, effort=0.75)
    lab.needs_envs(agent, 2)
    mean_wage = fmean(step.reward for step in agent.journal.steps)
    wrong = {faults.ONE_ENV_ONLY: [{"V": Wages.LOW}, {"V": Wages.HIGH}]}
    lab.expect({"V": agent.value()}, {"V": mean_wage}, 0.1, wrong)

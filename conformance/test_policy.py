"""Policy improvement: the agent comes to prefer what pays."""

from statistics import fmean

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
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, finish, go, in_a_dict
from minirl.testing.probes import Wages

WORST_ACTION = Fault(
    "the policy prefers the worst action",
    "Check the sign of the policy loss and of the advantage, and that greedy means argmax.",
)
THREE_DOORS = Mdp(
    {
        state: [finish((1, 0, -1)[(action - best) % 3], action=action) for action in range(3)]
        for best, state in enumerate("ABC")
    },
    starts=["A", "B", "C"],
    actions=3,
)


def require_best_actions(lab, agent):
    paid = {f"reward in {s}": THREE_DOORS.moves(s, agent.act(s))[0].reward for s in "ABC"}
    lab.expect(paid, dict.fromkeys(paid, 1), 0, {WORST_ACTION: dict.fromkeys(paid, -1)})
    if agent.witnessed.boxed:
        return
    # An agent that has learned next to nothing may be right by luck.
    least = min(agent.outputs(state)[best] for best, state in enumerate("ABC"))
    measure = "Q-value" if lab.case.algorithm == "dqn" else "probability"
    expected, observed = f"each best action's {measure} near 1", f"one is {least:.2f}"
    lab.require(least > 0.6, expected, observed, final=False)


@check(EACH_FEATURE + MASKED_RECURRENT + PRIORITIZED + ACTORS, WORST_ACTION, quick=PLAIN)
def test_best_action(lab):
    """The greedy action is the one that pays most.

    Three states have three actions each, which pay 1, 0 and -1 in a different order.
    """
    require_best_actions(lab, lab.train(THREE_DOORS))


@check(only(EACH_FEATURE, "ppo") + DQN, WORST_ACTION)
def test_dict_best_action(lab):
    """The rule of `best_action` holds with Dict observations too."""
    require_best_actions(lab, lab.train_unless_refused(in_a_dict(THREE_DOORS)))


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
    require_preferred(lab, agent, "A", best=1, other=0)
    require_preferred(lab, agent, "B", best=0, other=1)


ONE_ENV_ONLY = Fault(
    "only some envs' data is trained on",
    "Draw minibatches from every env: check how [time, env] is flattened and indexed.",
)


@check(PLAIN + only(MASKED, "ppo") + N_STEP, ONE_ENV_ONLY, quick=DQN)
def test_every_env_counts(lab):
    """Data from every copy of the env is trained on alike.

    Two copies look the same, but pay 1.1 and 1.9. The value learned is the mean.
    """
    agent = lab.train(Wages, num_envs=2, rollout_length=32, minibatch_size=32, effort=0.75)
    lab.needs_envs(agent, 2)
    mean_wage = fmean(step.reward for step in agent.journal.steps)
    wrong = {ONE_ENV_ONLY: [{"V": Wages.LOW}, {"V": Wages.HIGH}]}
    lab.expect({"V": agent.value()}, {"V": mean_wage}, 0.1, wrong)

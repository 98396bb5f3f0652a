"""Action masks: wherever an action is chosen or valued, only the legal ones count."""

from minirl.rules import faults
from minirl.testing import signatures
from minirl.testing.cases import ACTORS, MASKED, MASKED_RECURRENT, PRIORITIZED, having, only
from minirl.testing.checks import check, value_check
from minirl.testing.controls import require_preferred
from minirl.testing.mdp import Mdp, finish, go
from minirl.testing.witness import ILLEGAL

EVERY_MASKED = MASKED + MASKED_RECURRENT

# The mask changes at every step, and the action that pays best in one state is illegal in the next.
# Legal actions pay less than nothing there, so an untrained illegal one looks better too.
SHUTTERS = Mdp(
    {
        "X/open": [go("X/shut", reward, action=a) for a, reward in enumerate([1, 0, -1, 0])],
        "X/shut": [finish(-1, action=2), finish(-0.5, action=3)],
    },
    starts=["X/open"],
    actions=4,
)


def train_on_shutters(lab):
    return lab.train(SHUTTERS, **lab.if_possible(epsilon=0.5))


def require_legal(lab, journal, fault):
    offences = [step for step in journal.steps if step.offence == ILLEGAL]
    observed = f"{len(offences)} of {len(journal.steps)} actions"
    if offences:
        observed += f"; the first was {offences[0].action}, in state {offences[0].state}"
    lab.require(not offences, "no illegal action", observed, fault)


@check(
    EVERY_MASKED + having(ACTORS, masked=True), rule="legal_actions", quick=MASKED, contract=True
)
def mask_in_training(lab):
    """No illegal action reaches the env while training.

    The mask changes at every step, and the env itself notes each illegal action.
    """
    require_legal(lab, train_on_shutters(lab).journal, faults.FORBIDDEN_ACTION)


@check(EVERY_MASKED, quick=MASKED)
def mask_in_inference(lab):
    agent = train_on_shutters(lab)
    taken = {int(agent.act("X/shut", greedy=greedy)) for greedy in [True] + [False] * 50}
    lab.require(
        taken <= {2, 3}, "actions from [2, 3]", f"{sorted(taken)}", faults.UNMASKED_INFERENCE
    )
    lab.expect({"greedy action": agent.act("X/shut")}, {"greedy action": 3}, 0)
    require_preferred(lab, agent, "X/shut", best=3, other=2)


@check(only(EVERY_MASKED, "ppo", "appo"), quick=only(MASKED, "ppo"), contract=True)
def masked_probabilities(lab):
    probabilities = train_on_shutters(lab).probabilities("X/shut")
    legal, illegal = probabilities[[2, 3]].sum(), probabilities[[0, 1, 4]].sum()
    holds = illegal < 1e-9 and abs(legal - 1) < 1e-4
    observed = f"legal {legal:.6g}, illegal {illegal:.2g}"
    lab.require(holds, "legal 1, illegal 0", observed, faults.LEAKY_MASK)


@check(EVERY_MASKED, quick=MASKED, contract=True)
def mask_in_evaluation(lab):
    _, journal = lab.evaluate(train_on_shutters(lab), SHUTTERS, 10)
    require_legal(lab, journal, faults.UNMASKED_EVALUATION)


@value_check(
    only(MASKED, "dqn") + having(PRIORITIZED, masked=True),
    signatures.UNMASKED_BOOTSTRAP,
    rule="bootstrap_mask",
    quick=only(MASKED, "dqn"),
)
def masked_bootstrap():
    """A Q target takes the best of the legal next actions.

    The action that is illegal in X/shut pays well in X/open. Both have the same mean over their
    legal actions, so a dueling head can fit them even if its network is not shown the mask.
    """
    return Mdp(
        {
            "A": [go("X/shut")],
            "X/shut": [finish(-1, action=0)],
            "X/open": [finish(-1, action=0), finish(1, action=1), finish(-3, action=2)],
        },
        starts=["A", "X/open"],
        reads=["A"],
        actions=3,
    )

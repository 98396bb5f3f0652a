"""Action masks: wherever an action is chosen or valued, only the legal ones count."""

from minirl.testing import faults
from minirl.testing.cases import ACTORS, MASKED, MASKED_RECURRENT, PRIORITIZED, having, only
from minirl.testing.checks import check, contract_check, value_check
from minirl.testing.controls import require_preferred
from minirl.testing.faults import Fault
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


UNMASKED_ACTOR = Fault(
    "the actor takes illegal actions",
    "Apply the current step's mask to sampling, the greedy action, exploration and warm-up.",
)


@contract_check(EVERY_MASKED + having(ACTORS, masked=True), UNMASKED_ACTOR, quick=MASKED)
def test_mask_in_training(lab):
    """No illegal action reaches the env while training.

    The mask changes at every step, and the env itself notes each illegal action.
    """
    require_legal(lab, train_on_shutters(lab).journal, UNMASKED_ACTOR)


UNMASKED_INFERENCE = Fault(
    "inference ignores the mask",
    "Pass the mask to the inference path too, and apply it before the argmax.",
)


@check(EVERY_MASKED, UNMASKED_INFERENCE, quick=MASKED)
def test_mask_in_inference(lab):
    """A trained agent takes only legal actions, and its greedy one is the best of them."""
    agent = train_on_shutters(lab)
    taken = {int(agent.act("X/shut", greedy=greedy)) for greedy in [True] + [False] * 50}
    lab.require(taken <= {2, 3}, "actions from [2, 3]", f"{sorted(taken)}", UNMASKED_INFERENCE)
    lab.expect({"greedy action": agent.act("X/shut")}, {"greedy action": 3}, 0)
    require_preferred(lab, agent, "X/shut", best=3, other=2)


LEAKY_MASK = Fault(
    "illegal actions keep some probability",
    "Set illegal logits to a huge negative number before the softmax. Multiplying by the mask, or "
    "subtracting a small constant, leaves them a share.",
)


@contract_check(only(EVERY_MASKED, "ppo", "appo"), LEAKY_MASK, quick=only(MASKED, "ppo"))
def test_masked_probabilities(lab):
    """Illegal actions have probability 0, and the legal ones' probabilities add up to 1."""
    probabilities = train_on_shutters(lab).probabilities("X/shut")
    legal, illegal = probabilities[[2, 3]].sum(), probabilities[[0, 1, 4]].sum()
    holds = illegal < 1e-9 and abs(legal - 1) < 1e-4
    observed = f"legal {legal:.6g}, illegal {illegal:.2g}"
    lab.require(holds, "legal 1, illegal 0", observed, LEAKY_MASK)


UNMASKED_EVALUATION = Fault(
    "the evaluation loop takes illegal actions",
    "Fetch the mask at every step of evaluation, as in training.",
)


@contract_check(EVERY_MASKED, UNMASKED_EVALUATION, quick=MASKED)
def test_mask_in_evaluation(lab):
    """No illegal action reaches the env in the library's own evaluation loop."""
    _, journal = lab.evaluate(train_on_shutters(lab), SHUTTERS, 10)
    require_legal(lab, journal, UNMASKED_EVALUATION)


@value_check(
    only(MASKED, "dqn") + having(PRIORITIZED, masked=True),
    faults.UNMASKED_BOOTSTRAP,
    quick=only(MASKED, "dqn"),
)
def test_masked_bootstrap():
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

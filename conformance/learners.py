"""Several learners: they train one model, on all of their data. `--device cuda` puts them on GPUs.

The checks of target networks, seeds, step counts and scores run with two learners too.
"""

from statistics import fmean

import numpy as np

from minirl.rules import faults
from minirl.testing.cases import TWO_LEARNERS, having, only
from minirl.testing.checks import check
from minirl.testing.host.remote import START
from minirl.testing.probes import Offset, Uneven, Wages

ONE_ENV_EACH = {"num_envs": 1, "rollout_length": 32, "minibatch_size": 32}


def require_agreement(lab, agent, fault=faults.LEARNERS_DRIFT):
    learners = agent.snapshots()
    count = lab.case.learners
    lab.require(len(learners) == count, f"{count} learners", f"{len(learners)} learners")
    first, *others = (snapshots[-1] for snapshots in learners)
    lab.require(first.updates > 0, "some updates", "none")
    for other in others:
        expected, observed = f"{first.updates} updates each", f"{other.updates} on another learner"
        lab.require(first.updates == other.updates, expected, observed, faults.LEARNERS_DRIFT)
        for name in ["online"] if first.target is None else ["online", "target"]:
            ours, theirs = getattr(first, name), getattr(other, name)
            holds = theirs is not None and np.allclose(ours, theirs, atol=1e-5)
            lab.require(holds, f"{name} outputs {ours}", f"{theirs} on another learner", fault)


def train_on_wages(lab):
    # The same run serves `replicas_agree` where the adapter can watch it.
    watch = (START,) if "watch" in lab.bench.extras() else ()
    return lab.train(Wages, **ONE_ENV_EACH, watch=watch)


@check(TWO_LEARNERS, rule="learners_agree", quick=only(TWO_LEARNERS, "ppo"))
def replicas_agree(lab):
    """All learners end with the same online and target networks, though their data differ."""
    require_agreement(lab, train_on_wages(lab))


@check(TWO_LEARNERS, rule="row_weights", quick=only(TWO_LEARNERS, "ppo"))
def every_learner_counts(lab):
    """Every learner's data is trained on alike.

    Each learner has one env. The two look the same, but pay 1.1 and 1.9. The value is the mean.
    """
    agent = train_on_wages(lab)
    lab.needs_envs(agent, 2)
    mean_wage = fmean(step.reward for step in agent.journal.steps)
    wrong = {faults.ONE_LEARNERS_DATA: [{"V": Wages.LOW}, {"V": Wages.HIGH}]}
    lab.expect({"V": agent.value()}, {"V": mean_wage}, 0.1, wrong)


@check(only(TWO_LEARNERS, "ppo"))
def normalizers_agree(lab):
    """One learner's env shows observations near 0, and the other's near 10. The weights are
    frozen."""
    settings = ONE_ENV_EACH | {"steps": 256, "lr": 0.0, "watch": (START,)}
    agent = lab.train(Offset, normalize_observations=True, **settings)

    def control():
        require_agreement(lab, lab.train(Offset, **settings))

    with lab.blaming(faults.PRIVATE_STATISTICS, control):
        require_agreement(lab, agent)


@check(having(TWO_LEARNERS, recurrent=True))
def uneven_episodes(lab):
    """One learner's env ends an episode at every step, and the other's never does. A learner that
    skips a collective call, or makes one more, leaves the rest waiting: the verdict is
    `timeout`."""
    require_agreement(lab, lab.train(Uneven, **ONE_ENV_EACH, steps=512, watch=(START,)))

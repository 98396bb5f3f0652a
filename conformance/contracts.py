"""Contracts: seeds, step counts, scores, and good manners towards the env and the caller."""

from collections import Counter
from statistics import fmean

import numpy as np

from minirl.rules import faults
from minirl.testing import fidelity
from minirl.testing.cases import (
    ACTORS,
    DQN,
    EACH_FEATURE,
    MASKED,
    PLAIN,
    PPO,
    PRIORITIZED,
    TWO_LEARNERS,
    only,
)
from minirl.testing.checks import check
from minirl.testing.mdp import Mdp, cut, finish, go
from minirl.testing.probes import OneLongEpisode
from minirl.testing.witness import NO_RESET, contains

# Five steps, ended now by the task and now by a time limit. Clipping or rounding would show.
PAY = 2.1
CORRIDOR = Mdp(
    {
        **{f"S{i}": [go(f"S{i + 1}", PAY)] for i in range(4)},
        "S4": [finish(PAY), cut("S0", PAY)],
    },
    starts=["S0"],
)
STEPS = 640


def train_briefly(lab, **settings):
    return lab.train(CORRIDOR, steps=STEPS, **lab.if_possible(epochs=2, epsilon=0.5), **settings)


@check(EACH_FEATURE, quick=PLAIN, contract=True)
def action_in_space(lab):
    lab.needs_discrete()
    agent = train_briefly(lab)
    for greedy in [True] + [False] * 10:
        action = agent.act("S2", greedy=greedy)
        expected = f"an element of {agent.action_space}"
        lab.require(
            contains(agent.action_space, action), expected, repr(action), faults.MALFORMED_ACTION
        )


@check(EACH_FEATURE, quick=PLAIN, contract=True)
def input_untouched(lab):
    agent = train_briefly(lab)
    changed = agent.changes_arguments("act", agent.history("S2"), True)
    observed = "they changed" if changed else "they are the same"
    lab.require(not changed, "the same observations after act()", observed, faults.INPUT_CHANGED)


@check(EACH_FEATURE, quick=PLAIN)
def inference_repeats(lab):
    agent = train_briefly(lab)
    first = np.append(agent.outputs("S1"), agent.act("S1"))
    for _ in range(10):
        agent.act("S3", greedy=False)
        again = np.append(agent.outputs("S1"), agent.act("S1"))
        lab.require(np.allclose(first, again, atol=1e-6), f"{first}", f"{again}", faults.RESTLESS)


@check(PLAIN + ACTORS, quick=PLAIN, contract=True)
def env_is_reset(lab):
    count = sum(step.offence == NO_RESET for step in train_briefly(lab).journal.steps)
    lab.require(count == 0, "no step without a reset", f"{count} such steps", faults.NOT_RESET)


@check(EACH_FEATURE + ACTORS + TWO_LEARNERS, quick=PLAIN, contract=True)
def envs_made(lab):
    agent = train_briefly(lab)
    asked, used = fidelity.envs_asked(agent.task), fidelity.envs_used(agent.journal)
    lab.require(used == asked, f"{asked} envs", f"{used} took steps", faults.ENVS_DROPPED)


@check(EACH_FEATURE + TWO_LEARNERS, quick=PLAIN, contract=True)
def step_budget(lab):
    agent = train_briefly(lab)
    taken = len(agent.journal.steps)
    holds = abs(taken - STEPS) <= fidelity.step_slack(agent.task)
    lab.require(holds, f"{STEPS} steps", f"{taken} steps", None if holds else lab.step_fault())


def finished_episodes(lab, agent):
    copies = [draws for draws in agent.journal.episodes() if draws]
    lab.require(len(copies) > 0, "some finished episodes", "none")
    return copies


@check(PLAIN + ACTORS + TWO_LEARNERS, quick=PLAIN, contract=True)
def episodes_differ(lab):
    """Each env notes a draw from its own generator at every reset."""
    copies = finished_episodes(lab, train_briefly(lab))
    repeats = sum(len(draws) - len(set(draws)) for draws in copies)
    lab.require(
        repeats == 0, "no repeated episode", f"{repeats} repeats within an env", faults.RESEEDED
    )
    firsts = Counter(draws[0] for draws in copies)
    observed = f"{len(firsts)} different streams in {firsts.total()} envs"
    lab.require(
        len(firsts) == firsts.total(), "a stream for each env", observed, faults.ENVS_SHARE_A_SEED
    )


@check(EACH_FEATURE + ACTORS + TWO_LEARNERS, contract=True)
def envs_explore_apart(lab):
    agent = train_briefly(lab)
    lab.needs_envs(agent, 2)
    copies = [steps for steps in agent.journal.copies if len(steps) >= 32]
    different = {tuple(step.action for step in steps[16:]) for steps in copies}  # after warm-up
    observed = f"{len(different)} different series of actions in {len(copies)} envs"

    def control():
        """An actor that does not explore would repeat its action whenever a state comes again."""
        switches = fmean(one[t] != one[t - 5] for one in different for t in range(5, len(one)))
        lab.require(switches > 0.2, "actions that look random", f"{switches:.0%} change")

    with lab.blaming(faults.SAME_NOISE, control):
        holds = len(different) == len(copies) > 1
        lab.require(holds, "a series for each env", observed, final=False)


def first_episodes(lab, agent):
    return {draws[0] for draws in finished_episodes(lab, agent)}


@check(PLAIN, contract=True)
def seed_matters(lab):
    other = train_briefly(lab, seed=lab.seed + 500)
    shared = first_episodes(lab, train_briefly(lab)) & first_episodes(lab, other)
    lab.require(not shared, "no stream in common", f"{len(shared)} in common", faults.SEED_IGNORED)


@check(EACH_FEATURE + PRIORITIZED, quick=PPO)
def same_seed_same_result(lab):
    """APPO is asynchronous by design, so only its episodes must repeat."""
    shuffled = lab.if_possible(minibatch_size=32)
    first, second = (train_briefly(lab, take=take, **shuffled) for take in (1, 2))
    differing = len(first_episodes(lab, first) - first_episodes(lab, second))
    lab.require(
        differing == 0, "the same episodes", f"{differing} envs differ", faults.ENVS_UNSEEDED
    )
    if lab.case.algorithm != "appo" and first.task.device == "cpu":
        apart = np.abs(first.outputs("S2") - second.outputs("S2")).max()
        lab.require(apart == 0, "the same outputs", f"{apart:.2g} apart", faults.TRAINER_UNSEEDED)


def expect_score(lab, score):
    wrong = {faults.FIRST_STEP_LOST: 4 * PAY, faults.SCORE_CLIPPED: 5}
    # Nothing is random here, so a fault that is named gives its very number.
    readings = {fault: {"return": x} for fault, x in wrong.items() if abs(x - score) < 0.05}
    lab.expect({"return": score}, {"return": 5 * PAY}, 0.4, readings, final=True)


@check(EACH_FEATURE + ACTORS + TWO_LEARNERS, quick=PLAIN, contract=True)
def reported_return(lab):
    """Every episode has five steps that pay 2.1, and ends in a termination or a truncation."""
    expect_score(lab, train_briefly(lab).numbers("reported_return", shape=[]))


def expect_raw_score(lab, score_of):
    """With normalised rewards, so that the library has other rewards at hand than the env's."""
    score = score_of(train_briefly(lab, normalize_rewards=True))
    with lab.blaming(faults.SCORE_WRAPPED, lambda: expect_score(lab, score_of(train_briefly(lab)))):
        lab.expect({"return": score}, {"return": 5 * PAY}, 0.4, final=True)


@check(PLAIN, rule="reported_return", contract=True)
def reported_return_when_normalized(lab):
    """The same episodes are played with the library's reward normaliser on."""
    expect_raw_score(lab, lambda agent: agent.numbers("reported_return", shape=[]))


@check(PPO + DQN, contract=True)
def return_after_early_reset(lab):
    """Each env is reset three steps into its second episode, and then plays one more to its end."""
    agent = lab.train(CORRIDOR, steps=128, num_envs=8, rollout_length=8, pause="reset")
    observed = {"return": agent.numbers("reported_return", shape=[])}
    # The mean is over the last episode of each env, or over its first one too.
    wrong = {faults.ABANDONED_STEPS: [{"return": 8 * PAY}, {"return": 6.5 * PAY}]}
    lab.expect(observed, {"return": 5 * PAY}, 0.4, wrong, final=True)


@check(only(EACH_FEATURE, "ppo", "dqn"), quick=PPO, contract=True)
def evaluated_return(lab):
    expect_score(lab, lab.score(train_briefly(lab), CORRIDOR, 20))


@check(only(EACH_FEATURE, "ppo") + DQN, rule="evaluated_return", quick=PPO, contract=True)
def evaluated_return_when_normalized(lab):
    """The agent was trained with the library's reward normaliser, which evaluation may keep."""
    expect_raw_score(lab, lambda agent: lab.score(agent, CORRIDOR, 20))


@check(PPO + only(MASKED, "ppo"), contract=True)
def evaluation_waits(lab):
    """The first episode is long, and the only one that pays. Other envs finish many in that
    time."""
    agent = lab.train(OneLongEpisode, steps=64)
    score = lab.score(agent, OneLongEpisode, 10)
    lab.require(score > 0, "a mean return above 0", f"{score:g}", faults.SHORT_EPISODES_FAVOURED)

"""Contracts: seeds, step counts, scores, and good manners towards the env and the caller."""

from collections import Counter
from statistics import fmean

import numpy as np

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
from minirl.testing.checks import check, contract_check
from minirl.testing.faults import Fault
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


MALFORMED_ACTION = Fault(
    "actions have the wrong type or shape",
    "Return an integer for a Discrete space, without a batch axis.",
)


@contract_check(EACH_FEATURE, MALFORMED_ACTION, quick=PLAIN)
def test_action_in_space(lab):
    """A Discrete action is one integer in range, greedy or not."""
    lab.needs_discrete()
    agent = train_briefly(lab)
    for greedy in [True] + [False] * 10:
        action = agent.act("S2", greedy=greedy)
        expected = f"an element of {agent.action_space}"
        lab.require(contains(agent.action_space, action), expected, repr(action), MALFORMED_ACTION)


INPUT_CHANGED = Fault(
    "inference changes the caller's observation",
    "Copy before any in-place operation: torch.as_tensor shares memory with a numpy array.",
)


@contract_check(EACH_FEATURE, INPUT_CHANGED, quick=PLAIN)
def test_input_untouched(lab):
    """Acting leaves the caller's observations as they were."""
    agent = train_briefly(lab)
    changed = agent.changes_arguments("act", agent.history("S2"), True)
    observed = "they changed" if changed else "they are the same"
    lab.require(not changed, "the same observations after act()", observed, INPUT_CHANGED)


RESTLESS = Fault(
    "the same question gets different answers",
    "In inference, switch off dropout and noise, freeze running statistics, and keep no state "
    "between calls.",
)


@check(EACH_FEATURE, RESTLESS, quick=PLAIN)
def test_inference_repeats(lab):
    """The same history gives the same outputs and greedy action, whatever was asked in between."""
    agent = train_briefly(lab)
    first = np.append(agent.outputs("S1"), agent.act("S1"))
    for _ in range(10):
        agent.act("S3", greedy=False)
        again = np.append(agent.outputs("S1"), agent.act("S1"))
        lab.require(np.allclose(first, again, atol=1e-6), f"{first}", f"{again}", RESTLESS)


NOT_RESET = Fault(
    "a finished env is stepped without a reset",
    "Reset an env after `terminated or truncated`.",
)


@contract_check(PLAIN + ACTORS, NOT_RESET, quick=PLAIN)
def test_env_is_reset(lab):
    """An env is reset after a termination or a truncation, before it is stepped again."""
    count = sum(step.offence == NO_RESET for step in train_briefly(lab).journal.steps)
    lab.require(count == 0, "no step without a reset", f"{count} such steps", NOT_RESET)


@contract_check(EACH_FEATURE + ACTORS + TWO_LEARNERS, fidelity.ENVS_DROPPED, quick=PLAIN)
def test_envs_made(lab):
    """Training steps as many copies of the env as were asked for."""
    agent = train_briefly(lab)
    asked, used = fidelity.envs_asked(agent.task), fidelity.envs_used(agent.journal)
    lab.require(used == asked, f"{asked} envs", f"{used} took steps", fidelity.ENVS_DROPPED)


@contract_check(
    EACH_FEATURE + TWO_LEARNERS, fidelity.MISCOUNTED, fidelity.STEPS_DROPPED, quick=PLAIN
)
def test_step_budget(lab):
    """Training takes as many env steps as were asked for, give or take two rollouts."""
    agent = train_briefly(lab)
    taken = len(agent.journal.steps)
    holds = abs(taken - STEPS) <= fidelity.step_slack(agent.task)
    lab.require(holds, f"{STEPS} steps", f"{taken} steps", None if holds else lab.step_fault())


SAME_SEED = Fault(
    "copies of the env share a seed",
    "Give every copy its own seed. `seed + rank` is not enough where each rank adds an env index.",
)
RESEEDED = Fault(
    "the env is reseeded at every reset",
    "Pass the seed to the first reset only.",
)


def finished_episodes(lab, agent):
    copies = [draws for draws in agent.journal.episodes() if draws]
    lab.require(len(copies) > 0, "some finished episodes", "none")
    return copies


@contract_check(PLAIN + ACTORS + TWO_LEARNERS, SAME_SEED, RESEEDED, quick=PLAIN)
def test_episodes_differ(lab):
    """No two episodes get the same random numbers: not in one env, nor across envs or learners.

    Each env notes a draw from its own generator at every reset.
    """
    copies = finished_episodes(lab, train_briefly(lab))
    repeats = sum(len(draws) - len(set(draws)) for draws in copies)
    lab.require(repeats == 0, "no repeated episode", f"{repeats} repeats within an env", RESEEDED)
    firsts = Counter(draws[0] for draws in copies)
    observed = f"{len(firsts)} different streams in {firsts.total()} envs"
    lab.require(len(firsts) == firsts.total(), "a stream for each env", observed, SAME_SEED)


SAME_NOISE = Fault(
    "copies of the env share their random actions",
    "Draw an action for each env, and seed each actor's and learner's generator differently.",
)


@contract_check(EACH_FEATURE + ACTORS + TWO_LEARNERS, SAME_NOISE)
def test_envs_explore_apart(lab):
    """No two envs get the same random actions: not in one batch, nor across actors or learners."""
    agent = train_briefly(lab)
    lab.needs_envs(agent, 2)
    copies = [steps for steps in agent.journal.copies if len(steps) >= 32]
    different = {tuple(step.action for step in steps[16:]) for steps in copies}  # after warm-up
    observed = f"{len(different)} different series of actions in {len(copies)} envs"

    def control():
        """An actor that does not explore would repeat its action whenever a state comes again."""
        switches = fmean(one[t] != one[t - 5] for one in different for t in range(5, len(one)))
        lab.require(switches > 0.2, "actions that look random", f"{switches:.0%} change")

    with lab.blaming(SAME_NOISE, control):
        holds = len(different) == len(copies) > 1
        lab.require(holds, "a series for each env", observed, final=False)


def first_episodes(lab, agent):
    return {draws[0] for draws in finished_episodes(lab, agent)}


SEED_IGNORED = Fault(
    "the envs' seeds do not depend on the run's seed",
    "Derive each env's seed from the run's seed.",
)


@contract_check(PLAIN, SEED_IGNORED)
def test_seed_matters(lab):
    """Another seed gives other episodes."""
    other = train_briefly(lab, seed=lab.seed + 500)
    shared = first_episodes(lab, train_briefly(lab)) & first_episodes(lab, other)
    lab.require(not shared, "no stream in common", f"{len(shared)} in common", SEED_IGNORED)


ENVS_UNSEEDED = Fault("the envs are not seeded", "Seed every copy of the env at its first reset.")
TRAINER_UNSEEDED = Fault(
    "a random generator of the trainer is not seeded",
    "Seed the initial weights, action sampling, the action space, shuffling and replay.",
)


@check(EACH_FEATURE + PRIORITIZED, ENVS_UNSEEDED, TRAINER_UNSEEDED, quick=PPO)
def test_same_seed_same_result(lab):
    """The same seed gives the same episodes and, on a CPU, the same agent.

    APPO is asynchronous by design, so only its episodes must repeat.
    """
    shuffled = lab.if_possible(minibatch_size=32)
    first, second = (train_briefly(lab, take=take, **shuffled) for take in (1, 2))
    differing = len(first_episodes(lab, first) - first_episodes(lab, second))
    lab.require(differing == 0, "the same episodes", f"{differing} envs differ", ENVS_UNSEEDED)
    if lab.case.algorithm != "appo" and first.task.device == "cpu":
        apart = np.abs(first.outputs("S2") - second.outputs("S2")).max()
        lab.require(apart == 0, "the same outputs", f"{apart:.2g} apart", TRAINER_UNSEEDED)


FIRST_STEP_LOST = Fault(
    "a step of each episode is missing from its score",
    "Add up every reward from the reset to the end. Check which autoreset mode is in use.",
)
SCORE_CLIPPED = Fault("the score adds up clipped rewards", "Report the env's raw rewards.")


def expect_score(lab, score):
    wrong = {FIRST_STEP_LOST: 4 * PAY, SCORE_CLIPPED: 5}
    # Nothing is random here, so a fault that is named gives its very number.
    readings = {fault: {"return": x} for fault, x in wrong.items() if abs(x - score) < 0.05}
    lab.expect({"return": score}, {"return": 5 * PAY}, 0.4, readings, final=True)


@contract_check(EACH_FEATURE + ACTORS + TWO_LEARNERS, FIRST_STEP_LOST, SCORE_CLIPPED, quick=PLAIN)
def test_reported_return(lab):
    """The return reported while training is the sum of one episode's raw rewards.

    Every episode has five steps that pay 2.1, and ends in a termination or a truncation.
    """
    expect_score(lab, train_briefly(lab).numbers("reported_return", shape=[]))


ABANDONED_STEPS = Fault(
    "the steps of an abandoned episode count in the next one's score",
    "Clear the running sum at every reset, not only after an episode's end.",
)


@contract_check(PPO + DQN, ABANDONED_STEPS)
def test_return_after_early_reset(lab):
    """An episode that is abandoned leaves nothing in the score of the next.

    Each env is reset three steps into its second episode, and then plays one more to its end.
    """
    agent = lab.train(CORRIDOR, steps=128, num_envs=8, rollout_length=8, pause="reset")
    observed = {"return": agent.numbers("reported_return", shape=[])}
    # The mean is over the last episode of each env, or over its first one too.
    wrong = {ABANDONED_STEPS: [{"return": 8 * PAY}, {"return": 6.5 * PAY}]}
    lab.expect(observed, {"return": 5 * PAY}, 0.4, wrong, final=True)


@contract_check(only(EACH_FEATURE, "ppo", "dqn"), FIRST_STEP_LOST, SCORE_CLIPPED, quick=PPO)
def test_evaluated_return(lab):
    """The library's own evaluation loop gives the mean of whole episodes' raw rewards."""
    expect_score(lab, lab.score(train_briefly(lab), CORRIDOR, 20))


SHORT_EPISODES_FAVOURED = Fault(
    "evaluation favours short episodes",
    "Decide which episodes count before they end: give each env its share, and wait for them all.",
)


@contract_check(PPO + only(MASKED, "ppo"), SHORT_EPISODES_FAVOURED)
def test_evaluation_waits(lab):
    """An evaluation counts the episodes that start first, not those that end first.

    The first episode is long, and the only one that pays. Other envs finish many in that time.
    """
    agent = lab.train(OneLongEpisode, steps=64)
    score = lab.score(agent, OneLongEpisode, 10)
    lab.require(score > 0, "a mean return above 0", f"{score:g}", SHORT_EPISODES_FAVOURED)

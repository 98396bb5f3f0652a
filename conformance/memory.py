"""Memory: recurrent state lasts exactly as long as its episode, and belongs to one agent."""

from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing import signatures
from minirl.testing.cases import ACTORS, MASKED_RECURRENT, PRIORITIZED, RECURRENT, having, only
from minirl.testing.checks import check, value_check
from minirl.testing.mdp import END, Mdp, cut, finish, go
from minirl.testing.probes import ENTROPY_COEF, FAVOURITE, GAP
from minirl.testing.verdicts import Unread

EVERY_RECURRENT = RECURRENT + MASKED_RECURRENT + having(PRIORITIZED + ACTORS, recurrent=True)


def question(answer):
    return [finish(float(action == answer), action=action) for action in range(3)]


# A cue, a wait, then a question about the cue. Some episodes end at the cue, and the next one
# starts at the wait: memory that is kept too long then gives a wrong answer, as does memory lost.
RECALL = Mdp(
    {
        "Left": [go("Wait/left"), go("Wait/left"), finish(0, restart="Wait/none")],
        "Right": [go("Wait/right"), go("Wait/right"), finish(0, restart="Wait/none")],
        "Wait/left": [go("Ask/left")],
        "Wait/right": [go("Ask/right")],
        "Wait/none": [go("Ask/none")],
        "Ask/left": question(0),
        "Ask/right": question(1),
        "Ask/none": question(2),
    },
    starts=["Left", "Right"],
    actions=3,
)
ANSWERS = {"Ask/left": 0, "Ask/right": 1, "Ask/none": 2}
EPSILON = 0.2
RECALLING = {"epsilon": EPSILON, "effort": 2, "num_envs": 16, "rollout_length": 5}
RECALLING |= {"minibatch_size": 80}
# A control: the same questions, each of which shows its own answer.
PROMPTED = Mdp(
    {state.replace("/", " "): question(answer) for state, answer in ANSWERS.items()},
    starts=[state.replace("/", " ") for state in ANSWERS],
    actions=3,
)


def train_recall(lab):
    """An agent that answers all three questions."""
    agent = lab.train(RECALL, **RECALLING)
    answers = {state: int(agent.act(state)) for state in ANSWERS}
    texts = f"{ANSWERS}", f"{answers}"
    if len(set(answers.values())) == 1:
        # No one answer is right for half of the questions, so whoever does better remembers.
        remembered = right_answers(agent.journal.last(1 / 4)) > 0.7
        lab.require(not remembered, *texts, faults.INFERENCE_STATE)
        first, *others = map(agent.outputs, ANSWERS)
        lab.require(not np.allclose(first, others, atol=1e-6), *texts, faults.NO_MEMORY)
    lab.require(answers == ANSWERS, *texts, final=False)
    return agent


def right_answers(steps):
    return fmean(step.reward for step in steps if step.state.startswith("Ask"))


@check(EVERY_RECURRENT, quick=RECURRENT)
def recall(lab):
    """A cue is followed by a wait, then by a question whose right answer depends on the cue."""
    train_recall(lab)


@check(EVERY_RECURRENT, rule="acting_memory", quick=RECURRENT)
def actor_memory(lab):
    """While training, the actor answers as well as the agent does when given the whole episode.

    The env counts right answers late in training, on the probe of `recall`. Rollouts end in
    mid-episode, and some episodes begin where a stale memory would mislead.
    """

    def require_actor_as_good(agent, answers):
        late = [step for step in agent.journal.last(1 / 4) if step.state in answers]
        if lab.case.algorithm == "dqn":
            expected = 1 - EPSILON * 2 / 3
        else:
            chance = {state: agent.probabilities(state)[right] for state, right in answers.items()}
            expected = fmean(chance[step.state] for step in late)
        share = right_answers(late)
        lab.require(share > expected - 0.07, f"{expected:.0%} right", f"{share:.0%}", final=False)

    def control():
        answers = dict(zip(PROMPTED.states, ANSWERS.values(), strict=True))
        require_actor_as_good(lab.train(PROMPTED, **RECALLING), answers)

    agent = train_recall(lab)
    with lab.blaming(faults.ACTOR_STATE, control):
        require_actor_as_good(agent, ANSWERS)


@check(RECURRENT)
def memory_in_inference(lab):
    """The agent of `recall` is asked about random histories, where its preferences are less
    firm."""
    lab.needs_discrete()
    agent, differing = train_recall(lab), 0
    for states in lab.rng.choice(["Left", "Right", "Wait/none", "Ask/none"], (100, 5)).tolist():
        scores = agent.outputs(*states)[: RECALL.actions]
        differing += scores[agent.act(*states)] < scores.max() - 1e-4
    observed = f"another action after {differing} of 100 histories"
    lab.require(differing == 0, "the favoured action", observed, faults.INFERENCE_STATE)


@check(RECURRENT, quick=RECURRENT)
def memory_in_evaluation(lab):

    def require_all_right(agent, probe):
        # An env that has played its share may run on, uncared for, until the rest finish.
        copies = lab.evaluate(agent, probe, 100)[1].copies
        share = right_answers(step for steps in copies for step in steps[: len(steps) // 2])
        lab.require(share == 1, "100% right", f"{share:.0%} right")

    def control():
        same_question = Mdp({"Ask": question(0)}, starts=["Ask"], actions=3)  # in any memory
        require_all_right(lab.train(same_question, epsilon=EPSILON), same_question)

    agent = train_recall(lab)
    with lab.blaming(faults.EVALUATION_STATE, control):
        require_all_right(agent, RECALL)


@check(RECURRENT, quick=RECURRENT)
def agents_never_share_memory(lab):
    """Three agents get different cues. They act in changing order and company, and one is reset."""
    lab.needs_discrete()
    agent = train_recall(lab)
    player = agent.make("player")

    def play(**states):
        seen = {name: agent.history(state)[-1] for name, state in states.items()}
        return player.call("act_many", seen)

    play(red="Left", blue="Right", green="Left")
    player.call("reset", "green")
    play(green="Wait/none", red="Wait/left")
    play(blue="Wait/right")
    actions = play(blue="Ask/right", green="Ask/none", red="Ask/left")
    answers = {name: int(actions[name]) for name in ("red", "blue", "green")}
    expected = {"red": 0, "blue": 1, "green": 2}

    def control():
        alone = agent.make("player")
        for seen in agent.history("Ask/right"):
            action = alone.call("act_many", {"blue": seen})["blue"]
        lab.require(action == 1, "1", f"{action}")

    with lab.blaming(faults.SHARED_MEMORY, control):
        lab.require(answers == expected, f"{expected}", f"{answers}")


@value_check(
    RECURRENT + having(PRIORITIZED, recurrent=True),
    signatures.NO_MEMORY,
    signatures.MEMORY_OUTLIVES_EPISODES,
    signatures.MEMORY_OUTLIVES_TRUNCATION,
    rule="memory_history",
    quick=only(RECURRENT, "ppo"),
    effort=2,
    within=0.1,
)
def learner_resets_memory():
    """The learner starts every episode with a blank memory, after a termination or a truncation.

    An episode that follows A, B or C by going on pays 0.5, and one that starts afresh pays -0.5. A
    learner that carries state over sees the same sequence in both, and learns the mean.
    """
    return Mdp(
        {
            "A": [go("X/later"), finish(0, restart="X/first")],
            "B": [go("Y/later"), cut("Y/later", restart="Y/first")],
            "C": [go("Z/later")],
            **{f"{look}/later": [finish(0.5)] for look in "XYZ"},
            **{f"{look}/first": [finish(-0.5)] for look in "XYZ"},
        },
        starts=["A", "A", "B", "B", "C", "Z/first"],
        reads=["X/later", "Y/later", "Z/later"],
    )


YESTERDAY = Mdp(
    {
        # The cues want different actions, so that the policy's state comes to tell them apart.
        "Left": [finish(1 - action, action=action, restart="Ask/left") for action in (0, 1)],
        "Right": [finish(action, action=action, restart="Ask/right") for action in (0, 1)],
        "Ask/left": [finish(1, action=0), finish(0, action=1)],
        "Ask/right": [finish(0, action=0), finish(1, action=1)],
    },
    starts=["Left", "Right"],
)


@check(RECURRENT, rule="acting_memory")
def last_episode_forgotten(lab):
    """Nothing seen in one episode can be used in the next.

    The cue comes in one episode and the question in the next, so no answer should beat chance.
    """
    agent = lab.train(YESTERDAY, epsilon=EPSILON, effort=2)
    share = right_answers(agent.journal.last(1 / 3))
    # Of 600 guesses or more, luck gets 65% right less than once in a billion runs.
    lab.require(share < 0.65, "50% right", f"{share:.0%} right", faults.OTHER_EPISODE)
    lab.expect({"right answers": share}, {"right answers": 0.5}, 0.08)
    cued = [step for step in agent.journal.last(1 / 3) if step.state in YESTERDAY.starts]
    if fmean(step.reward for step in cued) < 0.65:
        raise Unread("the policy guesses even where the cue is in sight")


# In the learner, each sequence is trained, and closed, with its own state.
SHORT_SEQUENCES = {"rollout_length": 2, "num_envs": 32, "sequence_length": 2}
FIRST_OR_LATER = Mdp(
    {"A": [go("X/later")], "X/later": [finish(0.5)], "X/first": [finish(-0.5)]},
    starts=["A", "A", "A", "A", "X/first"],
)


@check(RECURRENT, quick=only(RECURRENT, "dqn"))
def stored_state(lab):
    """X pays 0.5 after A, and -0.5 at an episode's start. Sequences are two steps long, so many
    begin at the later X. From a blank state that looks like the first X, whose value it then drags
    up."""
    agent = lab.train(FIRST_OR_LATER, **SHORT_SEQUENCES, effort=1.5)
    value = agent.value("X/first")
    dragged_up = {"V(X/first)": (2 * 0.5 - 0.5) / 3}  # two such X for each true first one
    lab.expect({"V(X/first)": value}, {"V(X/first)": -0.5}, 0.1, {faults.BLANK_START: dragged_up})


ONCE_OR_TWICE = Mdp(
    {
        "A": [go("X/once"), go("X/once"), finish(0)],
        "X/once": [go("X/twice", 0.75)],
        "X/twice": [finish(-0.5)],
    },
    starts=["A"],
)


@check(RECURRENT, rule="memory_history")
def stored_state_timing(lab):
    """The state stored with a step is the one from before it.

    X comes twice in a row, and is worth 0.5 and then -0.5. From a state that has seen it already,
    the first X looks like the second, whose value it then drags up.
    """
    value = lab.train(ONCE_OR_TWICE, **SHORT_SEQUENCES, effort=1.5).value("X/twice")
    dragged_up = {faults.OUT_OF_ORDER: {"V(X/twice)": 0.5}}
    lab.expect({"V(X/twice)": value}, {"V(X/twice)": -0.5}, 0.1, dragged_up)


WIN, LOSE = GAP / 2, -GAP / 2
LEFT_OR_RIGHT = Mdp(
    {
        # The cues want different actions, so that the policy's states come to differ. Each X wants
        # the other one, or a policy could do well just by repeating itself.
        "Left": [go("X/left", LOSE, action=0), go("X/left", WIN, action=1)],
        "Right": [go("X/right", WIN, action=0), go("X/right", LOSE, action=1)],
        "X/left": [finish(WIN, action=0), finish(LOSE, action=1)],
        "X/right": [finish(LOSE - 4, action=0), finish(WIN - 4, action=1)],
    },
    starts=["Left", "Right"],
)


def expect_own_states(lab, probe, **settings):
    # A narrow clip range would drop the very steps that have the wrong state.
    settings |= {"clip": 0.95, "entropy_coef": ENTROPY_COEF, "effort": 3}

    def expect_cue_known(**lengths):
        agent = lab.train_unless_refused(probe, **settings, **lengths)
        best = agent.probabilities("X/left")[0], agent.probabilities("X/right")[1]
        gap = agent.value("X/left") - agent.value("X/right")
        observed = {"p(best)": fmean(best), "share of the values' gap": gap / 4}
        lab.expect(observed, {"p(best)": FAVOURITE, "share of the values' gap": 1}, 0.12)

    # Six rows hold whole episodes, with or without a row for each reset: no stored state is needed.
    whole = {"rollout_length": 6, "sequence_length": 6, "num_envs": 12, "minibatch_size": 72}
    with lab.blaming(faults.STATES_MIXED, lambda: expect_cue_known(**whole)):
        expect_cue_known(rollout_length=1, num_envs=64)


@check(only(RECURRENT, "ppo", "appo"), rule="memory_history")
def own_stored_state(lab):
    """Each sequence is trained from its own stored state, in the policy and in the critic.

    Rollouts are one step long, so only the stored state tells which cue came before X. The cue
    decides X's value, and which way the coin of `entropy_bonus` is biased there.
    """
    expect_own_states(lab, LEFT_OR_RIGHT)


@check(only(RECURRENT, "ppo"))
def stacked_stored_state(lab):
    expect_own_states(lab, LEFT_OR_RIGHT, recurrent_layers=2)


TWO_PATHS = Mdp(
    {"A": [go("X/later")], "X/later": [finish(2)], "X/first": [finish(-2)]},
    starts=["A", "X/first"],
)


@check(only(RECURRENT, "ppo", "appo"), rule="bootstrap_memory")
def rollout_end_with_memory(lab):
    """A rollout that stops in mid-episode is closed with the memory of that episode.

    A leads to an X that pays 2, while X at an episode's start pays -2. Half the rollouts that
    reach A stop there.
    """
    agent = lab.train(TWO_PATHS, **SHORT_SEQUENCES, effort=2)

    def control():
        """The value that should close the rollout is right, and so is A in long rollouts."""
        long = lab.train(TWO_PATHS, rollout_length=64, sequence_length=64, num_envs=2, effort=2)
        observed = {"V(X/later)": agent.value("X/later"), "V(A)": long.value("A")}
        lab.expect(observed, {"V(X/later)": 2, "V(A)": 1}, 0.12)

    with lab.blaming(faults.WRONG_BOOTSTRAP_STATE, control):
        lab.expect({"V(A)": agent.value("A")}, {"V(A)": 1}, 0.12)


CUT_AFTER_A_CUE = Mdp(
    {
        "Left": [go("X/left"), cut("X/left")],
        "Right": [go("X/right"), cut("X/right")],
        "X/left": [finish(2)],
        "X/right": [finish(-2)],
    },
    starts=["Left", "Right"],
)
CUT_IN_PLAIN_SIGHT = Mdp({"A": [go("X"), cut("X")], "X": [finish(2)]}, starts=["A", "X"])


@check(only(RECURRENT, "ppo"), rule="bootstrap_memory")
def truncation_with_own_memory(lab):
    """A time limit is bootstrapped with the critic's own memory of that very episode.

    X pays 2 after one cue and -2 after the other, and half the episodes are cut on reaching it.
    Any state but the right one is not blank either, but does not know the cue.
    """
    agent = lab.train(CUT_AFTER_A_CUE, effort=1.5)
    observed = {f"V({cue})": agent.value(cue) for cue in ("Left", "Right")}

    def control():
        """The values that should be bootstrapped from are right, and so is a cut without a cue."""
        finals = {state: agent.value(state) for state in ("X/left", "X/right")}
        lab.expect(finals, {"X/left": 2, "X/right": -2}, 0.1)
        lab.expect_values(lab.train(CUT_IN_PLAIN_SIGHT, effort=1.5), within=0.1)

    with lab.blaming(faults.WRONG_BOOTSTRAP_STATE, control):
        lab.expect(observed, {"V(Left)": 1, "V(Right)": -1}, 0.1)


RANDOM_WALK = Mdp(
    {"A": [go("A", 1), go("B", 1)], "B": [go("A", -1), go("B", -1)]}, starts=["A", "B"]
)


@check(RECURRENT)
def endless_episodes(lab):
    """A pays 1 and B pays -1. They follow each other at random, and the episodes never end."""
    agent = lab.train(RANDOM_WALK, gamma=0.1)
    observed = {f"V({state})": agent.value(*"ABBAABAB", state) for state in "AB"}
    lab.expect(observed, {"V(A)": 1, "V(B)": -1}, 0.15, {faults.AXES_MIXED: {"V(A)": 0, "V(B)": 0}})


ZERO_AFTER_A = Mdp(
    {"A": [go("Zero"), finish(0), finish(0)], "Zero": [finish(1)]},
    starts=["A"],
    observation_space=spaces.Box(0, 1, (1,), np.float32),
    observations={state: np.float32([state != "Zero"]) for state in ("A", "Zero", END)},
)
NO_ZERO_AFTER_A = Mdp(ZERO_AFTER_A.states, starts=["A"])  # each state is one-hot


@check(RECURRENT)
def padding(lab):
    """Some episodes end after one step. The others go on to an observation of all zeros, which pays
    1."""

    def expect_its_pay(probe):
        lab.expect({"V(Zero)": lab.train(probe, effort=1.5).value("Zero")}, {"V(Zero)": 1}, 0.1)

    with lab.blaming(faults.TRAINED_PADDING, lambda: expect_its_pay(NO_ZERO_AFTER_A)):
        expect_its_pay(ZERO_AFTER_A)

"""Memory: recurrent state lasts exactly as long as its episode, and belongs to one agent."""

from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.testing import faults
from minirl.testing.cases import ACTORS, MASKED_RECURRENT, PRIORITIZED, RECURRENT, having, only
from minirl.testing.checks import check, value_check
from minirl.testing.faults import Fault
from minirl.testing.mdp import END, Mdp, cut, finish, go, in_a_dict
from minirl.testing.probes import ENTROPY_COEF, FAVOURITE, GAP
from minirl.testing.witness import Journal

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


def train_recall(lab):
    """An agent that answers all three questions."""
    agent = lab.train(
        RECALL, epsilon=EPSILON, effort=2, num_envs=16, rollout_length=5, minibatch_size=80
    )
    answers = {state: int(agent.act(state)) for state in ANSWERS}
    fault = faults.NO_MEMORY if len(set(answers.values())) == 1 else None
    lab.require(answers == ANSWERS, f"{ANSWERS}", f"{answers}", fault, final=False)
    return agent


def right_answers(steps):
    return fmean(step.reward for step in steps if step.state in ANSWERS)


@check(EVERY_RECURRENT, faults.NO_MEMORY, quick=RECURRENT)
def test_recall(lab):
    """A recurrent agent learns to act on what it saw earlier in the episode.

    A cue is followed by a wait, then by a question whose right answer depends on the cue.
    """
    train_recall(lab)


ACTOR_STATE = Fault(
    "the actor's recurrent state is not that of its episode",
    "While collecting, carry each env's state from step to step and across rollouts, and reset it "
    "only at that env's episode starts.",
)


@check(EVERY_RECURRENT, faults.NO_MEMORY, ACTOR_STATE, quick=RECURRENT)
def test_actor_memory(lab):
    """While training, the actor answers as well as the agent does when given the whole episode.

    The env counts right answers late in training, on the probe of `recall`. Rollouts end in
    mid-episode, and some episodes begin where a stale memory would mislead.
    """
    agent = train_recall(lab)
    late = [step for step in agent.journal.last(1 / 4) if step.state in ANSWERS]
    if lab.case.algorithm == "dqn":
        expected = 1 - EPSILON * 2 / 3
    else:
        chance = {state: agent.probabilities(state)[right] for state, right in ANSWERS.items()}
        expected = fmean(chance[step.state] for step in late)
    share = right_answers(late)
    observed = f"{share:.0%} right"
    lab.require(
        share > expected - 0.07, f"{expected:.0%} right", observed, ACTOR_STATE, final=False
    )


INFERENCE_STATE = Fault(
    "inference does not carry the network's recurrent state",
    "Pass the state from each call to the next whole and unchanged: every tensor, in its order.",
)


@check(RECURRENT, faults.NO_MEMORY, INFERENCE_STATE)
def test_memory_in_inference(lab):
    """After any history, the greedy action is the one that the network's outputs favour.

    The agent of `recall` is asked about random histories, where its preferences are less firm.
    """
    agent, differing = train_recall(lab), 0
    for states in lab.rng.choice(["Left", "Right", "Wait/none", "Ask/none"], (100, 5)).tolist():
        scores = agent.outputs(*states)[: RECALL.actions]
        differing += scores[agent.act(*states)] < scores.max() - 1e-4
    observed = f"another action after {differing} of 100 histories"
    lab.require(differing == 0, "the favoured action", observed, INFERENCE_STATE)


EVALUATION_STATE = Fault(
    "the evaluation loop mishandles recurrent state",
    "In evaluation, pass the state from step to step, and reset it at each episode's start.",
)


@check(RECURRENT, faults.NO_MEMORY, EVALUATION_STATE, quick=RECURRENT)
def test_memory_in_evaluation(lab):
    """The library's own evaluation loop keeps memory within episodes, and not between them."""
    make_env = lab.witnessed(RECALL)
    train_recall(lab).call("evaluate", make_env, 100)
    # An env that has played its share may run on, uncounted and uncared for, until the rest finish.
    copies = Journal.read(make_env.folder).copies
    share = right_answers(step for steps in copies for step in steps[: len(steps) // 2])
    lab.require(share == 1, "100% right", f"{share:.0%} right", EVALUATION_STATE)


SHARED_MEMORY = Fault(
    "agents share recurrent state",
    "Keep one state for each agent id, and reset only the agent named.",
)


@check(RECURRENT, faults.NO_MEMORY, SHARED_MEMORY, quick=RECURRENT)
def test_agents_never_share_memory(lab):
    """Agents played by one policy each have a memory of their own.

    Three agents get different cues. They act in changing order and company, and one is reset.
    """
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
    lab.require(answers == expected, f"{expected}", f"{answers}", SHARED_MEMORY)


@value_check(
    RECURRENT + having(PRIORITIZED, recurrent=True),
    faults.NO_MEMORY,
    faults.MEMORY_OUTLIVES_EPISODES,
    faults.MEMORY_OUTLIVES_TRUNCATION,
    quick=only(RECURRENT, "ppo"),
    effort=2,
    within=0.1,
)
def test_learner_resets_memory():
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


BLANK_START = Fault(
    "sequences that begin in mid-episode are trained from a blank state",
    "Keep the actor's state across rollouts, store it with each sequence, and unroll from it.",
)
SHORT_SEQUENCES = {"rollout_length": 2, "num_envs": 32, "sequence_length": 2}
FIRST_OR_LATER = Mdp(
    {"A": [go("X/later")], "X/later": [finish(0.5)], "X/first": [finish(-0.5)]},
    starts=["A", "A", "A", "A", "X/first"],
)


@check(RECURRENT, BLANK_START, quick=only(RECURRENT, "dqn"))
def test_stored_state(lab):
    """A sequence that begins in mid-episode is trained from the state that the actor had there.

    X pays 0.5 after A, and -0.5 at an episode's start. Sequences are two steps long, so many begin
    at the later X. From a blank state that looks like the first X, whose value it then drags up.
    """
    agent = lab.train(FIRST_OR_LATER, **SHORT_SEQUENCES, effort=1.5)
    value = agent.value("X/first")
    dragged_up = {"V(X/first)": max(value, -0.2)}
    lab.expect({"V(X/first)": value}, {"V(X/first)": -0.5}, 0.1, {BLANK_START: dragged_up})


STATE_AHEAD = Fault(
    "sequences are trained from the state after their first step",
    "Store the state that went into the network at each step, not the one that came out.",
)
ONCE_OR_TWICE = Mdp(
    {
        "A": [go("X/once"), go("X/once"), finish(0)],
        "X/once": [go("X/twice", 0.75)],
        "X/twice": [finish(-0.5)],
    },
    starts=["A"],
)


@check(RECURRENT, STATE_AHEAD)
def test_stored_state_timing(lab):
    """The state stored with a step is the one from before it.

    X comes twice in a row, and is worth 0.5 and then -0.5. From a state that has seen it already,
    the first X looks like the second, whose value it then drags up.
    """
    value = lab.train(ONCE_OR_TWICE, **SHORT_SEQUENCES, effort=1.5).value("X/twice")
    dragged_up = {STATE_AHEAD: {"V(X/twice)": max(value, -0.2)}}
    lab.expect({"V(X/twice)": value}, {"V(X/twice)": -0.5}, 0.1, dragged_up)


STATES_MIXED = Fault(
    "a sequence is not trained from its own stored state",
    "Index, flatten and shuffle the stored states exactly as the steps. Swap the axes of layers "
    "and sequences with a transpose, not a reshape.",
)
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
    settings |= {"rollout_length": 1, "num_envs": 64, "clip": 0.95, "entropy_coef": ENTROPY_COEF}
    agent = lab.train_unless_refused(probe, effort=3, **settings)
    observed = {
        "p(best)": fmean([agent.probabilities("X/left")[0], agent.probabilities("X/right")[1]]),
        "share of the values' gap": (agent.value("X/left") - agent.value("X/right")) / 4,
    }
    expected = {"p(best)": FAVOURITE, "share of the values' gap": 1}
    lab.expect(observed, expected, 0.12, {STATES_MIXED: observed})


@check(only(RECURRENT, "ppo", "appo"), STATES_MIXED)
def test_own_stored_state(lab):
    """Each sequence is trained from its own stored state, in the policy and in the critic.

    Rollouts are one step long, so only the stored state tells which cue came before X. The cue
    decides X's value, and which way the coin of `entropy_bonus` is biased there.
    """
    expect_own_states(lab, LEFT_OR_RIGHT)


@check(only(RECURRENT, "ppo"), STATES_MIXED)
def test_dict_stored_state(lab):
    """The rule of `own_stored_state` holds with Dict observations too."""
    expect_own_states(lab, in_a_dict(LEFT_OR_RIGHT))


@check(only(RECURRENT, "ppo"), STATES_MIXED)
def test_stacked_stored_state(lab):
    """The rule of `own_stored_state` holds with two layers of memory too."""
    expect_own_states(lab, LEFT_OR_RIGHT, recurrent_layers=2)


BLANK_CLOSE = Fault(
    "a rollout is closed with a value from the wrong recurrent state",
    "Value the observation after a rollout's last step with the critic's state after that step.",
)
TWO_PATHS = Mdp(
    {"A": [go("X/later")], "X/later": [finish(2)], "X/first": [finish(-2)]},
    starts=["A", "X/first"],
)


@check(only(RECURRENT, "ppo", "appo"), BLANK_CLOSE)
def test_rollout_end_with_memory(lab):
    """A rollout that stops in mid-episode is closed with the memory of that episode.

    A leads to an X that pays 2, while X at an episode's start pays -2. Half the rollouts that
    reach A stop there.
    """
    value = lab.train(TWO_PATHS, **SHORT_SEQUENCES, effort=2).value("A")
    lab.expect({"V(A)": value}, {"V(A)": 1}, 0.12, {BLANK_CLOSE: {"V(A)": min(value, 0.6)}})


WRONG_FINAL_STATE = Fault(
    "a time limit is bootstrapped with the wrong recurrent state",
    "Value the final observation with the critic's state of that env, from after its last step.",
)
CUT_AFTER_A_CUE = Mdp(
    {
        "Left": [go("X/left"), cut("X/left")],
        "Right": [go("X/right"), cut("X/right")],
        "X/left": [finish(2)],
        "X/right": [finish(-2)],
    },
    starts=["Left", "Right"],
)


@check(only(RECURRENT, "ppo"), WRONG_FINAL_STATE)
def test_truncation_with_own_memory(lab):
    """A time limit is bootstrapped with the critic's own memory of that very episode.

    X pays 2 after one cue and -2 after the other, and half the episodes are cut on reaching it.
    Any state but the right one is not blank either, but does not know the cue.
    """
    agent = lab.train(CUT_AFTER_A_CUE, effort=1.5)
    observed = {f"V({cue})": agent.value(cue) for cue in ("Left", "Right")}
    lab.expect(observed, {"V(Left)": 1, "V(Right)": -1}, 0.1, {WRONG_FINAL_STATE: observed})


AXES_MIXED = Fault(
    "the outputs of a sequence are paired with other steps",
    "Flatten the recurrent core's [time, sequence] outputs in the order of the other columns.",
)
RANDOM_WALK = Mdp(
    {"A": [go("A", 1), go("B", 1)], "B": [go("A", -1), go("B", -1)]}, starts=["A", "B"]
)


@check(RECURRENT, AXES_MIXED)
def test_endless_episodes(lab):
    """Sequences are trained rightly when no episode starts in them, which may take another path.

    A pays 1 and B pays -1. They follow each other at random, and the episodes never end.
    """
    agent = lab.train(RANDOM_WALK, gamma=0.1)
    observed = {f"V({state})": agent.value(*"ABBAABAB", state) for state in "AB"}
    lab.expect(observed, {"V(A)": 1, "V(B)": -1}, 0.15, {AXES_MIXED: observed})


PADDING_TRAINED = Fault(
    "padding is trained on", "Leave the padded steps of a sequence out of every term of the loss."
)
ZERO_AFTER_A = Mdp(
    {"A": [go("Zero"), finish(0), finish(0)], "Zero": [finish(1)]},
    starts=["A"],
    observation_space=spaces.Box(0, 1, (1,), np.float32),
    observations={state: np.float32([state != "Zero"]) for state in ("A", "Zero", END)},
)


@check(RECURRENT, PADDING_TRAINED)
def test_padding(lab):
    """The zeros that pad a short sequence are not experience.

    Some episodes end after one step. The others go on to an observation of all zeros, which pays 1.
    """
    value = lab.train(ZERO_AFTER_A, effort=1.5).value("Zero")
    wrong = {PADDING_TRAINED: {"V(Zero)": min(value, 0.7)}}
    lab.expect({"V(Zero)": value}, {"V(Zero)": 1}, 0.1, wrong)


MEMORY_LEAK = Fault(
    "part of the recurrent state outlives its episode",
    "Reset all of the state at an episode's start: both of an LSTM's tensors, in every layer.",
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


@check(RECURRENT, MEMORY_LEAK)
def test_last_episode_forgotten(lab):
    """Nothing seen in one episode can be used in the next.

    The cue comes in one episode and the question in the next, so no answer should beat chance.
    """
    agent = lab.train(YESTERDAY, epsilon=EPSILON, effort=2)
    share = right_answers(agent.journal.last(1 / 3))
    leak = {"right answers": max(share, 0.75)}
    lab.expect({"right answers": share}, {"right answers": 0.5}, 0.08, {MEMORY_LEAK: leak})

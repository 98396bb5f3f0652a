"""Memory in the learner: each sequence is trained, and closed, with its own state."""

from statistics import fmean

import numpy as np
from gymnasium import spaces

from minirl.testing.cases import RECURRENT, only
from minirl.testing.checks import check
from minirl.testing.faults import Fault
from minirl.testing.mdp import END, Mdp, cut, finish, go, in_a_dict
from minirl.testing.probes import ENTROPY_COEF, FAVOURITE, GAP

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
    dragged_up = {"V(X/first)": (2 * 0.5 - 0.5) / 3}  # two such X for each true first one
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
    dragged_up = {STATE_AHEAD: {"V(X/twice)": 0.5}}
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
    settings |= {"clip": 0.95, "entropy_coef": ENTROPY_COEF, "effort": 3}

    def expect_cue_known(**lengths):
        agent = lab.train_unless_refused(probe, **settings, **lengths)
        best = agent.probabilities("X/left")[0], agent.probabilities("X/right")[1]
        gap = agent.value("X/left") - agent.value("X/right")
        observed = {"p(best)": fmean(best), "share of the values' gap": gap / 4}
        lab.expect(observed, {"p(best)": FAVOURITE, "share of the values' gap": 1}, 0.12)

    # Six rows hold whole episodes, with or without a row for each reset: no stored state is needed.
    whole = {"rollout_length": 6, "sequence_length": 6, "num_envs": 12, "minibatch_size": 72}
    with lab.blaming(STATES_MIXED, lambda: expect_cue_known(**whole)):
        expect_cue_known(rollout_length=1, num_envs=64)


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
    agent = lab.train(TWO_PATHS, **SHORT_SEQUENCES, effort=2)

    def control():
        """The value that should close the rollout is right, and so is A in long rollouts."""
        long = lab.train(TWO_PATHS, rollout_length=64, sequence_length=64, num_envs=2, effort=2)
        observed = {"V(X/later)": agent.value("X/later"), "V(A)": long.value("A")}
        lab.expect(observed, {"V(X/later)": 2, "V(A)": 1}, 0.12)

    with lab.blaming(BLANK_CLOSE, control):
        lab.expect({"V(A)": agent.value("A")}, {"V(A)": 1}, 0.12)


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
CUT_IN_PLAIN_SIGHT = Mdp({"A": [go("X"), cut("X")], "X": [finish(2)]}, starts=["A", "X"])


@check(only(RECURRENT, "ppo"), WRONG_FINAL_STATE)
def test_truncation_with_own_memory(lab):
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

    with lab.blaming(WRONG_FINAL_STATE, control):
        lab.expect(observed, {"V(Left)": 1, "V(Right)": -1}, 0.1)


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
    lab.expect(observed, {"V(A)": 1, "V(B)": -1}, 0.15, {AXES_MIXED: {"V(A)": 0, "V(B)": 0}})


PADDING_TRAINED = Fault(
    "padding is trained on", "Leave the padded steps of a sequence out of every term of the loss."
)
ZERO_AFTER_A = Mdp(
    {"A": [go("Zero"), finish(0), finish(0)], "Zero": [finish(1)]},
    starts=["A"],
    observation_space=spaces.Box(0, 1, (1,), np.float32),
    observations={state: np.float32([state != "Zero"]) for state in ("A", "Zero", END)},
)
NO_ZERO_AFTER_A = Mdp(ZERO_AFTER_A.states, starts=["A"])  # each state is one-hot


@check(RECURRENT, PADDING_TRAINED)
def test_padding(lab):
    """The zeros that pad a short sequence are not experience.

    Some episodes end after one step. The others go on to an observation of all zeros, which pays 1.
    """

    def expect_its_pay(probe):
        lab.expect({"V(Zero)": lab.train(probe, effort=1.5).value("Zero")}, {"V(Zero)": 1}, 0.1)

    with lab.blaming(PADDING_TRAINED, lambda: expect_its_pay(NO_ZERO_AFTER_A)):
        expect_its_pay(ZERO_AFTER_A)

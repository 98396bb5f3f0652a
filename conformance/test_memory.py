"""Memory: recurrent state lasts exactly as long as its episode, and belongs to one agent."""

from statistics import fmean

import numpy as np

from minirl.testing import Unsupported, faults
from minirl.testing.cases import ACTORS, MASKED_RECURRENT, PRIORITIZED, RECURRENT, having, only
from minirl.testing.checks import check, value_check
from minirl.testing.faults import Fault
from minirl.testing.mdp import Mdp, cut, finish, go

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
INFERENCE_STATE = Fault(
    "inference does not carry the network's recurrent state",
    "Pass the state from each call to the next whole and unchanged: every tensor, in its order.",
)
RECALL_FAULTS = faults.NO_MEMORY, INFERENCE_STATE


def train_recall(lab):
    """An agent that answers all three questions."""
    agent = lab.train(RECALL, **RECALLING)
    answers = {state: int(agent.act(state)) for state in ANSWERS}
    texts = f"{ANSWERS}", f"{answers}"
    if len(set(answers.values())) == 1:
        # No one answer is right for half of the questions, so whoever does better remembers.
        remembered = right_answers(agent.journal.last(1 / 4)) > 0.7
        lab.require(not remembered, *texts, INFERENCE_STATE)
        first, *others = map(agent.outputs, ANSWERS)
        lab.require(not np.allclose(first, others, atol=1e-6), *texts, faults.NO_MEMORY)
    lab.require(answers == ANSWERS, *texts, final=False)
    return agent


def right_answers(steps):
    return fmean(step.reward for step in steps if step.state.startswith("Ask"))


@check(EVERY_RECURRENT, *RECALL_FAULTS, quick=RECURRENT)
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


@check(EVERY_RECURRENT, *RECALL_FAULTS, ACTOR_STATE, quick=RECURRENT)
def test_actor_memory(lab):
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
    with lab.blaming(ACTOR_STATE, control):
        require_actor_as_good(agent, ANSWERS)


@check(RECURRENT, *RECALL_FAULTS)
def test_memory_in_inference(lab):
    """After any history, the greedy action is the one that the network's outputs favour.

    The agent of `recall` is asked about random histories, where its preferences are less firm.
    """
    lab.needs_discrete()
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


@check(RECURRENT, *RECALL_FAULTS, EVALUATION_STATE, quick=RECURRENT)
def test_memory_in_evaluation(lab):
    """The library's own evaluation loop keeps memory within episodes, and not between them."""

    def require_all_right(agent, probe):
        # An env that has played its share may run on, uncared for, until the rest finish.
        copies = lab.evaluate(agent, probe, 100)[1].copies
        share = right_answers(step for steps in copies for step in steps[: len(steps) // 2])
        lab.require(share == 1, "100% right", f"{share:.0%} right")

    def control():
        same_question = Mdp({"Ask": question(0)}, starts=["Ask"], actions=3)  # in any memory
        require_all_right(lab.train(same_question, epsilon=EPSILON), same_question)

    agent = train_recall(lab)
    with lab.blaming(EVALUATION_STATE, control):
        require_all_right(agent, RECALL)


SHARED_MEMORY = Fault(
    "agents share recurrent state",
    "Keep one state for each agent id, and reset only the agent named.",
)


@check(RECURRENT, *RECALL_FAULTS, SHARED_MEMORY, quick=RECURRENT)
def test_agents_never_share_memory(lab):
    """Agents played by one policy each have a memory of their own.

    Three agents get different cues. They act in changing order and company, and one is reset.
    """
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

    with lab.blaming(SHARED_MEMORY, control):
        lab.require(answers == expected, f"{expected}", f"{answers}")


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
    # Of 600 guesses or more, luck gets 65% right less than once in a billion runs.
    lab.require(share < 0.65, "50% right", f"{share:.0%} right", MEMORY_LEAK)
    lab.expect({"right answers": share}, {"right answers": 0.5}, 0.08)
    cued = [step for step in agent.journal.last(1 / 3) if step.state in YESTERDAY.starts]
    if fmean(step.reward for step in cued) < 0.65:
        raise Unsupported("no evidence: the policy guesses even where the cue is in sight")

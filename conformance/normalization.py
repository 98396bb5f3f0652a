"""Normalisation: running statistics are right, and every observation meets them once."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing.cases import DQN, PLAIN, PPO
from minirl.testing.checks import check
from minirl.testing.controls import require_repeatable
from minirl.testing.mdp import END, Mdp, cut, finish, go, in_a_dict
from minirl.testing.verdicts import Unread


def floats(*numbers):
    return np.array(numbers, np.float32)


# The same endings twice: plainly, and far from zero.
ENDINGS = Mdp(
    {"A": [cut("B")], "B": [cut("B", reward=1)], "C": [finish(-1, to="B")]}, starts=["A", "B", "C"]
)
ENDINGS_FAR_AWAY = replace(
    ENDINGS,
    observation_space=spaces.Box(0, 200, (2,), np.float32),
    observations={
        "A": floats(100, 100),
        "B": floats(100, 99),
        "C": floats(99, 100),
        END: floats(100, 100),
    },
)


@check(PLAIN)
def normalized_endings(lab):
    agent = lab.train(ENDINGS_FAR_AWAY, normalize_observations=True)
    lab.expect_values_or_blame(agent, ENDINGS, faults.UNEVENLY_NORMALIZED)


@check(PPO + DQN)
def dict_normalized_endings(lab):
    agent = lab.train_unless_refused(in_a_dict(ENDINGS_FAR_AWAY), normalize_observations=True)
    lab.expect_values_or_blame(agent, ENDINGS, faults.UNEVENLY_NORMALIZED)


CHOICE_FAR_AWAY = replace(
    ENDINGS_FAR_AWAY,
    states={
        "A": [finish(1, action=0), finish(0, action=1)],
        "B": [finish(0, action=0), finish(1, action=1)],
    },
    starts=["A", "B"],
)


@check(PPO + DQN)
def normalizer_in_evaluation(lab):
    """Two observations near 100 want different actions."""
    agent = lab.train(CHOICE_FAR_AWAY, normalize_observations=True, effort=0.5)
    actions = [int(agent.act(state)) for state in "AB"]
    lab.require(actions == [0, 1], "greedy actions [0, 1]", f"{actions}", final=False)

    def require_faithful_evaluation(agent):
        before = agent.outputs("A")
        score = lab.score(agent, agent.witnessed.probe, 40)
        lab.require(score == 1, "a mean return of 1", f"{score:.2f}")
        after = agent.outputs("A")
        lab.require(np.allclose(before, after, atol=1e-6), f"outputs {before}", f"then {after}")

    def control():
        require_faithful_evaluation(lab.train(Mdp(CHOICE_FAR_AWAY.states, ["A", "B"]), effort=0.5))

    with lab.blaming(faults.EVALUATION_STATISTICS, control):
        require_faithful_evaluation(agent)


def seesaw(mean, deviation):
    """All envs show one observation and then the other, so the variance lies between the steps."""
    signs = {"A": floats(-1, 1), "B": floats(1, -1), END: floats(0, 0)}
    return Mdp(
        {"A": [go("B")], "B": [go("A")]},
        starts=["A"],
        observation_space=spaces.Box(-200, 200, (2,), np.float32),
        observations={state: mean + deviation * sign for state, sign in signs.items()},
    )


@check(PPO + DQN)
def normalizer_statistics(lab):
    """With frozen weights, 90 and 110 by turns must give the outputs that -1 and 1 give when the
    same network has no normaliser."""

    def outputs(probe, **settings):
        agent = lab.train(probe, steps=512, lr=0.0, epochs=1, gradient_steps=1, **settings)
        return np.array([agent.outputs(state) for state in "AB"])

    normalized, plain = outputs(seesaw(100, 10), normalize_observations=True), outputs(seesaw(0, 1))
    holds = np.abs(normalized - plain).max() < 0.1 * np.ptp(plain, axis=0).max()
    expected, observed = (f"outputs {each.round(3).tolist()}" for each in (plain, normalized))
    with lab.blaming(faults.WRONG_STATISTICS, lambda: require_repeatable(lab)):
        lab.require(holds, expected, observed, final=False)


BETS = {
    "one step": Mdp({"A": [finish(3), finish(-3)]}, starts=["A"]),
    "five steps": Mdp({"A": [finish(3), finish(-3), *[go("A", 3), go("A", -3)] * 4]}, starts=["A"]),
}


@check(PPO)
def reward_scale(lab):
    """Steps pay 3 or -3, with gamma 0.8. The deviation is 3 if episodes last one step, and 4.3 if
    they last five on average. With frozen weights, it is the factor by which a value changes."""
    settings = {"lr": 0.0, "epochs": 1, "gamma": 0.8, "gae_lambda": 1.0}
    settings |= {"num_envs": 32, "rollout_length": 2}  # so most returns span two rollouts
    lab.needs_extras("normalize_rewards")
    plain = lab.train(BETS["one step"], steps=512, **settings).value()
    if plain == 0:
        raise Unread("the untrained critic gives exactly 0, which hides the scale")
    observed = {
        name: lab.train(probe, normalize_rewards=True, effort=2, **settings).value() / plain
        for name, probe in BETS.items()
    }
    expected = {"one step": 3, "five steps": 3 / np.sqrt(1 - 0.8**2 * 4 / 5)}
    with lab.blaming(faults.WRONG_REWARD_SCALE, lambda: require_repeatable(lab)):
        lab.expect(observed, expected, 0.4)

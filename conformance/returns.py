"""Returns: how far a trace or an n-step window reaches, and where it stops.

At the true values every TD error is zero, which hides any fault in a trace. These probes keep the
errors alive with states that look alike. Memory would tell those apart, so a recurrent
agent is read after its first rollout instead.
"""

from minirl.rules import faults
from minirl.testing import signatures
from minirl.testing.cases import APPO, DQN, MASKED, N_STEP, PPO, RECURRENT, having, only
from minirl.testing.checks import check, value_check
from minirl.testing.mdp import Mdp, cut, finish, go

FORK = Mdp(
    {
        "A": [go("X/good")],
        "X/good": [finish(2.5, restart="B")],
        "B": [go("X/bad")],
        "X/bad": [finish(-2.5, restart="A")],
    },
    starts=["A", "B"],
    reads=["A", "B"],
)


@value_check(
    PPO + only(MASKED, "ppo"),
    signatures.FULL_TRACE,
    signatures.ONE_STEP_TARGETS,
    signatures.TRACE_UNDISCOUNTED,
    quick=PPO,
    gamma=0.4,
    gae_lambda=0.6,
    rollout_length=24,
    num_envs=4,
    minibatch_size=96,
    effort=1.5,
)
def gae_lambda():
    return FORK


ONE_WAIT = Mdp({"A": [go("B")], "B": [finish(2.5)]}, starts=["A"])


@check(only(RECURRENT, "ppo"), rule="gae_lambda")
def first_gae_targets(lab):
    """A target is the later return with weight lambda, and the critic's guess with the rest.

    A leads to B, which pays 2.5. The agent gets one rollout of one episode from each env, and one
    pass of tiny minibatches, so it learns targets that were built with the untrained critic.
    """
    gamma, lam, envs = 0.8, 0.5, 64 * min(2, 1 + lab.attempt)
    settings = {"gamma": gamma, "gae_lambda": lam, "epochs": 1, "steps": 2 * envs}
    settings |= {"num_envs": envs, "rollout_length": 2, "sequence_length": 2, "minibatch_size": 2}
    guess = lab.train(ONE_WAIT, lr=0.0, **settings).value("B")
    value = lab.train(ONE_WAIT, lr=0.01, final_lr=0.01, **settings).value("A")

    def target(lam):
        return {"V(A)": gamma * (lam * 2.5 + (1 - lam) * guess)}

    wrong = {faults.FULL_TRACE: target(1), faults.ONE_STEP_TARGETS: target(0)}
    lab.expect({"V(A)": value}, target(lam), 0.15, wrong)


@value_check(
    APPO, signatures.ONE_STEP_TARGETS, gamma=0.4, rollout_length=48, num_envs=2, effort=1.5
)
def vtrace_trace():
    return FORK


@value_check(
    PPO + APPO + N_STEP,
    signatures.TRACE_CROSSES_TRUNCATION,
    signatures.TRACE_CROSSES_EPISODES,
    quick=PPO + APPO,
)
def episode_isolation():
    return Mdp(
        {
            "A": [cut("A", restart="X/good")],
            "X/good": [finish(1, restart="B")],
            "B": [finish(1, restart="X/bad")],
            "X/bad": [finish(-1, restart="A")],
        },
        starts=["A", "B"],
        reads=["A", "B"],
    )


LONG_FORK = Mdp(
    {
        "A": [go("X/good", 0.5)],  # or a one-step learner's values would all be 0
        "X/good": [go("Y/good", 0.5)],
        "Y/good": [go("Z/good", 0.5)],
        "Z/good": [finish(0.5, restart="B")],
        "B": [go("X/bad")],
        "X/bad": [go("Y/bad", -0.5)],
        "Y/bad": [go("Z/bad", -0.5)],
        "Z/bad": [finish(-0.5, restart="A")],
    },
    starts=["A", "B"],
    reads=["A", "B"],
)


@value_check(
    DQN + N_STEP + having(N_STEP, masked=True),
    signatures.ONE_STEP_TARGETS,
    signatures.WINDOW_TOO_SHORT,
    signatures.WINDOW_TOO_LONG,
    quick=N_STEP,
    gamma=0.9,
    effort=1.5,
)
def n_step_length():
    return LONG_FORK


@value_check(
    N_STEP,
    signatures.ONE_STEP_TARGETS,
    gamma=0.9,
    rollout_length=1,
    num_envs=16,
    gradient_steps=1,
    effort=1.5,
)
def n_step_across_rollouts():
    return LONG_FORK


@value_check(
    N_STEP + having(N_STEP, prioritized=True),
    signatures.WINDOW_BOOTSTRAP_DISCOUNTED_ONCE,
    signatures.SHORT_WINDOW_FULLY_DISCOUNTED,
    signatures.WINDOW_REWARDS_UNDISCOUNTED,
    signatures.WINDOW_CROSSES_TRUNCATION,
    quick=N_STEP,
)
def n_step_discounts():
    return Mdp(
        {"A": [go("B", -1)], "B": [go("C")], "C": [go("D", 1)], "D": [cut("D", reward=1)]},
        starts=["A"],
    )


@value_check(
    N_STEP,
    signatures.WINDOW_KEEPS_FIRST_FLAG,
    signatures.TERMINATION_IGNORED,
    rule="termination",
    gamma=0.7,
)
def n_step_termination():
    """A window that reaches a termination is not bootstrapped, wherever in the window it comes."""
    return Mdp({"A": [go("B")], "B": [finish(1.5, to="B")]}, starts=["A"])


SEASON = 12  # steps, and each env's share of the buffer


def season(look, reward, then):
    steps = {f"{look}/{t}": [go(f"{look}/{t + 1}", reward)] for t in range(SEASON - 1)}
    return steps | {f"{look}/{SEASON - 1}": [cut(f"{look}/0", reward, restart=f"{then}/0")]}


SEASONS = Mdp(
    season("Rich", 1, then="Poor") | season("Poor", -1, then="Rich"),
    starts=["Rich/0", "Poor/0"],
    reads=["Rich/0", "Poor/0"],
)


@check(N_STEP)
def n_step_write_position(lab):
    """Episodes pay 1 and -1 a step by turns. The buffer holds one episode of each env, so its
    oldest step is always from the other kind than its newest."""
    agent = lab.train(SEASONS, num_envs=8, replay_capacity=8 * SEASON, effort=1.5)
    lab.expect_values_or_blame(agent, SEASONS, faults.WINDOW_WRAPS)


@value_check(
    DQN + N_STEP,
    signatures.TERMINATION_IGNORED,
    signatures.TRUNCATION_AS_TERMINATION,
    replay_capacity=128,
)
def overwritten_endings():
    return Mdp({"A": [finish(1, to="A")], "B": [cut("B", reward=1)]}, starts=["A", "B"])

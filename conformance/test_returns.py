"""Returns: how far a trace or an n-step window reaches, and where it stops.

At the true values every TD error is zero, which hides any fault in a trace. These probes keep the
errors alive with states that look alike. Memory would tell those apart, so no case has any.
"""

from minirl.testing import faults
from minirl.testing.cases import APPO, DQN, MASKED, N_STEP, PPO, having, only
from minirl.testing.checks import value_check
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
    faults.FULL_TRACE,
    faults.ONE_STEP_TARGETS,
    faults.TRACE_UNDISCOUNTED,
    quick=PPO,
    gamma=0.4,
    gae_lambda=0.6,
    rollout_length=24,
    num_envs=4,
    minibatch_size=96,
    effort=1.5,
)
def test_gae_lambda():
    """A TD error k steps ahead counts (gamma * lambda)^k."""
    return FORK


@value_check(APPO, faults.ONE_STEP_TARGETS, gamma=0.4, rollout_length=48, num_envs=2, effort=1.5)
def test_vtrace_trace():
    """On fresh data, V-trace's target is the whole return."""
    return FORK


@value_check(
    PPO + APPO + N_STEP,
    faults.TRACE_CROSSES_TRUNCATION,
    faults.TRACE_CROSSES_EPISODES,
    quick=PPO + APPO,
)
def test_episode_isolation():
    """What happens in one episode changes no target in the episode before it."""
    return Mdp(
        {
            "A": [cut("A", restart="X/good")],
            "X/good": [finish(1, restart="B")],
            "B": [finish(0, restart="X/bad")],
            "X/bad": [finish(-1, restart="A")],
        },
        starts=["A", "B"],
        reads=["A", "B"],
    )


@value_check(
    DQN + N_STEP + having(N_STEP, masked=True),
    faults.ONE_STEP_TARGETS,
    faults.WINDOW_TOO_SHORT,
    faults.WINDOW_TOO_LONG,
    quick=N_STEP,
    gamma=0.9,
    effort=1.5,
)
def test_n_step_length():
    """An n-step target sums exactly n rewards."""
    return Mdp(
        {
            "A": [go("X/good")],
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
    N_STEP + having(N_STEP, prioritized=True),
    faults.WINDOW_BOOTSTRAP_DISCOUNTED_ONCE,
    faults.SHORT_WINDOW_FULLY_DISCOUNTED,
    faults.WINDOW_REWARDS_UNDISCOUNTED,
    faults.WINDOW_CROSSES_TRUNCATION,
    quick=N_STEP,
)
def test_n_step_discounts():
    """Each term of an n-step target is discounted by its distance, in a window cut short too."""
    return Mdp(
        {"A": [go("B", -1)], "B": [go("C")], "C": [go("D", 1)], "D": [cut("D", reward=1)]},
        starts=["A"],
    )

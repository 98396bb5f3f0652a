"""Values: what a reward is worth, and what follows the end of an episode or a rollout."""

from minirl.testing import faults
from minirl.testing.cases import (
    ACTORS,
    APPO,
    DQN,
    EACH_FEATURE,
    MASKED,
    MASKED_RECURRENT,
    N_STEP,
    PLAIN,
    PPO,
    PRIORITIZED,
    RECURRENT,
    having,
    only,
)
from minirl.testing.checks import value_check
from minirl.testing.mdp import Mdp, Move, cut, finish, go

# Each final observation repeats the first, so a value that leaks past the end has somewhere to go.
ONE_STEP = Mdp({"A": [finish(2, to="A")], "B": [finish(0, to="B")]}, starts=["A", "B"])


@value_check(EACH_FEATURE, faults.STATES_POOLED, faults.REWARDS_CLIPPED, quick=PLAIN)
def test_reward():
    """The value of an episode's only step is its reward."""
    return Mdp({"A": [finish(-2)], "B": [finish(0.5)], "C": [finish(2)]}, starts=["A", "B", "C"])


@value_check(PLAIN, faults.REWARDS_CENTRED, normalize_rewards=True)
def test_reward_normalization():
    """Normalising rewards only scales them: in units of reward, the values stay the same."""
    return Mdp({"A": [go("B", 0.5)], "B": [finish(2)], "C": [finish(-1)]}, starts=["A", "C"])


@value_check(
    EACH_FEATURE + N_STEP + having(N_STEP, recurrent=True),
    faults.NO_DISCOUNT,
    faults.DISCOUNTED_TWICE,
    faults.NO_FUTURE,
    quick=PLAIN,
)
def test_discount():
    """A reward k steps ahead is worth gamma^k of itself."""
    return Mdp({"A": [go("B")], "B": [go("C")], "C": [finish(2)]}, starts=["A"])


@value_check(
    EACH_FEATURE + N_STEP,
    faults.TERMINATION_IGNORED,
    faults.TERMINATION_INTO_NEXT_EPISODE,
    quick=PLAIN,
)
def test_termination():
    """Nothing follows a termination: the future is worth zero."""
    return ONE_STEP


@value_check(PLAIN + MASKED + N_STEP, faults.RESET_ROWS_TRAINED, quick=PLAIN)
def test_autoreset():
    """The step that only resets an env is not experience."""
    return ONE_STEP


@value_check(
    PLAIN + MASKED + N_STEP + PRIORITIZED + ACTORS,
    faults.TRUNCATION_AS_TERMINATION,
    faults.TRUNCATION_INTO_NEXT_EPISODE,
    faults.TRUNCATION_FROM_PREVIOUS,
    quick=PLAIN,
    entropy_coef=1.0,  # keeps the policy uniform, so that no importance weight blurs a signature
)
def test_truncation():
    """A time limit cuts the episode, not the task: the final observation's value still counts."""
    return Mdp({"A": [cut("B")], "B": [cut("B", reward=1)]}, starts=["A", "B"])


@value_check(
    RECURRENT + MASKED_RECURRENT + having(N_STEP, recurrent=True),
    faults.TRUNCATION_AS_TERMINATION,
    faults.TRUNCATION_INTO_NEXT_EPISODE,
    faults.TRUNCATION_FROM_PREVIOUS,
    faults.TRUNCATION_WITH_BLANK_MEMORY,
    quick=only(RECURRENT, "ppo"),
    effort=1.5,
)
def test_truncation_with_memory():
    """After a time limit, the final observation is valued with the memory of its episode.

    The cut comes at random. With a fixed limit the final history would never be trained on, and a
    correct network could give it any value.
    """
    return Mdp(
        {
            "A": [go("X/later"), *[cut("X/later")] * 3],
            "B": [go("X/later", reward=1), *[cut("X/later", reward=1)] * 3],
            "X/later": [finish(2)],
            "X/first": [finish(-2)],
        },
        starts=["A", "B", "X/first", "X/first"],
        reads=["A", "B"],
    )


@value_check(PLAIN + N_STEP, faults.TRUNCATION_OVERRIDES_TERMINATION)
def test_termination_at_time_limit():
    """An episode that terminates on the step that reaches its time limit has terminated."""
    return Mdp({"A": [Move("A", reward=1, terminated=True, truncated=True)]}, starts=["A"])


@value_check(
    only(EACH_FEATURE, "ppo", "appo"),
    faults.ROLLOUT_END_AS_TERMINATION,
    faults.STALE_BOOTSTRAP,
    quick=PPO + APPO,
    rollout_length=1,
    num_envs=64,
    effort=1.5,
)
def test_rollout_end():
    """A rollout that stops in mid-episode is closed with the value of the next observation."""
    return Mdp({"A": [go("B", 1)], "B": [go("C", 0.5)], "C": [finish(2)]}, starts=["A", "B", "C"])


@value_check(only(EACH_FEATURE, "dqn"), faults.MEAN_BACKUP, faults.MIN_BACKUP, quick=DQN)
def test_best_next_action():
    """Q-learning values a state by its best action, however the agent behaved there."""
    return Mdp({"A": [go("B")], "B": [finish(2, action=0), finish(-1, action=1)]}, starts=["A"])

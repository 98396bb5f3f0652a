"""Values: what a reward is worth, and what follows the end of an episode or a rollout."""

from minirl.testing import signatures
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


@value_check(EACH_FEATURE, signatures.STATES_POOLED, signatures.REWARDS_CLIPPED, quick=PLAIN)
def reward():
    return Mdp({"A": [finish(-2)], "B": [finish(0.5)], "C": [finish(2)]}, starts=["A", "B", "C"])


@value_check(PLAIN, signatures.REWARDS_CENTRED, normalize_rewards=True)
def reward_normalization():
    return Mdp({"A": [go("B", 0.5)], "B": [finish(2)], "C": [finish(-1)]}, starts=["A", "C"])


@value_check(
    EACH_FEATURE + N_STEP + having(N_STEP, recurrent=True),
    signatures.NO_DISCOUNT,
    signatures.DISCOUNTED_TWICE,
    signatures.NO_FUTURE,
    quick=PLAIN,
)
def discount():
    return Mdp({"A": [go("B")], "B": [go("C")], "C": [finish(2)]}, starts=["A"])


@value_check(
    EACH_FEATURE + N_STEP,
    signatures.TERMINATION_IGNORED,
    signatures.TERMINATION_INTO_NEXT_EPISODE,
    quick=PLAIN,
)
def termination():
    return ONE_STEP


@value_check(PLAIN + MASKED + N_STEP, signatures.RESET_ROWS_TRAINED, rule="real_rows", quick=PLAIN)
def autoreset():
    """The step that only resets an env is not experience."""
    return ONE_STEP


@value_check(
    PLAIN + MASKED + N_STEP + PRIORITIZED + ACTORS,
    signatures.TRUNCATION_AS_TERMINATION,
    signatures.TRUNCATION_INTO_NEXT_EPISODE,
    signatures.TRUNCATION_FROM_PREVIOUS,
    rule="time_limit",
    quick=PLAIN,
    entropy_coef=1.0,  # keeps the policy uniform, so that no importance weight blurs a signature
)
def truncation():
    """A time limit cuts the episode, not the task: the final observation's value still counts."""
    return Mdp({"A": [cut("B")], "B": [cut("B", reward=1)]}, starts=["A", "B"])


@value_check(
    RECURRENT + MASKED_RECURRENT + having(N_STEP, recurrent=True),
    signatures.TRUNCATION_AS_TERMINATION,
    signatures.TRUNCATION_INTO_NEXT_EPISODE,
    signatures.TRUNCATION_FROM_PREVIOUS,
    signatures.TRUNCATION_WITH_BLANK_MEMORY,
    rule="time_limit",
    quick=only(RECURRENT, "ppo"),
    effort=1.5,
)
def truncation_with_memory():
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


@value_check(PLAIN + N_STEP, signatures.TRUNCATION_OVERRIDES_TERMINATION)
def termination_at_time_limit():
    return Mdp({"A": [Move("A", reward=1, terminated=True, truncated=True)]}, starts=["A"])


@value_check(
    only(EACH_FEATURE, "ppo", "appo"),
    signatures.ROLLOUT_END_AS_TERMINATION,
    signatures.STALE_BOOTSTRAP,
    quick=PPO + APPO,
    rollout_length=1,
    num_envs=64,
    effort=1.5,
)
def rollout_end():
    return Mdp({"A": [go("B", 1)], "B": [go("C", 0.5)], "C": [finish(2)]}, starts=["A", "B", "C"])


@value_check(
    only(EACH_FEATURE, "dqn"),
    signatures.MEAN_BACKUP,
    signatures.MIN_BACKUP,
    rule="bootstrap",
    quick=DQN,
)
def best_next_action():
    """Q-learning values a state by its best action, however the agent behaved there."""
    return Mdp({"A": [go("B")], "B": [finish(2, action=0), finish(-1, action=1)]}, starts=["A"])

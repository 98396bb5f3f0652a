"""`minirl.evaluate`: a policy's returns in an env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from minirl.core.settings import Count, Range, Settings
from minirl.errors import EnvError
from minirl.policy import Policy
from minirl.runner.episodes import play_episodes
from minirl.runner.seeding import seeded
from minirl.runner.source import EnvLike, EnvSource


@dataclass(frozen=True)
class Evaluation:
    """Raw returns of whole episodes. With several agents, an episode's is their mean.

    It has the lists `returns` and `lengths`, and `mean_return`, `std_return` and `mean_length`.
    """

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))


@dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    episodes: Count = 10
    seed: Annotated[int, Range(0, 2**30)] = 0


def evaluate(
    policy: Policy,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    greedy: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play `episodes` episodes. An Atari id gets the preprocessing saved in the policy."""
    checked = _Arguments(episodes=episodes, seed=seed)
    with seeded(checked.seed):
        source = EnvSource(env, env_kwargs or {}, checked.seed, saved_atari=policy.spec.atari)
    problems = source.spec.differences(policy.spec)
    if policy.spec.masked and not source.spec.masked:
        problems.append("it gives no action mask")
    if problems:
        raise EnvError(f"{source.name} does not fit this policy: {'; '.join(problems)}")
    return Evaluation(
        *play_episodes(policy.network, source, checked.episodes, checked.seed, greedy)
    )

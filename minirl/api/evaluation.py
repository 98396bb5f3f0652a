"""`minirl.evaluate`: a policy's returns in an env."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Annotated, Any

from minirl.api.policy import Policy
from minirl.atari import READY_MADE
from minirl.core.config import MAX_EPISODE_STEPS
from minirl.core.settings import Count, Natural, Range, Settings
from minirl.errors import EnvError, SettingsError, warn
from minirl.runner.episodes import Evaluation, Evaluator, describe_cut
from minirl.runner.progress import warn_of_unseen
from minirl.runner.rendering import watching
from minirl.runner.seeding import seeded
from minirl.runner.source import EnvLike, EnvSource
from minirl.system.paths import user_path


@dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    episodes: Count = 10
    seed: Annotated[int, Range(0, 2**30)] = 0
    max_steps: Count = MAX_EPISODE_STEPS
    env_workers: Natural = 0
    info_keys: tuple[str, ...] = ()


def evaluate(
    policy: Policy,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    greedy: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
    env_workers: int = 0,
    info_keys: Sequence[str] = (),
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
) -> Evaluation:
    """Play `episodes` episodes. An Atari id gets the preprocessing saved in the policy.

    An episode is cut after `max_steps`. `env_workers` and `info_keys` are as in training. `video`
    is an .mp4 file to record the episodes in, and `render` shows them in a window.
    """
    given = _Arguments(
        episodes=episodes,
        seed=seed,
        max_steps=max_steps,
        env_workers=env_workers,
        info_keys=info_keys,  # type: ignore[arg-type]
    )
    is_seen = render or video is not None
    with seeded(given.seed):
        source = EnvSource(env, env_kwargs or {}, given.seed, policy.spec.atari, rendered=is_seen)
    source.read_with(policy.spec.channel_axis, given.info_keys, policy.spec)
    if source.is_atari_vector and policy.spec.atari:
        raise SettingsError(READY_MADE)
    if mismatches := source.mismatches(policy.spec):
        raise EnvError(f"{source.name} does not fit this policy: {'; '.join(mismatches)}")
    if given.env_workers and (is_seen or not source.can_use_workers):
        raise SettingsError("env_workers has no effect on a vector env, or with video or render")

    with ExitStack() as cleanup:
        evaluator = Evaluator(source, given.episodes, greedy, given.max_steps, given.env_workers)
        cleanup.enter_context(closing(evaluator))
        if is_seen:
            file = None if video is None else user_path(video)
            evaluator.watch = cleanup.enter_context(watching(file, render, source.frame_rate))
        result = Evaluation.of(evaluator.play(policy.network, given.seed))
    if any(result.cut):
        warn(describe_cut(result, given.max_steps, "max_steps"))
    if unseen := [key for key in given.info_keys if key not in result.info]:
        warn_of_unseen(unseen)
    return result

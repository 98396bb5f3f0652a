"""Atari games with the standard preprocessing (Mnih et al., 2015; Machado et al., 2018).

ale-py's native vector env does the work on pixels: it repeats each action for four frames, takes
the maximum of the last two, turns that grey, resizes it and stacks it, channel first. Three of
its other features are left off, because they are not what their names suggest:

- `reward_clipping` (on by default) hides the game's score. Rows keep raw rewards, so every
  reported return is a raw score, and the learner clips what it trains on (`clip_rewards`).
- `episodic_life` restarts the whole game at the first lost life, so later lives are never played.
- `life_loss_info` sets `terminated` without a reset, so the two kinds of ending look alike.

Lost lives are counted here instead. One ends the return, and nothing else: the game, its score,
its frame stack and the network's memory go on.
"""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers.vector import TransformObservation
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.settings import Count, Fraction, Natural, Range, Settings
from minirl.core.spaces import Spec
from minirl.envs.vector import AnyVectorEnv, VectorEnvs
from minirl.errors import SettingsError

FRAME_SKIP = 4


@dataclass(frozen=True, kw_only=True)
class Atari(Settings):
    """The `env_kwargs` of an Atari id. A checkpoint keeps them, and evaluation reuses them."""

    frame_size: Annotated[int, Range(8, 210)] = 84  # height and width of a frame
    crop_rows: tuple[Natural, Natural] = (0, 0)  # cut from a resized frame's top and bottom
    frame_stack: Annotated[int, Range(1, 32)] = 4  # frames in one observation
    sticky_actions: Fraction | None = None  # chance that a frame repeats the last; none: the id's
    life_loss: bool = False  # learn as though each lost life ended the episode
    fire_on_reset: bool = True  # press FIRE to start a game
    noop_max: Annotated[int, Range(0, 1000)] = 30  # a game starts with fewer idle frames than this
    max_frames: Count = 108_000  # a longer game is truncated

    def problems(self) -> Iterator[str]:
        if self.frame_size - sum(self.crop_rows) < 8:
            yield f"crop_rows {self.crop_rows} must leave at least 8 of {self.frame_size} rows"


def is_atari(env_id: str) -> bool:
    """Whether the id names an Atari game, such as ALE/Pong-v5 or PongNoFrameskip-v4."""
    if env_id not in gymnasium.registry:
        try:
            importlib.import_module("ale_py")  # registers the games
        except ImportError:
            if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
                raise SettingsError(
                    f'{env_id} needs the atari extra: pip install ".[atari]" in a checkout of '
                    "minirl, or pip install ale-py"
                ) from None
    spec = gymnasium.registry.get(env_id)
    return spec is not None and spec.entry_point == "ale_py.env:AtariEnv"


def make_games(env_id: str, options: Atari, copies: int, threads: int) -> AnyVectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    # Only the game and its stickiness come from the id. Its frame skip would come on top of ours.
    registered = gymnasium.spec(env_id).kwargs
    sticky = options.sticky_actions
    if sticky is None:
        sticky = registered["repeat_action_probability"]
    games = AtariVectorEnv(
        registered["game"],
        copies,
        num_threads=min(threads, copies),
        frameskip=FRAME_SKIP,
        img_height=options.frame_size,
        img_width=options.frame_size,
        stack_num=options.frame_stack,
        repeat_action_probability=sticky,
        use_fire_reset=options.fire_on_reset,
        noop_max=options.noop_max,
        max_num_frames_per_episode=options.max_frames,
        reward_clipping=False,
        episodic_life=False,
        life_loss_info=False,
    )
    rows = slice(options.crop_rows[0], options.frame_size - options.crop_rows[1])
    space = Box(0, 255, (options.frame_stack, rows.stop - rows.start, options.frame_size), np.uint8)
    return TransformObservation(games, lambda obs: obs[:, :, rows], single_observation_space=space)


class AtariEnvs(VectorEnvs):
    def __init__(self, env_id: str, spec: Spec, copies: int, threads: int) -> None:
        assert spec.atari is not None
        self.options = Atari(**spec.atari)
        super().__init__(env_id, spec, make_games(env_id, self.options, copies, threads))

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        lives = self.info["lives"]
        super()._step(actions, row, next_row)
        if self.options.life_loss:  # the next row stays valid: only a real reset makes it final
            row["terminated"] |= row["valid"] & (self.info["lives"] < lives)

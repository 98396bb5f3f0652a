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
from minirl.errors import SettingsError, warn

FRAME_SKIP = 4
STEPS_PER_SECOND = 60 / FRAME_SKIP
SCREEN = dict(img_height=210, img_width=160, grayscale=False, stack_num=1)
DEFAULT_STICKINESS = 0.25  # ale-py's, for an id that states none


@dataclass(frozen=True, kw_only=True)
class Atari(Settings):
    """The `env_kwargs` of an Atari id. A checkpoint keeps them, and evaluation reuses them."""

    frame_size: Annotated[int, Range(8, 210)] = 84  # height and width of a frame
    crop_rows: tuple[Natural, Natural] = (0, 0)  # cut from a resized frame's top and bottom
    frame_stack: Annotated[int, Range(1, 32)] = 4  # frames in one observation
    max_pool: bool = True  # a frame is the maximum of the last two screens, since sprites flicker
    sticky_actions: Fraction | None = None  # chance that a frame repeats the last; none: the id's
    life_loss: bool = False  # learn as though each lost life ended the episode
    fire_on_reset: bool = True  # press FIRE to start a game
    noop_max: Annotated[int, Range(0, 1000)] = 30  # a game starts with fewer idle frames than this
    max_frames: Count = 108_000  # a longer game is truncated
    full_action_space: bool = False  # all 18 actions, and not only those that the game uses

    def problems(self) -> Iterator[str]:
        if self.frame_size - sum(self.crop_rows) < 8:
            yield f"crop_rows {self.crop_rows} must leave at least 8 of {self.frame_size} rows"

    def to_dict(self) -> dict[str, Any]:
        """Newer options are left out at their defaults, so that an older run's record is equal."""
        newer = {"max_pool": True, "full_action_space": False}
        return {k: x for k, x in super().to_dict().items() if (k, x) not in newer.items()}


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


def warn_of_dropped_arguments(env_id: str, options: Atari) -> None:
    """Only the game and its stickiness come from an id. Its frame skip would add to ours."""
    spec = gymnasium.spec(env_id)
    asked = dict(spec.kwargs)
    for name in ("game", "repeat_action_probability", "frameskip", "render_mode", "sound_obs"):
        asked.pop(name, None)
    limit = asked.pop("max_num_frames_per_episode", None) or Atari.max_frames
    limit = min(limit, FRAME_SKIP * (spec.max_episode_steps or limit))
    if options.max_frames == Atari.max_frames != limit:
        warn(f"{env_id}'s own time limit is not used: set max_frames={limit} in env_kwargs")
    if asked.pop("full_action_space", False) and not options.full_action_space:
        warn(f"{env_id}'s full action space is not used: set full_action_space=true in env_kwargs")
    standard = {"obs_type": "grayscale", "mode": 0, "difficulty": 0, "continuous": False}
    dropped = [f"{k}={x!r}" for k, x in asked.items() if x is not None and x != standard.get(k)]
    dropped += [wrapper.name for wrapper in spec.additional_wrappers]
    if dropped:
        warn(
            f"{env_id} is played without its {', '.join(dropped)}, which ale-py's vector env does "
            f"not take. To keep that, pass a function that calls gymnasium.make({env_id!r}) and "
            "adds any preprocessing, such as gymnasium.wrappers.AtariPreprocessing"
        )


def _emulators(env_id: str, options: Atari, copies: int, **pictures: Any) -> AnyVectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    registered, sticky = gymnasium.spec(env_id).kwargs, options.sticky_actions
    if sticky is None:
        sticky = registered.get("repeat_action_probability", DEFAULT_STICKINESS)
    return AtariVectorEnv(
        registered["game"],
        copies,
        frameskip=FRAME_SKIP,
        repeat_action_probability=sticky,
        full_action_space=options.full_action_space,
        use_fire_reset=options.fire_on_reset,
        noop_max=options.noop_max,
        max_num_frames_per_episode=options.max_frames,
        reward_clipping=False,
        episodic_life=False,
        life_loss_info=False,
        **pictures,
    )


def make_games(env_id: str, options: Atari, copies: int, threads: int) -> AnyVectorEnv:
    side, stack = options.frame_size, options.frame_stack
    pictures = dict(img_height=side, img_width=side, stack_num=stack, maxpool=options.max_pool)
    games = _emulators(env_id, options, copies, num_threads=min(threads, copies), **pictures)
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


class ShownAtariEnvs(AtariEnvs):
    """The vector env cannot render. A twin with the same seed and actions plays in colour."""

    def __init__(self, env_id: str, spec: Spec, copies: int, threads: int) -> None:
        super().__init__(env_id, spec, copies, threads)
        self.twin = _emulators(env_id, self.options, copies, num_threads=1, **SCREEN)

    def _reset(self, row: Rows, seed: int) -> None:
        super()._reset(row, seed)
        self.screens = self.twin.reset(seed=seed)[0]

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        super()._step(actions, row, next_row)
        self.screens = self.twin.step(actions)[0]

    def render(self) -> Any:
        return self.screens[0, -1]

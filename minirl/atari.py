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

That vector env takes no mode and no difficulty. An id that has one is played by `Emulator`.
"""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import TransformObservation
from numpy.typing import NDArray

from minirl.core.batch import Rows
from minirl.core.settings import Count, Fraction, Natural, Range, Settings
from minirl.core.spaces import Spec
from minirl.envs.emulator import Emulator
from minirl.envs.vector import AnyVectorEnv, VectorEnvs
from minirl.errors import SettingsError

FRAME_SKIP = 4
STANDARD_SKIPS = 1, (2, 5)  # those of ale-py's older ids, which leave the skipping to a wrapper
SCREEN = dict(img_height=210, img_width=160, grayscale=False, stack_num=1)
DEFAULT_STICKINESS = 0.25  # ale-py's, for an id that states none
READY_MADE = (
    "a ready-made AtariVectorEnv clips the score by default, may end an episode without a reset, "
    "and does not say whether it does: give the game's id instead, such as ALE/Pong-v5"
)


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
    max_frames: Count = 108_000  # a longer game is truncated; by default, as the id says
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


@dataclass(frozen=True)
class Game:
    """What an id asks for."""

    rom: str
    sticky_actions: float
    frame_skip: int | tuple[int, int]
    max_frames: int
    full_action_space: bool
    variant: dict[str, Any]  # what ale-py's vector env does not take, such as a mode

    @classmethod
    def of(cls, env_id: str | EnvSpec) -> Self | None:
        """None for an id with observations or wrappers of its own, which is an ordinary env."""
        spec = gymnasium.spec(env_id) if isinstance(env_id, str) else env_id
        asked = {name: value for name, value in spec.kwargs.items() if value is not None}
        asked.pop("render_mode", None)
        observed = asked.pop("obs_type", "rgb")
        if asked.pop("sound_obs", False) or observed == "ram" or spec.additional_wrappers:
            return None
        skip = asked.pop("frameskip", FRAME_SKIP)
        limits = [asked.pop("max_num_frames_per_episode", None)]
        if spec.max_episode_steps:  # which counts the id's own steps
            limits.append(spec.max_episode_steps * (skip if isinstance(skip, int) else FRAME_SKIP))
        return cls(
            rom=asked.pop("game"),
            sticky_actions=asked.pop("repeat_action_probability", DEFAULT_STICKINESS),
            frame_skip=FRAME_SKIP if skip in STANDARD_SKIPS else skip,
            max_frames=min(filter(None, limits), default=Atari.max_frames),
            full_action_space=asked.pop("full_action_space", False),
            variant={name: value for name, value in asked.items() if value is not False},
        )

    @property
    def steps_per_second(self) -> float:
        return 60 / float(np.mean(self.frame_skip))


def standard(env_id: EnvSpec) -> EnvSpec:
    """The game and its stickiness alone, which is all that runs of format 1 took from an id."""
    kwargs = {k: x for k, x in env_id.kwargs.items() if k in ("game", "repeat_action_probability")}
    return replace(env_id, kwargs=kwargs, max_episode_steps=None, additional_wrappers=())


def _emulators(
    env_id: str | EnvSpec, options: Atari, copies: int, threads: int, **pictures: Any
) -> AnyVectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    game = Game.of(env_id)
    assert game is not None
    limit = game.max_frames if options.max_frames == Atari.max_frames else options.max_frames
    arguments: dict[str, Any] = dict(
        game=game.rom,
        frameskip=game.frame_skip,
        repeat_action_probability=_stickiness(game, options),
        full_action_space=options.full_action_space,
        use_fire_reset=options.fire_on_reset,
        noop_max=options.noop_max,
        max_num_frames_per_episode=limit,
        **pictures,
    )
    if game.variant or isinstance(game.frame_skip, tuple):
        try:
            return SyncVectorEnv([partial(Emulator, **arguments, **game.variant)] * copies)
        except (RuntimeError, TypeError) as error:
            raise SettingsError(f"cannot play {game.rom} with {game.variant}: {error}") from None
    return AtariVectorEnv(
        num_envs=copies,
        num_threads=min(threads, copies),
        reward_clipping=False,
        episodic_life=False,
        life_loss_info=False,
        **arguments,
    )


def _stickiness(game: Game, options: Atari) -> float:
    return game.sticky_actions if options.sticky_actions is None else options.sticky_actions


def make_games(env_id: str | EnvSpec, options: Atari, copies: int, threads: int) -> AnyVectorEnv:
    side, stack = options.frame_size, options.frame_stack
    pictures = dict(img_height=side, img_width=side, stack_num=stack, maxpool=options.max_pool)
    games = _emulators(env_id, options, copies, threads, **pictures)
    rows = slice(options.crop_rows[0], options.frame_size - options.crop_rows[1])
    space = Box(0, 255, (options.frame_stack, rows.stop - rows.start, options.frame_size), np.uint8)
    return TransformObservation(games, lambda obs: obs[:, :, rows], single_observation_space=space)


class AtariEnvs(VectorEnvs):
    def __init__(self, env_id: str | EnvSpec, spec: Spec, copies: int, threads: int) -> None:
        from ale_py import Action

        game = Game.of(env_id)
        assert spec.atari is not None
        assert game is not None
        self.options = Atari(**spec.atari)
        name = env_id if isinstance(env_id, str) else env_id.id
        super().__init__(name, spec, make_games(env_id, self.options, copies, threads))
        self.ale = getattr(self.env.unwrapped, "ale", None)  # which only the native env has
        # That presses FIRE for one frame, which a sticky action may swallow. So a game's first
        # step presses it again, whatever the action.
        self.fire: int | None = None
        is_sticky = _stickiness(game, self.options) > 0 and spec.plays_the_id
        if self.ale and is_sticky and self.options.fire_on_reset:
            actions = self.ale.get_action_set()
            self.fire = actions.index(Action.FIRE) if Action.FIRE in actions else None

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        lives = self.info["lives"]
        if self.fire is not None:
            actions[row["first"]] = self.fire
        super()._step(actions, row, next_row)
        if self.options.life_loss:  # the next row stays valid: only a real reset makes it final
            row["terminated"] |= row["valid"] & (self.info["lives"] < lives)


class ShownAtariEnvs(AtariEnvs):
    """The native env cannot render. A twin with the same seed and actions plays in colour."""

    def __init__(self, env_id: str | EnvSpec, spec: Spec, copies: int, threads: int) -> None:
        super().__init__(env_id, spec, copies, threads)
        self.twin = _emulators(env_id, self.options, copies, 1, **SCREEN) if self.ale else None

    def _reset(self, row: Rows, seed: int) -> None:
        super()._reset(row, seed)
        if self.twin:
            self.screens = self.twin.reset(seed=seed)[0]

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        super()._step(actions, row, next_row)
        if self.twin:
            self.screens = self.twin.step(actions)[0]

    def render(self) -> Any:
        return self.screens[0, -1] if self.twin else super().render()

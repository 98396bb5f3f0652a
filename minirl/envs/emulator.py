"""One Atari game, preprocessed as by ale-py's vector env, which takes no mode and no difficulty."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

Frames = NDArray[np.uint8]

STICKY_FIRE_FRAMES = 5  # sticky actions swallow them all in one game of a thousand


class Emulator(gymnasium.Env[Frames, Any]):
    """The arguments are those of `AtariVectorEnv`, and then any others of `AtariEnv`."""

    def __init__(
        self,
        *,
        frameskip: int | tuple[int, int],
        repeat_action_probability: float,
        use_fire_reset: bool,
        noop_max: int,
        max_num_frames_per_episode: int,
        img_height: int,
        img_width: int,
        stack_num: int,
        maxpool: bool,
        **game: Any,
    ) -> None:
        from ale_py import Action, AtariEnv

        sticky = repeat_action_probability
        self.game = AtariEnv(frameskip=1, obs_type="ram", repeat_action_probability=sticky, **game)
        self.ale, self.action_space = self.game.ale, self.game.action_space
        self.observation_space = Box(0, 255, (stack_num, img_height, img_width), np.uint8)
        self.skips = range(*frameskip) if isinstance(frameskip, tuple) else [frameskip]
        self.noop_max, self.max_frames, self.maxpool = noop_max, max_num_frames_per_episode, maxpool
        fires = use_fire_reset and "FIRE" in self.game.get_action_meanings()
        self.opening = [Action.FIRE] * fires * (STICKY_FIRE_FRAMES if sticky else 1)
        self.noop = Action.NOOP
        height, width = self.ale.getScreenDims()
        self.rows, self.columns = area_weights(img_height, height), area_weights(img_width, width)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Frames, Any]:
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        idle = int(self.np_random.integers(max(1, self.noop_max))) - len(self.opening)
        for action in self.opening + [self.noop] * idle:
            self.ale.act(action)
            if self.ale.game_over():
                self.ale.reset_game()
        self.frames, self.stack = 0, np.zeros(self.observation_space.shape or (), np.uint8)
        return self._push(self.ale.getScreenGrayscale()), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        score, screens = 0.0, []
        for _ in range(self.np_random.choice(self.skips)):
            _, reward, terminated, _, _ = self.game.step(action)
            score, self.frames = score + float(reward), self.frames + 1
            screens.append(self.ale.getScreenGrayscale())
            if terminated or self.frames >= self.max_frames:
                break
        screen = np.max(screens[-2:], axis=0) if self.maxpool else screens[-1]
        truncated = self.frames >= self.max_frames and not terminated
        return self._push(screen), score, terminated, truncated, {"lives": self.ale.lives()}

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def _push(self, screen: Frames) -> Frames:
        frame = (self.rows @ screen @ self.columns.T).round().astype(np.uint8)
        self.stack = np.concatenate([self.stack[1:], frame[None]])
        return self.stack


def area_weights(size: int, original: int) -> NDArray[np.float32]:
    """[size, original]: the share of each new pixel that each old one covers."""
    edges, pixels = np.linspace(0, original, size + 1)[:, None], np.arange(original)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(overlaps.clip(min=0) * size / original, np.float32)

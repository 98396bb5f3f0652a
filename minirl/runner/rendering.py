"""Seeing a policy play: any env's frames, handed to Gymnasium's own wrappers."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import HumanRendering, RecordVideo

from minirl.envs.base import Envs
from minirl.errors import EnvError, MinirlError, SettingsError, warn
from minirl.system.paths import require_writable, writing

VIDEO_BYTES = 2**30  # RecordVideo holds every frame in memory until the end


class Screen(gymnasium.Env[None, None]):
    """An env that only shows the frame that it was last given."""

    render_mode = "rgb_array"

    def __init__(self, frames_per_second: float) -> None:
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": frames_per_second}
        self.frame: Any = None

    def step(self, action: None) -> tuple[None, float, bool, bool, dict[str, Any]]:
        return None, 0.0, False, False, {}

    def render(self) -> Any:
        return self.frame


@contextmanager
def watching(video: Path | None, window: bool, fps: float) -> Iterator[Callable[[Envs], None]]:
    """Yields the function that takes the next frame. The video is written at the end."""
    screen, recorder = Screen(fps), None
    with ExitStack() as cleanup:
        try:
            viewer = cleanup.enter_context(closing(HumanRendering(screen))) if window else None
            if video is not None:
                _check_path(video)
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "video")
                recorder = RecordVideo(screen, str(folder), episode_trigger=lambda _: False)
                cleanup.callback(lambda: recorder.recorded_frames.clear())
                recorder.start_recording("all")
            left_out = 0

            def take(envs: Envs) -> None:
                nonlocal left_out
                screen.frame = _frame(envs)
                if viewer:
                    viewer.step(None)
                if recorder and len(recorder.recorded_frames) * screen.frame.nbytes < VIDEO_BYTES:
                    recorder.step(None)
                elif recorder:
                    left_out += 1

            yield take
        except gymnasium.error.DependencyNotInstalled:
            raise MinirlError(
                'seeing a policy needs the video extra: pip install ".[video]" in a checkout of '
                "minirl, or pip install moviepy pygame-ce"
            ) from None
        if recorder and video:
            if left_out:
                count = len(recorder.recorded_frames)
                warn(f"the video has only the first {count:,} frames: play fewer episodes")
            frames = recorder.recorded_frames
            if int(sum([1 / fps] * len(frames)) * fps) < len(frames):
                recorder.step(None)  # moviepy would round the last frame away
            recorder.stop_recording()  # type: ignore[no-untyped-call]
            with writing(video):
                shutil.move(folder / "all.mp4", video)


def _check_path(video: Path) -> None:
    if video.suffix != ".mp4" or video.is_dir():
        raise SettingsError(f"video must be a file that ends in .mp4, not {video}")
    require_writable(video)


def _frame(envs: Envs) -> Any:
    try:
        frame = envs.render()
    except (NotImplementedError, AttributeError) as error:
        frame = error
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[-1] == 3):
        got = f"shape {frame.shape}" if isinstance(frame, np.ndarray) else repr(frame)
        raise EnvError(
            f"{envs.name} cannot be shown: its render() must return an array [height, width, 3], "
            f'and gave {got}. A factory should take render_mode, or set it to "rgb_array"'
        )
    return frame.astype(np.uint8)  # a copy, since the env may draw on the same array again

"""Tells the trainer's steps from the env's, behind wrappers that skip frames or press keys."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any


class Calls:
    """One step of the trainer is one call of the outermost wrapper, however many reach the env."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.outermost: FrameType | None = None
        self.is_repeat = self.in_reset = False
        self.wrappers: list[Any] = []

    def notice(self) -> None:
        """Looks at the calls that led here."""
        before, self.outermost, self.in_reset = self.outermost, None, False
        frame: FrameType | None = sys._getframe(2)
        self.wrappers = []
        while frame:
            owner = frame.f_code.co_name in ("step", "reset") and frame.f_locals.get("self")
            if self._wraps(owner):
                self.outermost = frame
                self.wrappers.append(owner)
                self.in_reset |= frame.f_code.co_name == "reset"
            frame = frame.f_back
        self.is_repeat = before is not None and self.outermost is before

    def _wraps(self, wrapper: Any) -> bool:
        while wrapper is not None and wrapper is not self.env:
            if not hasattr(type(wrapper), "unwrapped"):
                return False
            wrapper = vars(wrapper).get("env")
        return wrapper is self.env


class Emulator:
    """Stands in for an Atari env's `ale`, from which some wrappers read the screen themselves."""

    def __init__(self, real: Any) -> None:
        self.real, self.screen = real, None
        self.buffers: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return self._fill if name.startswith("getScreen") else getattr(vars(self).get("real"), name)

    def show(self, screen: Any) -> None:
        """A wrapper reads no screen at an ending, and would show the trainer the last one again."""
        self.screen = screen
        for buffer in self.buffers:
            self._fill(buffer)

    def _fill(self, buffer: Any = None) -> Any:
        screen: Any = self.screen
        if buffer is None:
            return screen
        self.buffers = [buffer, *(other for other in self.buffers if other is not buffer)][:2]
        buffer[...] = screen[..., 0] if buffer.ndim < screen.ndim else screen
        return buffer

"""Observations that never recur, and the subsample of one by which it is known again.

A tag is a point of a Kronecker sequence. Such points fill the unit cube evenly, so they stay far
apart, and a running normaliser settles on them within a few steps.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRIDES = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37]) % 1
ENV_SHIFTS = np.sqrt([41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89]) % 1
BLOCKS = 3  # an image is a grid of flat blocks, which survives greying and shrinking
MAX_COLUMNS = 32
MASK_KEY = re.compile(r"(.*(action|legal|valid).*)?masks?|(legal|valid|avail).*actions")


def tag(env: int, count: int) -> NDArray[Any]:
    """[12] numbers in [0, 1)."""
    return np.asarray(((count + 1) * STRIDES + env * ENV_SHIFTS) % 1)


class Painter:
    """Writes a tag into an observation of the env's own space."""

    def __init__(self, space: Any, actions: int, first: int = 0, key: Any = "") -> None:
        self.space, self.kind = space, type(space).__name__
        self.parts: dict[Any, Painter] = {}
        self.size = 0  # how many numbers carry the tag
        self.is_mask = bool(MASK_KEY.fullmatch(str(key))) and space.shape == (actions,)
        self.has_mask, self.looks = self.is_mask, 1  # how many it has, if it carries no tag
        if hasattr(space, "spaces"):
            items = space.spaces.items() if self.kind == "Dict" else enumerate(space.spaces)
            for key, part in items:
                self.parts[key] = Painter(part, actions, first + self.size, key)
                self.size += self.parts[key].size
                self.has_mask |= self.parts[key].has_mask
                self.looks *= self.parts[key].looks
        elif hasattr(space, "low") and not self.is_mask:
            self._lay_out_box(first)
        elif self.kind in ("Discrete", "MultiDiscrete", "MultiBinary") and not self.is_mask:
            each = space.n if self.kind == "Discrete" else getattr(space, "nvec", 2)
            self.choices = np.broadcast_to(each, space.shape)
            self.looks = math.prod(self.choices.ravel()[:MAX_COLUMNS].tolist())
        elif not self.is_mask:  # such as a text
            self.constant = space.sample()

    def _lay_out_box(self, first: int) -> None:
        shape, whole = self.space.shape, not np.issubdtype(self.space.dtype, np.floating)
        low, high = (np.asarray(bound, float) for bound in (self.space.low, self.space.high))
        if whole:
            self.low, self.span = np.maximum(low, -255), np.minimum(high, 255) + 0.999
            self.span = self.span - self.low
        else:  # a range of at most 2, as near to zero as the bounds allow
            self.span = np.minimum(high - low, 2)
            self.low = np.clip(-self.span / 2, low, high - self.span)
        self.dimensions = np.arange(int(np.prod(shape))).reshape(shape)
        self.subsampled = columns(self.dimensions.size)
        if len(shape) in (2, 3) and sorted(shape)[-2] >= 2 * BLOCKS:
            channel = int(np.argmin(shape)) if len(shape) == 3 else None
            down, across = (axis for axis in range(len(shape)) if axis != channel)
            grid = np.indices(shape)
            blocks = [grid[axis] * BLOCKS // shape[axis] for axis in (down, across)]
            self.dimensions = blocks[0] * BLOCKS + blocks[1]
            self.subsampled = np.unique(self.dimensions, return_index=True)[1]
        self.size = len(self.subsampled)
        self.dimensions = (first + self.dimensions) % len(STRIDES)

    def paint(self, tag: NDArray[Any], legal: Any, look: int) -> tuple[Any, list[Any]]:
        """-> the observation, and a subsample of each of its arrays."""
        if self.parts:
            painted = {}
            for key, part in self.parts.items():
                look, own = divmod(look, part.looks)
                painted[key] = part.paint(tag, legal, own)
            values = {key: value for key, (value, _) in painted.items()}
            subsamples = [subsample for _, some in painted.values() for subsample in some]
            return (values if self.kind == "Dict" else tuple(values.values())), subsamples
        if self.size:
            value = np.asarray(self.low + self.span * tag.take(self.dimensions), self.space.dtype)
            return value, [value.ravel()[self.subsampled]]
        if self.is_mask:
            return np.full(self.space.shape, legal, self.space.dtype), []
        return self._whole_numbers(look) if hasattr(self, "choices") else self.constant, []

    def _whole_numbers(self, look: int) -> Any:
        """The digits of the look, in places that a subsample of their one-hot vector keeps."""
        digits = []
        for choices in self.choices.ravel().tolist():
            look, digit = divmod(look, choices)
            digits.append(columns(choices)[digit])
        value = np.reshape(digits, self.choices.shape) + getattr(self.space, "start", 0)
        if self.kind == "Discrete":
            return int(value)
        # A MultiBinary starts from ones, since it may be a mask by another name.
        return (1 - value if self.kind == "MultiBinary" else value).astype(self.space.dtype)


def columns(width: int) -> NDArray[Any]:
    """Which numbers of a vector a subsample keeps."""
    if width <= MAX_COLUMNS:
        return np.arange(width)
    half = MAX_COLUMNS // 2
    return np.concatenate([np.arange(half), np.linspace(half, width - 1, half).astype(int)])


def pixels(channels: int, height: int, width: int) -> NDArray[Any]:
    """Which numbers of a flattened image a subsample keeps: the blocks' centres, in the first and
    the last channel, one of which is a stack's newest frame."""
    down, across = (((np.arange(BLOCKS) + 0.5) * n / BLOCKS).astype(int) for n in (height, width))
    grid = np.ix_(np.unique([0, channels - 1]), down, across)
    return np.asarray(np.ravel_multi_index(grid, (channels, height, width))).ravel()

"""What an env's observations and actions look like, and their translation to and from arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from minirl.errors import EnvError

KeyPath = tuple[str | int, ...]

UNBOUNDED = np.finfo(np.float32).max  # which many envs write for infinity


class Leaf:
    """One array of a possibly nested observation, and the form in which it is stored.

    Images become channel first, categories count from zero, uint8 stays uint8, and all other
    numbers become float32.
    """

    def __init__(
        self,
        path: KeyPath,
        space: Space[Any],
        channel_axis: str | None = None,
        float_pixels: bool = True,
    ) -> None:
        self.path, self.name = path, "obs" + "".join(f"[{key!r}]" for key in path)
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise EnvError(
                f"{self.name} has the unsupported space {space}. Wrap the env so that it uses Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
            )
        self.space = space
        self.env_shape: tuple[int, ...] = tuple(map(int, space.shape or ()))
        self.categories = categories(space)
        is_bytes = isinstance(space, Box) and space.dtype == np.uint8
        spans_a_byte = isinstance(space, Box) and np.all((space.low >= 0) & (space.high == 255))
        self.is_pixels = bool(spans_a_byte) and (is_bytes or float_pixels)
        dimensions = len(self.env_shape) if isinstance(space, Box) else 0
        self.is_image = dimensions == 3 or (self.is_pixels and dimensions in (2, 4))
        self.has_channels = self.is_image and dimensions > 2
        # Unless it is stated, the shorter of the two outer axes holds the channels.
        last_is_shorter = self.has_channels and self.env_shape[-1] < self.env_shape[-3]
        is_last = channel_axis == "last" if channel_axis else last_is_shorter
        self.channels_last = self.has_channels and is_last
        self.dtype = np.dtype(np.int64 if self.categories else np.uint8 if is_bytes else np.float32)
        self.shape = self._arrange(np.empty(self.env_shape, bool), ()).shape

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        """This leaf of an observation, or of a vector env's `batch` of them."""
        try:
            for key in self.path:
                observation = observation[key]
            given = np.asarray(observation)
            array = given.astype(self.dtype, copy=False)
        except (LookupError, TypeError, ValueError) as error:
            raise EnvError(
                f"{self.name} is missing or is no array of numbers ({error!r}). "
                f"It must fit {self.space}"
            ) from None
        if array.shape != batch + self.env_shape:
            raise EnvError(
                f"{self.name} has shape {array.shape}, but its space says "
                f"{batch + self.env_shape}. Correct the observation or observation_space"
            )
        outside = self.dtype != np.float32 and array is not given and (array != given).any()
        if self.categories:
            assert isinstance(self.space, Discrete | MultiDiscrete)
            array = (array - self.space.start).reshape(*batch, -1)
            outside = outside or (array < 0).any() or (array >= self.categories).any()
        if outside:
            raise EnvError(f"{self.name} holds values outside its space, {self.space}")
        return self._arrange(array, batch) if self.is_image else array

    def bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """A Box's lowest and highest values, arranged as an observation is."""
        assert isinstance(self.space, Box)
        return self._arrange(self.space.low, ()), self._arrange(self.space.high, ())

    def _arrange(self, array: NDArray[Any], batch: tuple[int, ...]) -> NDArray[Any]:
        if self.categories:
            return array.reshape(*batch, -1)
        if not self.is_image:
            return array
        if self.channels_last:
            array = np.moveaxis(array, -1, -3)
        return array.reshape(*batch, -1, *array.shape[-2:])  # stacked frames become channels


@dataclass(frozen=True)
class Spec:
    """All that a network, a buffer or a checkpoint needs to know about an env."""

    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool = False
    mask_key: str | None = None  # where a dict observation holds the mask
    atari: dict[str, Any] | None = None  # the preprocessing, for an Atari game
    channel_axis: str | None = None  # "first" or "last", if the user has stated it
    info_keys: tuple[str, ...] = ()  # numbers from the env's info that the rows carry
    # In checkpoints of format 1, these three are None or false.
    action_reach: int | None = 2  # the network finds a Box's bounds 1 to this far from its zero
    float_pixels: bool = True  # numbers from 0 to 255 are pixels, whatever their dtype
    plays_the_id: bool = True  # an Atari game is the variant that its id names

    def __post_init__(self) -> None:
        space = self.action_space
        is_continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
        if not (is_continuous or self.action_sizes):
            raise EnvError(
                f"the action space {space} is unsupported. Wrap the env so that it uses Discrete, "
                "MultiDiscrete or a Box of floats"
            )
        if is_continuous and self.masked:
            raise EnvError(f"the env gives an action mask, but {space} has no actions to mask")
        if not self.leaves:
            raise EnvError("the observation is empty: it needs at least one entry beside the mask")

    @cached_property
    def leaves(self) -> list[Leaf]:
        parts = _parts(self.observation_space, (), self.mask_key)
        return [Leaf(path, space, self.channel_axis, self.float_pixels) for path, space in parts]

    @cached_property
    def action_sizes(self) -> tuple[int, ...]:
        """The number of choices in each part of an action; empty for continuous actions."""
        return categories(self.action_space)

    @cached_property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of one action as the network samples it: a scalar, or flat."""
        if isinstance(self.action_space, Discrete):
            return ()
        return (int(np.prod(self.action_space.shape or ())),)

    @cached_property
    def action_units(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A centre and a scale, each flat: the env gets a Box action as centre + scale * action."""
        space: Any = self.action_space
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        centre, scale = np.zeros_like(low), np.ones_like(low)
        if self.action_reach is not None:
            centre = centre.clip(low + 1, high - 1)  # just inside a lone bound
            both = (low > -UNBOUNDED) & (high < UNBOUNDED)
            half = (high[both] - low[both]) / 2
            centre[both], scale[both] = low[both] + half, np.clip(1, half / self.action_reach, half)
        return centre, scale

    def env_actions(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Sampled actions [B, ...] as the env wants them, in a new array."""
        space: Any = self.action_space
        if not self.action_sizes:  # the stored action and its log-probability stay as sampled
            centre, scale = self.action_units
            actions = (centre + scale * actions).reshape(len(actions), *space.shape)
            return np.asarray(actions.clip(space.low, space.high), space.dtype)
        if self.action_shape:
            actions = actions.reshape(len(actions), *space.shape)
        return np.asarray(actions + space.start, space.dtype)

    def read_like(self, trained: "Spec") -> Self:
        """This env, with its numbers read as a trained network reads them."""
        return replace(self, action_reach=trained.action_reach, float_pixels=trained.float_pixels)

    def nest(self, leaf_value: Callable[[Leaf], Any]) -> Any:
        """One value for each leaf, in the observation's own structure, without the mask."""
        leaves = {leaf.path: leaf for leaf in self.leaves}

        def build(space: Space[Any], path: KeyPath) -> Any:
            if isinstance(space, Tuple):
                return tuple(build(part, (*path, i)) for i, part in enumerate(space))
            if isinstance(space, Dict):
                keys = [key for key in sorted(space.keys()) if path or key != self.mask_key]
                return {key: build(space[key], (*path, key)) for key in keys}
            return leaf_value(leaves[path])

        nested = build(self.observation_space, ())
        return next(iter(nested.values())) if self.mask_key and len(nested) == 1 else nested

    def differences(self, other: "Spec") -> list[str]:
        """Why a network built for `other` cannot act here."""
        mine, theirs = (
            {
                "observations": [(leaf.name, leaf.shape, leaf.categories) for leaf in spec.leaves],
                "actions": spec.action_space,
            }
            for spec in (self, other)
        )
        spaces = {"observations": "observation_space", "actions": "action_space"}
        found = [
            f"its {what} are {getattr(self, field)}, not {getattr(other, field)}"
            for what, field in spaces.items()
            if mine[what] != theirs[what]
        ]
        for own, its in zip(self.leaves, other.leaves, strict=False):
            if own.env_shape == its.env_shape and own.channels_last != its.channels_last:
                return [f"channel_axis must be {'last' if its.channels_last else 'first'}"]
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            "observation_space": _space_to_dict(self.observation_space),
            "action_space": _space_to_dict(self.action_space),
            "masked": self.masked,
            "mask_key": self.mask_key,
            "atari": self.atari,
            "channel_axis": self.channel_axis,
            "action_reach": self.action_reach,
            "float_pixels": self.float_pixels,
            "plays_the_id": self.plays_the_id,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        spaces = map(_space_from_dict, (saved["observation_space"], saved["action_space"]))
        rest = saved["masked"], saved["mask_key"], saved["atari"], saved.get("channel_axis")
        newer = {k: saved.get(k, False) for k in ("float_pixels", "plays_the_id")}
        return cls(next(spaces), next(spaces), *rest, (), saved.get("action_reach"), **newer)


def categories(space: Space[Any]) -> tuple[int, ...]:
    """The number of values of each part of a Discrete or MultiDiscrete space."""
    if isinstance(space, MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    return (int(space.n),) if isinstance(space, Discrete) else ()


def _parts(
    space: Space[Any], path: KeyPath, skip: str | None = None
) -> Iterator[tuple[KeyPath, Space[Any]]]:
    if isinstance(space, Dict):
        for key in sorted(space.keys() - {skip}):
            yield from _parts(space[key], (*path, key))
    elif isinstance(space, Tuple):
        for index, part in enumerate(space):
            yield from _parts(part, (*path, index))
    else:
        yield path, space


def _space_to_dict(space: Any) -> dict[str, Any]:
    """Plain data, which `torch.load(weights_only=True)` accepts."""
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": {key: _space_to_dict(space[key]) for key in space}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [_space_to_dict(part) for part in space]}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    low, high = (
        bound.flat[0].item() if np.all(bound == bound.flat[0]) else bound.tolist()
        for bound in (space.low, space.high)
    )
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}


def _space_from_dict(saved: dict[str, Any]) -> Space[Any]:
    match saved["type"]:
        case "Dict":
            return Dict({key: _space_from_dict(part) for key, part in saved["parts"].items()})
        case "Tuple":
            return Tuple([_space_from_dict(part) for part in saved["parts"]])
        case "MultiBinary":
            return MultiBinary(saved["n"])
        case "Discrete":
            return Discrete(saved["n"], start=saved["start"], dtype=saved["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(saved["nvec"], start=saved["start"], dtype=saved["dtype"])
    low, high = (np.full(saved["shape"], saved[end], saved["dtype"]) for end in ("low", "high"))
    return Box(low, high, dtype=saved["dtype"])

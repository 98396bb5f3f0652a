"""Frozen dataclasses that check themselves, whether values come from code, flags or TOML."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from minirl.core.other_names import unknown_setting
from minirl.core.schedules import Piecewise, Schedule, parse_schedule
from minirl.errors import SettingsError


@dataclass(frozen=True)
class Range:
    """Annotates a number with its limits."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # whether `low` itself is ruled out

    def check(self, number: float) -> None:
        if not math.isfinite(number):
            raise SettingsError("must be finite")
        if number < self.low or (self.above and number == self.low):
            raise SettingsError(f"must be {'above' if self.above else 'at least'} {self.low}")
        if number > self.high:
            raise SettingsError(f"must be at most {self.high}")


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, above=True)]
Fraction = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 1, above=True)]
Rate = Annotated[float | Schedule, Range(0)]
Probability = Annotated[float | Schedule, Range(0, 1)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Converts each field to its annotated type, and reports all that is wrong in one error."""

    def __new__(cls, **values: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in values if name not in names]:
            problems = [cls._explain_unknown(name, names) for name in unknown]
            try:
                cls(**{name: values[name] for name in values if name in names})
            except SettingsError as error:
                problems += error.problems
            raise SettingsError(*problems)
        settings = super().__new__(cls)
        vars(settings)["_named"] = frozenset(values)
        return settings

    @classmethod
    def _explain_unknown(cls, name: str, names: list[str]) -> str:
        return unknown_setting(name, cls.__name__, names)

    @property
    def named(self) -> frozenset[str]:
        """The fields that were given, as against those that are left at their defaults."""
        return frozenset(vars(self)["_named"])

    def __post_init__(self) -> None:
        hints, problems = typing.get_type_hints(type(self), include_extras=True), []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                value = convert(hints[field.name], value)
            except SettingsError as error:
                problems.append(f"{field.name} {error}, not {value!r}")
                value = field.default  # so that the rules between the other fields can be checked
            object.__setattr__(self, field.name, value)
        if problems := [*problems, *self.problems()]:
            raise SettingsError(*problems)

    def problems(self) -> Iterator[str]:
        """What is wrong with the fields in combination."""
        yield from ()

    def needs(self, condition: object, what: str, *names: str) -> Iterator[str]:
        """Object to fields that were changed although they do nothing without `condition`."""
        for field in dataclasses.fields(self):
            if not condition and field.name in names and getattr(self, field.name) != field.default:
                yield f"{field.name} has no effect without {what}: set that too, or leave it out"

    def to_dict(self) -> dict[str, Any]:
        """The fields as values that TOML can hold, and that the constructor reads back."""
        return {field.name: plain(getattr(self, field.name)) for field in dataclasses.fields(self)}


def convert(hint: Any, value: Any, limits: Range | None = None) -> Any:
    """`value`, which may be text, as the type `hint`. Types unknown here pass unchanged."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return convert(options[0], value, options[1] if isinstance(options[1], Range) else limits)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(options, value, limits or Range())
    if origin is tuple:
        return _convert_tuple(options, value)
    if origin is Literal and value not in options:
        raise SettingsError(f"must be one of {', '.join(map(str, options))}")
    if hint is bool:
        if str(value).lower() not in ("true", "false"):
            raise SettingsError("must be true or false")
        return str(value).lower() == "true"
    if hint in (int, float):
        return _convert_number(hint, value, limits or Range())
    return value


def _convert_union(options: tuple[Any, ...], value: Any, limits: Range) -> Any:
    if type(None) in options and (value is None or str(value).lower() == "none"):
        return None
    if set(typing.get_args(Schedule)) <= set(options):
        if isinstance(value, str) and value.startswith(("linear", "piecewise", "[")):
            value = parse_schedule(value)
        if isinstance(value, list | tuple):  # (step, value) points, as RLlib's users write them
            value = Piecewise(*value)
        if isinstance(value, Schedule):
            for number in value.values:
                _convert_number(float, number, limits)
            return value
    words = typing.get_args(options[1]) if typing.get_origin(options[1]) is Literal else ()
    try:
        return value if words and value in words else convert(options[0], value, limits)
    except SettingsError as error:
        raise SettingsError(" or ".join([str(error), *words])) from None


def _convert_tuple(options: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):  # "64,64", or "16,4,2 32,4,2" for a tuple of tuples
        nested = typing.get_origin(options[0]) is tuple
        value = value.split() if nested else value.replace(",", " ").split()
    items = list(value) if isinstance(value, Iterable) else [value]
    hints = [options[0]] * len(items) if options[-1] is Ellipsis else list(options)
    if len(hints) != len(items):
        raise SettingsError(f"must come in groups of {len(hints)} numbers")
    return tuple(map(convert, hints, items))


def _convert_number(kind: type, value: Any, limits: Range) -> float:
    try:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)  # reads "1e6" and "1_000_000" too
    except (ValueError, OverflowError):
        raise SettingsError("must be a number") from None
    limits.check(number)
    if kind is float:
        return number
    if not number.is_integer():
        raise SettingsError("must be a whole number")
    return int(str(value)) if str(value).isdigit() else int(number)  # exact beyond 2**53


def plain(value: Any) -> Any:
    """`value` as something that TOML and a checkpoint can hold."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if type(value) in (bool, int, float, str):
        return value
    return "none" if value is None else str(value)

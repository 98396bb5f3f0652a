"""One function of a paper, with some variants in force, evaluated on some rows of a recording."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from minirl.audit.engine.settings import Choice, Either, Number, Threshold, Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array
from minirl.audit.table.heads import MIN_BATCH, Heads
from minirl.audit.table.visits import groups

Variants = Mapping[str, Variant]  # by slot
Values = Mapping[str, Any]  # of settings


class PaperError(Exception):
    """A paper's function raised, or returned the wrong thing."""


@dataclass(frozen=True)
class Part:
    """`function` is "target", which is compared as it is, or a loss, whose gradient is."""

    paper: Any  # its class
    function: str
    heads: Heads
    visits: Any
    fixed: Values = field(default_factory=dict)  # numbers that another part has settled

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, visits=self.visits[rows])

    @property
    def is_loss(self) -> bool:
        return self.function != "target"

    @cached_property
    def cache(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def observed(self) -> Array:
        """[N, W]."""
        return self.compared(self.visits.gradients) if self.is_loss else self.visits.target[:, None]

    @cached_property
    def recorded(self) -> Array:
        return np.asarray(~np.isnan(self.visits.gradients).all(0))

    def compared(self, gradients: Array) -> Array:
        """Summed up along the atoms, a distribution's error shows which way a setting is off."""
        return (
            gradients.cumsum(1) if self.heads.roles.is_categorical else gradients[:, self.recorded]
        )

    def group(self, per: str | Callable[[Step], Array]) -> Array:
        """Rows that share a number. An update that is too small shares with all of its size."""
        if per not in self.cache:
            visits, each = self.visits, np.arange(len(self.visits))
            update = np.where(visits.size >= MIN_BATCH, visits.time, -visits.size)
            named = dict(update=update, round=visits.round, size=visits.size, row=each)
            self.cache[per] = groups(
                named[per] if isinstance(per, str) else per(Step(self.heads, visits))
            )
        return self.cache[per]


class Model:
    def __init__(self, part: Part, variants: Variants) -> None:
        self.part, self.variants = part, variants
        self.used = {"weights_per"} if part.is_loss else set[str]()  # of the paper's names
        self.settings = {name: _first(value) for name, value in settings_of(part.paper).items()}
        self.kind, on_steps = _traced(part.paper, self.used), []
        for variant in variants.values():
            for name, change in variant.changes.items():
                if name.startswith("step."):
                    on_steps.append(variant)
                elif callable(getattr(self.kind, name, None)):
                    setattr(self.kind, name, _changed(getattr(self.kind, name), change))
                else:
                    self.settings[name] = change
        self.settings |= {k: v for k, v in part.fixed.items() if type(self.settings[k]) is Number}
        key = tuple(dict.fromkeys(on_steps))
        self.step = part.cache.get(key) or part.cache.setdefault(key, _step(part, key))

    def of_kind(self, kind: type) -> dict[str, Any]:
        return {k: v for k, v in self.settings.items() if type(v) is kind and k in self.used}

    def paper(self, values: Values) -> Any:
        """A number that is not given has its guess, and a threshold is out of reach."""
        paper = self.kind()
        for name, setting in self.settings.items():
            value = values.get(name, _default(setting))
            is_number = type(setting) in (Number, Threshold) or name in self.part.fixed
            vars(paper)[name] = tensor(value) if is_number else value
        paper.rounding = values.get("rounding", 0.0)
        return paper

    def forms(self) -> Iterator[Values]:
        """Those that a row may have. Thresholds either all stop it, or are out of its reach."""
        either, limits = self.of_kind(Either), self.of_kind(Threshold)
        stopped = [{name: limit.least for name, limit in limits.items()}] if limits else []
        for side, *values in product([*stopped, {}], *(one.values for one in either.values())):
            yield side | dict(zip(either, values, strict=True))

    def terms(self, values: Values) -> dict[str, Tensor]:
        """Each is [N]."""
        function, rows = self.part.function, len(self.part.visits)
        try:
            found = getattr(self.paper(values), function)(self.step)
        except Exception as error:
            raise PaperError(f"`{function}` raised {type(error).__name__}: {error}") from error
        terms = found if isinstance(found, dict) and self.part.is_loss else {function: found}
        for term in terms.values() or [None]:
            if not isinstance(term, Tensor) or term.shape != (rows,):
                given = f"shape {list(term.shape)}" if isinstance(term, Tensor) else repr(term)
                raise PaperError(
                    f"`{function}` must give one number for each of its {rows} rows, not {given}"
                )
        return terms

    def predict(self, values: Values) -> Array:
        """[N, W, terms]: the target, or each term's gradient."""
        terms = self.terms(values)
        self.names = list(terms)
        if not self.part.is_loss:
            return terms["target"].detach().numpy()[:, None, None]
        return np.stack([self.part.compared(self.gradient(term)) for term in terms.values()], 2)

    def gradient(self, term: Tensor) -> Array:
        outputs, gradient = self.step.outputs, None
        if term.requires_grad:
            (gradient,) = torch.autograd.grad(term.sum(), outputs, None, True, allow_unused=True)
        found = torch.zeros_like(outputs) if gradient is None else gradient
        return np.where(term.isnan()[:, None], np.nan, found)


@cache
def settings_of(paper: type) -> dict[str, Any]:
    members = {name: value for kind in paper.__mro__[::-1] for name, value in vars(kind).items()}
    return {k: v for k, v in members.items() if not k.startswith("_") and not hasattr(v, "__get__")}


def choices_of(paper: type) -> Iterator[Variant]:
    """Those that are particular to the paper come first."""
    for name, setting in reversed(settings_of(paper).items()):
        if isinstance(setting, Choice):
            yield from (Variant(name, {name: value}) for value in setting.values[1:])


def _first(setting: Any) -> Any:
    return setting.values[0] if isinstance(setting, Choice) else setting


def _default(setting: Any) -> Any:
    if isinstance(setting, Number | Either):
        return setting.guess if isinstance(setting, Number) else setting.values[0]
    return math.inf if isinstance(setting, Threshold) else setting


def _traced(paper: type, used: set[str]) -> type:
    def read(self: Any, name: str) -> Any:
        used.add(name)
        return object.__getattribute__(self, name)

    return type(paper.__name__, (paper,), {"__getattribute__": read})


def _changed(right: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: change(*arguments, right(*arguments))


def _step(part: Part, variants: tuple[Variant, ...]) -> Step:
    members: dict[str, Any] = {}
    for name, change in (pair for variant in variants for pair in variant.changes.items()):
        if name != (name := name.removeprefix("step.")):
            right = members.get(name, vars(Step)[name]).func
            members[name] = cached_property(_changed(right, change))
    return type("Step", (Step,), members)(part.heads, part.visits)

"""Quick access to a module's layers and weights.

An `nn.Module` looks for these only after Python's own lookup has failed, which takes as long as a
small tensor operation. A pass through a small network does that a dozen times.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=type[nn.Module])


class _Shortcut:
    """It keeps no copy, so whatever replaces a layer or a weight is seen."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            return self
        if self.name in module._modules:
            return module._modules[self.name]
        if self.name in module._parameters:
            return module._parameters[self.name]
        raise AttributeError(self.name)


def shortcuts(*names: str) -> Callable[[M], M]:
    """A class decorator. It changes nothing but the speed."""

    def add(kind: M) -> M:
        for name in names:
            setattr(kind, name, _Shortcut(name))
        return kind

    return add


@shortcuts("weight", "bias")
class Dense(nn.Linear):
    """An `nn.Linear`."""

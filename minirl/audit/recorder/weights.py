"""The parameters: what they are called, how they move, and what the optimizer is handed."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from . import journal
from .records import Applied, Clipping, Parameter, Site, Weights


@cache
def _direction(size: int, device: torch.device) -> Tensor:
    """A plain sum would stand still where two rows of a weight move in opposite ways."""
    return torch.rand(size, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def _sketch(parameter: Tensor) -> float:
    flat = parameter.detach().reshape(-1)
    return float((flat * _direction(len(flat), flat.device)).cpu().sum(dtype=torch.float64))


def sample(gradient: Tensor) -> Any:
    """Enough of it to tell how the learners' gradients were mixed."""
    flat = gradient.detach().to_dense().reshape(-1)
    return flat[:: len(flat) // 32 + 1].to("cpu", torch.float32).numpy().copy()


class Parameters:
    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.numbers: dict[int, int] = {}  # by id
        self.sites: dict[int, Site] = {}
        self.layer_of: dict[int, int] = {}
        self.consumers: dict[int, set[int]] = {}  # by layer: those that it feeds directly
        self.loops: set[int] = set()  # layers that feed themselves, by way of others
        self.sketches: dict[int, float] = {}
        self.origins: Any = WeakTensorKeyDictionary()
        self.used_once: Any = WeakTensorKeyDictionary()
        self.optimized: dict[int, Tensor] = {}  # by address
        self.ensembles: dict[int, tuple[Tensor, list[Tensor]]] = {}  # by id: a stack, its members
        self.described = 0, 0  # by which process, and how many
        self.has_stepped = False
        self.addresses: set[int] = set()

    def number(self, parameter: Tensor) -> int:
        if id(parameter) not in self.numbers:
            number = self.numbers[id(parameter)] = journal.numbers()
            self.tensors[number], self.sites[number] = parameter, journal.caller()[0]
        return self.numbers[id(parameter)]

    def parts(self, parameter: Tensor) -> dict[int, Any]:
        """The number of each parameter that this tensor holds, and its index in there."""
        if id(parameter) not in self.ensembles:
            return {self.number(parameter): ...}
        return {self.number(one): i for i, one in enumerate(self.ensembles[id(parameter)][1])}

    def origin(self, weight: Tensor, may_be_plain: bool) -> Tensor | None:
        """The parameter that a layer's weight is, or is computed from, as a noisy layer's is.

        A plain tensor counts from its second use on. Some target networks are made of those.
        """
        if isinstance(weight, nn.Parameter):
            return weight
        owner = self.optimized.get(weight.data_ptr())
        if owner is not None and owner.device == weight.device and owner.is_set_to(weight):
            return owner  # which the script has detached
        if (base := weight._base) is not None and base.shape[1:] == weight.shape:
            self.used_once[base] = True  # its first member must not be left out
            stack = self.origin(base, may_be_plain)
            index = (weight.storage_offset() - base.storage_offset()) // base.stride(0)
            return None if stack is None else self._members(stack)[index]
        if may_be_plain and weight not in self.origins and not weight.requires_grad:
            if weight in self.used_once:
                return weight
            self.used_once[weight] = True
        found: Tensor | None = self.origins.get(weight)
        return found

    def _members(self, stack: Tensor) -> list[Tensor]:
        """TorchRL keeps twin critics in one tensor, [twins, ...]. Each counts as a parameter."""
        if id(stack) not in self.ensembles:
            members = [one.detach().requires_grad_(stack.requires_grad) for one in stack.data]
            self.ensembles[id(stack)] = stack, members
        return self.ensembles[id(stack)][1]

    def _is_known(self, parameter: Tensor) -> bool:
        return id(parameter) in self.numbers or id(parameter) in self.ensembles

    def add_layer(self, parameters: list[Tensor], after: Iterable[int]) -> int:
        layer = self.number(parameters[0])
        if layer not in self.consumers:
            self.consumers[layer] = set()
            self.layer_of.update((self.number(parameter), layer) for parameter in parameters)
        for earlier in after:
            if layer not in self.consumers[earlier] and earlier in self._downstream(layer):
                self.loops.add(layer)
            self.consumers[earlier].add(layer)
        return layer

    def is_head(self, layer: int) -> bool:
        return not self.consumers[layer]

    def record(self) -> None:
        if self.described != (os.getpid(), len(self.tensors)):
            self._describe()
        self.sketches = {number: _sketch(tensor) for number, tensor in [*self.tensors.items()]}
        journal.write(Weights(self.sketches))

    def record_if_changed(self) -> None:
        """Cheap enough for every env step, which dates a target network's refresh exactly."""
        with torch._C.DisableTorchFunction():
            heads = [n for n in [*self.consumers] if self.is_head(n) and n in self.sketches]
            if any(_sketch(self.tensors[head]) != self.sketches[head] for head in heads):
                self.record()

    def note_write(self, tensors: Iterable[Tensor]) -> None:
        """Finds the line that refreshes a target network."""
        for address in self.addresses & {one.data_ptr() for one in tensors if not one.is_sparse}:
            journal.remark(f"write {address}", "a parameter is written to", journal.caller()[0])

    def record_applied(self, parameters: Iterable[Tensor], gradients: Iterable[Any]) -> None:
        given = {
            number: gradient.detach().to_dense()[index]
            for parameter, gradient in zip(parameters, gradients)
            if self._is_known(parameter) and gradient is not None and gradient.numel()
            for number, index in self.parts(parameter).items()
        }
        norms = {number: float(gradient.norm()) for number, gradient in given.items()}
        largest = max((float(gradient.abs().max()) for gradient in given.values()), default=0.0)
        heads = [number for number in given if number in self.consumers and self.is_head(number)]
        samples, group = {head: sample(given[head]) for head in heads}, torch.distributed
        is_in_group = group.is_available() and group.is_initialized() and group.get_world_size() > 1
        rank = group.get_rank() if is_in_group else None
        journal.write(Applied(norms, largest, samples, rank, journal.caller()[0]))
        self.has_stepped = True

    def record_clipping(self, parameters: list[Tensor], limit: float, scaled: bool | None) -> None:
        known = frozenset(n for p in parameters if self._is_known(p) for n in self.parts(p))
        journal.write(Clipping(known, limit, journal.caller()[0], scaled))

    def _describe(self) -> None:
        names: dict[int, str] = {}
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
        for module in sorted(filter(vars, modules), key=lambda module: len([*module.modules()])):
            for name, parameter in module.named_parameters():  # the outermost module's name stays
                names[id(parameter)] = f"{type(module).__name__}.{name}"
        for number, tensor in [*self.tensors.items()]:
            name = names.get(id(tensor), f"a tensor of shape {list(tensor.shape)}")
            feeds = self._downstream(self.layer_of[number]) if number in self.layer_of else set()
            trainable, site = tensor.requires_grad, self.sites[number]
            place = str(tensor.device), tensor.data_ptr()
            self.addresses.add(place[1])
            journal.write(Parameter(number, name, trainable, frozenset(feeds), site, *place))
        self.described = os.getpid(), len(self.tensors)

    def _downstream(self, layer: int) -> set[int]:
        reached, frontier = {layer}, [layer]
        while frontier:
            new = self.consumers[frontier.pop()] - reached
            reached |= new
            frontier += new
        return reached

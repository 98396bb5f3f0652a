"""Reads a loss's derivatives at the heads, just before the script's backward.

A value's gradient is a weight times an error. Its second derivative gives the weight, and so each
row's target. That also shows whether one row's loss depends on another row, or on another head.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from . import journal, puppet
from .records import HIDDEN, Backward, Derivative, Output
from .weights import Parameters, sample

POLICY_STAGES = ("logits", "mean", "std", "parameter")
MAX_BARE_SIZE = 1024


class Tap(NamedTuple):
    """A place in the autograd graph where an output is."""

    number: int
    parents: tuple[int, ...]
    layers: frozenset[int]
    is_policy: bool
    result: int  # which of its node's results
    rows: bytes
    hidden: bytes  # for logits, whether each is masked

    @property
    def length(self) -> int:
        return len(self.rows) // 8


def tap(tensor: Tensor, output: Output) -> None:
    """The node holds the tap, so a tap lives exactly as long as its graph."""
    if tensor.grad_fn is not None:
        edge = get_gradient_edge(tensor)
        hidden = (output.values < HIDDEN).tobytes() if output.stage == "logits" else b""
        place = output.stage in POLICY_STAGES, edge.output_nr, output.rows.tobytes(), hidden
        entry = Tap(output.number, output.parents, output.layers, *place)
        node: Any = edge.node
        node.metadata.setdefault("minirl", []).append(entry)


def as_array(tensor: Tensor, rows: int) -> Any:
    return tensor.detach().reshape(rows, -1).to("cpu", torch.float32).numpy().copy()


def record_backward(
    losses: Sequence[Tensor], seeds: Any, only: Sequence[Tensor], parameters: Parameters
) -> None:
    """`only` is the `inputs` of torch's `backward`."""
    taps, leaves = _walk(losses)
    leaves = [leaf for leaf in leaves if not only or any(leaf is one for one in only)]
    taps = {t: edge for t, edge in taps.items() if all(map(parameters.is_head, t.layers))}
    holders = {number: leaf for leaf in leaves for number in parameters.parts(leaf)}
    index = {number: i for leaf in leaves for number, i in parameters.parts(leaf).items()}
    carried = {
        number: leaf.grad is not None and bool(leaf.grad.to_dense()[index[number]].any())
        for number, leaf in holders.items()
    }
    parameters.record()
    bare = {
        number: leaf
        for number, leaf in holders.items()
        if number not in parameters.layer_of and leaf.numel() <= MAX_BARE_SIZE
    }
    heads = {n: leaf for n, leaf in holders.items() if any(n in t.layers for t in taps)}
    places: dict[Any, Any] = {**taps, **bare, **heads}
    found, derivatives = {}, []
    if places:
        with torch.enable_grad():
            gradients = torch.autograd.grad(
                losses, list(places.values()), seeds, create_graph=True, allow_unused=True
            )
            found = {place: g for place, g in zip(places, gradients) if g is not None}
            derivatives = _derivatives(
                taps, {t: found[t] for t in _last_stages(taps) if t in found}
            )
    journal.write(
        Backward(
            derivatives,
            carried,
            {n: (as_array(bare[n], 1)[0], as_array(found[n], 1)[0]) for n in bare if n in found},
            {t.number: as_array(found[t], t.length) for t in _unmasked(taps) if t in found},
            {n: sample(found[n][index[n]]) for n in heads if n in found},
            journal.caller()[0],
        )
    )


def _unmasked(taps: Collection[Tap]) -> list[Tap]:
    """Logits that a mask was then applied to, or that come from the same place as masked ones."""
    masked = [entry for entry in taps if b"\1" in entry.hidden]
    return [
        entry
        for entry in taps
        if entry.hidden and entry not in masked
        if any(entry.number in one.parents or entry.parents == one.parents for one in masked)
    ]


def _last_stages(taps: Collection[Tap]) -> list[Tap]:
    earlier = {parent for entry in taps for parent in entry.parents}
    earlier |= {entry.number for entry in _unmasked(taps)}
    return sorted((entry for entry in taps if entry.number not in earlier), key=lambda e: e.number)


def _walk(losses: Sequence[Tensor]) -> tuple[dict[Tap, Any], list[Tensor]]:
    """The outputs and the parameters that the losses depend on."""
    frontier: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen, taps, leaves = set(frontier), {}, list[Tensor]()
    while frontier:
        node = frontier.pop()
        leaf = getattr(node, "variable", None)
        # SAC's temperature is often a plain tensor.
        if leaf is not None and (isinstance(leaf, torch.nn.Parameter) or leaf.numel() == 1):
            leaves.append(leaf)
        for entry in node.metadata.get("minirl", ()):
            taps[entry] = torch.autograd.graph.GradientEdge(node, entry.result)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                frontier.append(earlier)
    return taps, leaves


def _derivatives(edges: dict[Tap, Any], gradients: dict[Tap, Tensor]) -> list[Derivative]:
    perturbations: dict[Tap, list[Any]] = {entry: [] for entry in gradients}
    curvatures: dict[Tap, list[Any]] = {entry: [] for entry in gradients}
    coupled = set()
    for head in dict.fromkeys(entry.layers for entry in gradients if not entry.is_policy):
        for perturbation in range(2):
            members = {t: g for t, g in gradients.items() if t.layers == head and not t.is_policy}
            directions = {t: _direction(t, g, perturbation) for t, g in members.items()}
            for entry, curvature in _curvature(edges, gradients, directions).items():
                if entry in directions:
                    perturbations[entry].append(as_array(directions[entry], entry.length))
                    curvatures[entry].append(as_array(curvature, entry.length))
                elif curvature.abs().max() > 1e-5 * gradients[entry].abs().max():
                    coupled |= {entry, *members}
    return [
        Derivative(
            t.number,
            as_array(g, t.length),
            np.array(perturbations[t]),
            np.array(curvatures[t]),
            t in coupled,
        )
        for t, g in gradients.items()
    ]


def _direction(entry: Tap, like: Tensor, perturbation: int) -> Tensor:
    """It depends on the row alone, so the curvatures add up where a batch is evaluated twice.

    No element is near zero, so that one can divide by it.
    """
    seeds = puppet.scramble(np.frombuffer(entry.rows, np.uint64) + np.uint64(perturbation + 1))
    numbers = 2 * puppet.uniform(seeds, like.numel() // entry.length) - 1
    numbers += 0.5 * np.sign(numbers)
    return torch.as_tensor(numbers, dtype=like.dtype, device=like.device).view(like.shape)


def _curvature(
    edges: dict[Tap, Any], gradients: dict[Tap, Tensor], directions: dict[Tap, Tensor]
) -> dict[Tap, Tensor]:
    """The Hessian times the directions, at every output."""
    curved = [entry for entry in directions if gradients[entry].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(gradients)
    try:
        if curved:
            found = torch.autograd.grad(
                # Given the directions as `grad_outputs`, torch would import sympy, which is slow.
                [(gradients[entry] * directions[entry]).sum() for entry in curved],
                [edges[entry] for entry in gradients],
                retain_graph=True,
                allow_unused=True,
            )
    except RuntimeError as error:
        text = f"torch cannot differentiate the loss twice ({error})"
        journal.obstacle(text, "Write that operation with others for the audit.")
        return {entry: torch.full_like(g, torch.nan) for entry, g in gradients.items()}
    return {
        entry: torch.zeros_like(gradient) if curvature is None else curvature
        for (entry, gradient), curvature in zip(gradients.items(), found)
    }

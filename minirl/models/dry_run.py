"""Trying a user's encoder or model before training, for faults that would give no error there.

Their shapes are checked whenever one is built.
"""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from minirl.core.encoders import float_shape
from minirl.core.spaces import Leaf
from minirl.core.user_modules import UserEncoder
from minirl.errors import SettingsError, warn
from minirl.models.whole import ROWS, STEPS, UserModel

TOLERANCE = 1e-3  # of an output's largest entry; float32's rounding is far below it
MODE_DEPENDENT = ("Dropout", "BatchNorm", "InstanceNorm", "RReLU")

Outputs = dict[str, Tensor]  # each [T, B, ...]


def dry_run(own: UserEncoder | UserModel, scores_actions: bool) -> None:
    """Raises for what would give wrong numbers, and warns of what may be meant.

    `scores_actions`: whether the algorithm compares the policy that acted with the one that learns.
    """
    name = _name(own)
    consequence = "The loss will see other outputs than those that chose the actions"
    if scores_actions:
        consequence += ", so the first probability ratio is not 1, and the KL reads too high"
    try:
        trial = _Trial(own)
        acting = trial.read(obs := trial.draw(ROWS))
    except Exception as error:  # it has run on zeros, so it may well run on real observations
        warn(f"the {name} is unchecked: on random observations, a copy of it raises {error!r}")
        return
    if gap := _difference(acting, trial.read(obs)):
        warn(
            f"the {name} answers the same input in two ways ({gap}). {consequence}. It must draw "
            "no noise, and keep no memory on self: a model can have one through initial_state"
        )
        return
    _check_rows(trial, obs, acting)
    if isinstance(own, UserModel):
        _check_logits(acting)
    if trial.has_memory:
        _check_steps(trial, obs, acting)

    learning = trial.read(obs, learning=True)
    if gap := _difference(acting, learning):
        layers = {type(layer).__name__ for layer in trial.own.modules() if _depends_on_mode(layer)}
        warn(
            f"the {name}'s outputs differ between acting and learning ({gap}), through "
            f"{' and '.join(sorted(layers)) or 'its use of self.training'}. {consequence}. Remove "
            f"dropout and use LayerNorm for batch norm, or call .eval() on those layers when the "
            f"{name} is built"
        )
    for output in ("logits", "mean", "value", "q_values", "state"):
        if output in learning and not learning[output].requires_grad:
            warn(f"no gradient passes through the model's {output}: remove its detach or no_grad")


def _check_rows(trial: "_Trial", obs: list[Tensor], acting: Outputs) -> None:
    """Some of the same rows, in another order and among others, must give the same outputs."""
    kept = [4, 1, 2]
    others = zip(obs, trial.draw(ROWS - 1), strict=True)
    moved = trial.read([torch.cat([old[:, kept], new], 1) for old, new in others])
    before = {name: output[:, kept] for name, output in acting.items()}
    if gap := _difference(before, {name: x[:, : len(kept)] for name, x in moved.items()}):
        raise SettingsError(
            f"rows of a batch influence one another in the {_name(trial.own)} ({gap}), although "
            "they come from different envs. Look for a mean or a maximum over the whole batch, or "
            "for an RNN or attention that takes the batch's axis for time. For a memory, set "
            "recurrent, or give a model with initial_state, which gets [time, batch, ...]"
        )


def _check_steps(trial: "_Trial", obs: list[Tensor], whole: Outputs) -> None:
    steps, state = [], None
    for t in range(STEPS):
        steps.append(trial.read([leaf[t : t + 1] for leaf in obs], state))
        state = steps[-1]["state"][0]
    joined = {name: torch.cat([step[name] for step in steps]) for name in whole}
    if gap := _difference(whole, joined | {"state": steps[-1]["state"]}):
        raise SettingsError(
            f"the model gives other outputs a step at a time than for a whole sequence ({gap}), so "
            "it would not act as it was trained. It must start from the state that it is given, "
            "return the state after the last step, and look at no later step. Time is axis 0"
        )


def _check_logits(outputs: Outputs) -> None:
    logits = outputs.get("logits")
    if logits is None or logits.shape[-1] == 1:
        return
    if (logits >= 0).all() and torch.allclose(logits.sum(-1), torch.ones(())):
        raise SettingsError("the model returns probabilities for its logits: remove its softmax")


def _difference(first: Outputs, second: Outputs) -> str | None:
    for name in first:
        one, other = (outputs[name].detach().nan_to_num(0, 0, 0) for outputs in (first, second))
        if (gap := (one - other).abs().max()) > TOLERANCE * one.abs().max():
            return f"{name} by up to {gap:.2g}"
    return None


def _name(own: UserEncoder | UserModel) -> str:
    return "model" if isinstance(own, UserModel) else "encoder"


def _depends_on_mode(layer: nn.Module) -> bool:
    return layer.training and any(word in type(layer).__name__ for word in MODE_DEPENDENT)


class _Trial:
    """A copy of the module, so that the user's weights and statistics stay as they are."""

    def __init__(self, own: UserEncoder | UserModel) -> None:
        self.own, self.rng = copy.deepcopy(own), np.random.default_rng(0)
        self.has_memory = isinstance(own, UserModel) and own.state_size > 0
        for parameter in self.own.parameters():
            if parameter.dim() > 1 and not parameter.any():  # it would hide all that comes before
                nn.init.normal_(parameter, std=0.1)

    def draw(self, rows: int) -> list[Tensor]:
        """Random observations, [T, rows, ...]."""
        batch = STEPS if self.has_memory else 1, rows
        return [torch.tensor(self._draw(leaf, batch)).float() for leaf in self.own.spec.leaves]

    def read(
        self, obs: list[Tensor], state: Tensor | None = None, learning: bool = False
    ) -> Outputs:
        own, first = self.own, torch.zeros(obs[0].shape[:2], dtype=torch.bool)
        leaves = [leaf.flatten(0, 1).clone().requires_grad_(learning) for leaf in obs]
        with torch.set_grad_enabled(learning):
            if isinstance(own, UserEncoder):
                return {"features": own(leaves)[None]}
            state = torch.zeros(first.shape[1], own.state_size) if state is None else state
            outputs, state = own.run(leaves, first, state)
            memory = {"state": state[None]} if self.has_memory else {}
        return dict(zip(own.output_names, outputs, strict=True)) | memory

    def _draw(self, leaf: Leaf, batch: tuple[int, int]) -> Any:
        if leaf.categories:
            hot = [self.rng.integers(n, size=(*batch, 1)) == np.arange(n) for n in leaf.categories]
            return np.concatenate(hot, -1)
        shape = *batch, *float_shape(leaf)
        if not isinstance(leaf.space, Box):
            return self.rng.integers(2, size=shape)
        # Within the space, and near zero: huge numbers would saturate every unit.
        is_float = np.issubdtype(leaf.space.dtype, np.floating)
        low, high = (bound.astype(float) for bound in leaf.bounds())
        centre, reach = np.clip(0, low, high), 1 if is_float else 100
        low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
        drawn = self.rng.uniform(low, high, shape)
        return drawn if is_float else drawn.round()

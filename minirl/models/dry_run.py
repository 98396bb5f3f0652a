"""Trying a user's encoder or model before training, for faults that would give no error there.

Their shapes are checked whenever one is built.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from minirl.core.encoders import float_shape
from minirl.core.spaces import Leaf
from minirl.core.user_modules import UserEncoder
from minirl.errors import SettingsError
from minirl.models.whole import ROWS, STEPS, UserModel

TOLERANCE = 1e-3  # of an output's largest entry; float32's rounding is far below it
CLEARLY_NEARER = 2.0  # in nats: a Gaussian ten times too narrow, or two deviations off centre

Outputs = dict[str, Tensor]  # each [T, B, ...]
Observations = Callable[[], list[Tensor]]  # gives some real ones: [N, ...] for each leaf


def dry_run(own: UserEncoder | UserModel, real: Observations) -> Outputs:
    """Raises for what would give wrong numbers. -> some outputs of the module as it came."""
    trial = _Trial(own)
    try:
        outputs = trial.read(obs := trial.sample(ROWS))
    except Exception:  # it has run on zeros, so it may well run on what the env really shows
        trial.real = real()
        outputs = trial.read(obs := trial.sample(ROWS))
    # Weights of zero would hide all that comes before them.
    zeros = [weight for weight in own.parameters() if weight.dim() > 1 and not weight.any()]
    try:
        for weight in zeros:
            nn.init.normal_(weight, std=0.1)
        _check(trial, obs)
    finally:
        for weight in zeros:
            nn.init.zeros_(weight)
    return outputs


def is_in_unit_range(mean: Tensor, log_std: Tensor, centre: Any, scale: Any) -> bool:
    """Whether a new model's Gaussian was made for -1 to 1, rather than for the env's own bounds.

    A policy that covers its bounds is near N(0, 1), once they are taken for -1 and 1.
    """

    def kl_to_standard(mean: Any, std: Any) -> Any:  # [..., dimensions] -> [dimensions]
        return ((mean**2 + std**2 - 1) / 2 - np.log(std)).mean((0, 1))

    free = scale > 0
    means, stds = (x.detach().double().numpy()[..., free] for x in (mean, log_std.exp()))
    in_env_units = kl_to_standard((means - centre[free]) / scale[free], stds / scale[free])
    gains = in_env_units - kl_to_standard(means, stds)
    return bool((gains > CLEARLY_NEARER).any() and (gains > -CLEARLY_NEARER).all())


def _check(trial: "_Trial", obs: list[Tensor]) -> None:
    acting, learning = trial.read(obs), trial.read(obs, learning=True)
    if gap := _difference(acting, trial.read(obs)) or _difference(acting, learning):
        raise SettingsError(
            f"the {_name(trial.own)} answers the same input in two ways ({gap}), so the loss would "
            "see other outputs than those that chose the actions. It must add no noise in eval "
            "mode (give F.dropout training=self.training), and keep no memory on self: a model "
            "can have one through initial_state"
        )
    _check_rows(trial, obs, acting)
    _check_logits(acting)
    if trial.has_memory:
        _check_steps(trial, obs, acting)
    for output in ("logits", "mean", "value", "q_values", "state"):
        if output in learning and not learning[output].requires_grad:
            raise SettingsError(
                f"no gradient passes through the model's {output}, which could never be learned: "
                "remove its detach or no_grad"
            )


def _check_rows(trial: "_Trial", obs: list[Tensor], acting: Outputs) -> None:
    """Some of the same rows, in another order and among others, must give the same outputs."""
    kept = [4, 1, 2]
    others = zip(obs, trial.sample(ROWS - 1), strict=True)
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


class _Trial:
    def __init__(self, own: UserEncoder | UserModel) -> None:
        self.own, self.rng = own, np.random.default_rng(0)
        self.has_memory = isinstance(own, UserModel) and own.state_size > 0
        self.real: list[Tensor] = []  # observations to sample from, if random ones will not do

    def sample(self, rows: int) -> list[Tensor]:
        """Random observations, [T, rows, ...]."""
        batch = STEPS if self.has_memory else 1, rows
        if self.real:
            picks = torch.tensor(self.rng.integers(len(self.real[0]), size=batch))
            return [leaf[picks] for leaf in self.real]
        return [torch.tensor(self._sample(leaf, batch)).float() for leaf in self.own.spec.leaves]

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

    def _sample(self, leaf: Leaf, batch: tuple[int, int]) -> Any:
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
        sampled = self.rng.uniform(low, high, shape)
        return sampled if is_float else sampled.round()

"""Holds an exported file against the live network, at each step that the network plays."""

import copy
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Inputs
from minirl.core.distributions import Distribution
from minirl.core.networks import Network
from minirl.core.spaces import Spec
from minirl.errors import ExportError
from minirl.exporting.formats import Runner
from minirl.exporting.graph import Acting, Tensors
from minirl.recurrent import clear

TOLERANCE = 1e-3  # absolute and relative; rounding adds up in a memory over an episode
RANDOM_STEPS = 100


class Comparison:
    """`network` plays as the live one does, and raises as soon as the file answers otherwise."""

    def __init__(self, acting: Acting, run: Runner) -> None:
        self.acting, self.run = acting, run
        self.state: Tensor | None = None  # the file's own, carried through whole episodes
        self.network: Network = copy.copy(acting.network)
        self.network.advance = self.advance  # type: ignore[method-assign]

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        own = clear(state if self.state is None else self.state, inputs.first[0])
        found = self.run(self.acting.feed(inputs, own))
        self.state = found.get("next_state")
        policy, state = self.acting.network.advance(inputs, state)
        reasons = self.acting.reasons(policy)
        action = torch.from_numpy(self.acting.spec.env_actions(policy.mode().numpy()))
        for name, right in (reasons | {"next_state": state, "action": action}).items():
            rows = ~self._are_tied(reasons, found) if name == "action" else slice(None)
            if right.numel() and not _agree(found[name][rows], right[rows]):
                raise ExportError(
                    f"the exported policy differs from the live one in its {name}, so nothing was "
                    "written. Your own module must compute with torch alone, from its inputs alone"
                )
        return policy, state

    def _are_tied(self, reasons: Tensors, found: Tensors) -> Tensor:
        """[N]: whether rounding alone could put another discrete action first."""
        name, scores = next(iter(reasons.items()))
        ties = torch.zeros(len(scores), dtype=torch.bool)
        rounding = (scores - found[name]).abs().amax(1, keepdim=True) + 1e-7
        for part in scores.split(self.acting.spec.action_sizes, 1) if name != "mean" else ():
            ties |= (part >= part.amax(1, keepdim=True) - 2 * rounding).sum(1) > 1
        return ties


def _agree(found: Tensor, right: Tensor) -> bool:
    tolerance = TOLERANCE * right.is_floating_point()
    is_alike = found.shape == right.shape
    return is_alike and torch.allclose(found.double(), right.double(), tolerance, tolerance)


class RandomEpisodes(gymnasium.Env[Any, Any]):
    """Random observations and masks, for a policy whose env is not at hand."""

    def __init__(self, like: Spec) -> None:
        self.like, self.action_space = like, like.action_space
        self.observation_space = copy.deepcopy(like.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.steps += 1
        obs, info = self._observe()
        return obs, 0.0, False, self.steps == RANDOM_STEPS, info

    def _observe(self) -> tuple[Any, Any]:
        obs, like = self.observation_space.sample(), self.like
        if not like.masked:
            return obs, {}
        mask = np.concatenate([self.np_random.permutation(n) < n / 2 for n in like.action_sizes])
        return (obs | {like.mask_key: mask}, {}) if like.mask_key else (obs, {"action_mask": mask})

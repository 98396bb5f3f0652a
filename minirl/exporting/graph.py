"""One step of acting, from the env's own observation to the env's own action, all in torch."""

import re
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from minirl.core.batch import Inputs, row_dtype
from minirl.core.distributions import Distribution, Gaussian
from minirl.core.networks import Network
from minirl.core.spaces import Leaf
from minirl.errors import SettingsError
from minirl.masking import hide_illegal

Tensors = dict[str, Tensor]  # each [N, ...]


class Acting(nn.Module):
    """Inputs and outputs go by name. `mask`, `state` and `next_state` exist only where needed."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.spec = network, network.spec
        self.leaves = {_input_name(leaf): leaf for leaf in self.spec.leaves}
        if len(self.leaves) < len(self.spec.leaves):
            raise SettingsError("two keys of the observation differ only in signs: rename one")

    def forward(self, given: Tensors) -> Tensors:
        obs = {leaf.name: _arrange(leaf, given[name])[None] for name, leaf in self.leaves.items()}
        rows = given[next(iter(self.leaves))].shape[0]
        mask = given["mask"][None] if self.spec.masked else None
        # A state of zeros starts an episode, so no row needs to be marked as a first one.
        inputs = Inputs(obs, mask, torch.zeros(1, rows, dtype=torch.bool))
        policy, state = self.network.advance(inputs, given.get("state", torch.zeros(rows, 0)))
        outputs = {"action": self._env_action(policy.mode())}
        outputs |= {"next_state": state} if self.network.state_size else {}
        return outputs | self.reasons(policy)

    def reasons(self, policy: Distribution) -> Tensors:
        """What the action is chosen from, for a user who wants to sample."""
        chosen: Any = policy
        if isinstance(policy, Gaussian):
            centre, scale = (torch.tensor(x, dtype=torch.float32) for x in self.spec.action_units)
            return {"mean": centre + scale * policy.mean, "std": scale * policy.std}
        if hasattr(policy, "q_values"):
            q_values = chosen.q_values * self.network.reward_scale
            return {"q_values": hide_illegal(q_values, chosen.mask)}
        parts = getattr(policy, "parts", [policy])
        return {"probabilities": torch.cat([part.log_probs.exp() for part in parts], -1)}

    def feed(self, inputs: Inputs, state: Tensor) -> Tensors:
        """One row of a batch, [1, N], back in the env's own form."""
        given = {
            name: _restore(leaf, inputs.obs[leaf.name][0]) for name, leaf in self.leaves.items()
        }
        given |= {} if inputs.mask is None else {"mask": inputs.mask[0]}
        return given | ({"state": state} if self.network.state_size else {})

    def example(self, count: int) -> Tensors:
        rows = np.zeros((1, count), row_dtype(self.spec))
        state = torch.zeros(count, self.network.state_size)
        return self.feed(Inputs.from_rows(rows, state.device), state)

    def describe(self) -> str:
        """The name, type and shape of each input and output."""
        lines, given = [], self.example(1)
        for side, tensors in ("input", given), ("output", self(given)):
            for name, tensor in tensors.items():
                shape = ", ".join(["N", *map(str, tensor.shape[1:])])
                lines.append(f"  {side:<7} {name:<14} {tensor.numpy().dtype} [{shape}]")
        return "\n".join(lines)

    def _env_action(self, action: Tensor) -> Tensor:
        space: Any = self.spec.action_space
        if not isinstance(space, Box):
            return (action.reshape(-1, *space.shape) + _start(space)).to(_torch_dtype(space.dtype))
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        centre, scale = (torch.tensor(x, dtype=low.dtype) for x in self.spec.action_units)
        return (centre + scale * action).reshape(-1, *space.shape).clamp(low, high).to(low.dtype)


def _input_name(leaf: Leaf) -> str:
    return re.sub(r"\W", "_", "_".join(["obs", *map(str, leaf.path)]), flags=re.ASCII)


def _arrange(leaf: Leaf, values: Tensor) -> Tensor:
    """As `Leaf.read` does in numpy."""
    values = values.to(_torch_dtype(leaf.dtype))
    if leaf.categories:
        values = values - _start(leaf.space)
    if leaf.channels_last:
        values = values.movedim(-1, -3).contiguous()
    return values.reshape(-1, *leaf.shape)


def _restore(leaf: Leaf, values: Tensor) -> Tensor:
    if leaf.channels_last:
        *stack, height, width, channels = leaf.env_shape
        values = values.reshape(-1, *stack, channels, height, width).movedim(-3, -1)
    values = values.reshape(-1, *leaf.env_shape)
    values = values + _start(leaf.space) if leaf.categories else values
    return values.to(_torch_dtype(leaf.space.dtype)).contiguous()


def _start(space: Any) -> Tensor:
    return torch.tensor(space.start, dtype=torch.long)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype

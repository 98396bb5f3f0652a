"""What all networks share, and the actor-critic of PPO and APPO. DQN's is in its own file.

Called as the learner does, a network maps `[T, B]` inputs and the `[B, state_size]` state before
them to `[T, B]` outputs. `advance` is the actor's way in, and gives the next state too.
"""

import dataclasses
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from minirl.core.batch import Inputs
from minirl.core.config import Config, ConvLayers
from minirl.core.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
)
from minirl.core.encoders import (
    ACTIVATIONS,
    DefaultEncoder,
    Encoder,
    Preprocessor,
    initialize,
    is_large_image,
)
from minirl.core.spaces import Spec
from minirl.core.user_modules import UserEncoder
from minirl.errors import SettingsError
from minirl.recurrent import RecurrentCore
from minirl.system.memory import require_memory

FULL_MASK_ACTIONS = 16  # up to so many, an illegal action is an input of 1


@dataclass(frozen=True)
class Architecture:
    """A network's shape, with the defaults worked out. A checkpoint holds it as plain data."""

    hidden_sizes: tuple[int, ...]
    conv_layers: ConvLayers | None
    activation: str
    recurrent_cell: str | None
    recurrent_size: int
    normalize_observations: bool
    own_encoder: bool
    shared_torso: bool = True
    dueling: bool = False
    own_model: bool = False  # the user's module is the whole network, and not only its encoder
    sees_mask: bool = False  # the action mask is an input, beside the encoder's features

    @classmethod
    def choose(
        cls, config: Config, spec: Spec, own_encoder: bool, activation: str, **choices: bool | None
    ) -> Self:
        """Fill in what the config leaves open. `activation` is the default for plain vectors."""
        images = any(leaf.is_image for leaf in spec.leaves)
        if config.conv_layers is not None and (own_encoder or not images):
            raise SettingsError(
                "conv_layers has no effect without images, or with your own encoder"
            )
        hidden: tuple[int, ...] = (512,) if any(map(is_large_image, spec.leaves)) else (64, 64)
        if own_encoder:  # a linear head could only add up what the features and the mask say
            hidden = (64,) if choices.get("sees_mask") else ()
        hidden = hidden if config.hidden_sizes is None else config.hidden_sizes
        if config.activation and not hidden and (own_encoder or not images):
            raise SettingsError("activation has no effect without hidden_sizes")
        if choices.get("shared_torso", True) is None:  # a second MLP is cheap, a second CNN is not
            choices["shared_torso"] = images or own_encoder
        return cls(
            hidden_sizes=hidden,
            conv_layers=config.conv_layers,
            activation=config.activation or ("relu" if images else activation),
            recurrent_cell=config.recurrent_cell if config.recurrent else None,
            recurrent_size=config.recurrent_size,
            normalize_observations=config.normalize_observations,
            own_encoder=own_encoder,
            **{name: bool(value) for name, value in choices.items()},
        )

    def differences(self, other: Self) -> list[str]:
        mine, theirs = dataclasses.asdict(self), dataclasses.asdict(other)
        return [f"{k} is {mine[k]}, not {theirs[k]}" for k in mine if mine[k] != theirs[k]]


class Torso(nn.Module):
    """Encoder, hidden layers and, if there is one, the recurrent core."""

    def __init__(self, spec: Spec, shape: Architecture, encoder: Encoder | None) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[shape.activation]
        self.encoder = (
            DefaultEncoder(spec, shape.conv_layers, self.activation, shape.normalize_observations)
            if encoder is None
            else UserEncoder(spec, encoder)
        )
        self.mask_size = sum(spec.action_sizes) if shape.sees_mask else 0
        sizes = [self.encoder.size + self.mask_size, *shape.hidden_sizes]
        memory = shape.recurrent_size if shape.recurrent_cell else 0
        weights = sum(a * b for a, b in pairwise(sizes)) + 4 * memory * (sizes[-1] + memory)
        # In float32, with a gradient and Adam's two moments for each.
        require_memory(16 * weights, "the network", "lower hidden_sizes or recurrent_size")
        self.hidden = nn.ModuleList(initialize(nn.Linear(*pair)) for pair in pairwise(sizes))
        if self.mask_size and self.hidden:  # the mask counts for nothing until it proves useful
            nn.init.zeros_(next(self.hidden.parameters())[:, -self.mask_size :])
        self.core = None
        if shape.recurrent_cell:
            self.core = RecurrentCore(shape.recurrent_cell, sizes[-1], memory)
        self.size = memory or sizes[-1]
        self.state_size = self.core.state_size if self.core else 0

    def forward(self, leaves: list[Tensor], first: Tensor, state: Tensor) -> Tensor:
        """-> features [T * B, size]."""
        features = self._encode(leaves)
        return features if self.core is None else self.core.forward(features, first, state)

    def advance(self, leaves: list[Tensor], first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """-> the last row's features [B, size], and the state after it."""
        features = self._encode(leaves)
        length, columns = first.shape
        if self.core is None:
            return features if length == 1 else features[-columns:], state
        for t, row in enumerate([features] if length == 1 else features.split(columns)):
            features, state = self.core.step(row, first[t], state)
        return features, state

    def _encode(self, leaves: list[Tensor]) -> Tensor:
        # Here and below, `forward` is called by name: a module's call costs as much as a layer.
        if self.mask_size:
            features = torch.cat([self.encoder.forward(leaves[:-1]), leaves[-1]], 1)
        else:
            features = self.encoder.forward(leaves)
        for layer in self.hidden:
            features = self.activation(layer.forward(features))
        return features


class Network(nn.Module):
    """What acting, saving and loading need of any network."""

    kind: ClassVar[str]  # its name in a checkpoint
    default_activation: ClassVar[str]
    bootstraps_with_mask: ClassVar[bool]  # whether a state's value depends on what is legal there
    needs_log_probs: ClassVar[bool]  # of the actions that were played

    def __init__(self, spec: Spec, architecture: Architecture, encoder: Encoder | None) -> None:
        super().__init__()
        self.spec, self.architecture = spec, architecture
        self.preprocess = Preprocessor(spec, architecture.normalize_observations)
        # A user's whole model comes ready to stand in for the torso.
        own = cast(Torso, encoder)
        self.torso = own if architecture.own_model else Torso(spec, architecture, encoder)
        self.state_size = self.torso.state_size
        self.reward_scale = 1.0  # turns its values back into the env's rewards
        self.value_units: dict[str, Any] = {}  # the settings that its values were learned under

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def read(self, inputs: Inputs) -> list[Tensor]:
        """The observation's leaves as the torso takes them, each [T * B, ...], and any mask."""
        leaves = self.preprocess.forward(inputs.obs, keep_bytes=not self.architecture.own_encoder)
        if not self.architecture.sees_mask:
            return leaves
        actions = sum(self.spec.action_sizes)
        if inputs.mask is None:
            return [*leaves, torch.zeros(inputs.first.numel(), actions, device=inputs.first.device)]
        # Scaled down, so that thousands of actions do not drown the observation.
        return [*leaves, (~inputs.mask).flatten(0, 1) * min(1.0, FULL_MASK_ACTIONS / actions)]

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        """Read the rows one by one. -> how to act on the last, [B], and the state after it."""
        raise NotImplementedError


class ActorCritic(Network):
    kind, default_activation = "actor_critic", "tanh"
    bootstraps_with_mask, needs_log_probs = False, True

    def __init__(self, spec: Spec, architecture: Architecture, encoder: Encoder | None) -> None:
        super().__init__(spec, architecture, encoder)
        self.value_torso = None
        if not architecture.shared_torso:
            self.value_torso = Torso(spec, architecture, encoder)
            self.state_size *= 2  # the actor's state, then the critic's
        outputs = sum(spec.action_sizes) or spec.action_shape[0]
        # A small gain makes the first policy nearly uniform.
        self.policy_head = initialize(nn.Linear(self.torso.size, outputs), gain=0.01)
        self.value_head = initialize(nn.Linear(self.torso.size, 1), gain=1.0)
        self.log_std = None if spec.action_sizes else nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        """-> the policy and the values, [T, B]."""
        leaves, first = self.read(inputs), inputs.first
        size = self.torso.state_size
        features = value_features = self.torso.forward(leaves, first, state[:, :size])
        if self.value_torso is not None:
            value_features = self.value_torso.forward(leaves, first, state[:, size:])
        outputs = self.policy_head.forward(features).view(*first.shape, -1)
        values = self.value_head.forward(value_features).view(first.shape)
        return self._distribution(outputs, inputs.mask), values

    def policy(self, inputs: Inputs, state: Tensor) -> Distribution:
        """The first half of `forward`."""
        leaves, first = self.read(inputs), inputs.first
        outputs = self.policy_head(self.torso(leaves, first, state[:, : self.torso.state_size]))
        return self._distribution(outputs.view(*first.shape, -1), inputs.mask)

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        leaves, first = self.read(inputs), inputs.first
        size = self.torso.state_size
        features, next_state = self.torso.advance(leaves, first, state[:, :size] if size else state)
        if size and self.value_torso is not None:  # its memory must see every row too
            _, critic_state = self.value_torso.advance(leaves, first, state[:, size:])
            next_state = torch.cat([next_state, critic_state], dim=1)
        return self._distribution(self.policy_head.forward(features), inputs.last_mask), next_state

    def _distribution(
        self, outputs: Tensor, mask: Tensor | None, log_std: Tensor | None = None
    ) -> Distribution:
        if not self.spec.action_sizes:
            return Gaussian(outputs, cast(Tensor, self.log_std if log_std is None else log_std))
        if self.spec.action_shape:
            return MultiCategorical(outputs, mask, self.spec.action_sizes)
        return Categorical(outputs, mask)

"""The two networks: an actor-critic and a Q-network.

Both map `[T, B]` inputs and a `[B, state_size]` state to `[T, B]` outputs and the next state.
"""

import dataclasses
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from minirl.core.batch import Inputs
from minirl.core.config import Config, ConvLayers
from minirl.core.distributions import (
    Categorical,
    Distribution,
    EpsilonGreedy,
    Gaussian,
    MultiCategorical,
)
from minirl.core.encoders import (
    DefaultEncoder,
    Encoder,
    Preprocessor,
    UserEncoder,
    initialize,
    is_large_image,
)
from minirl.core.memory import require_memory
from minirl.core.spaces import Spec
from minirl.errors import SettingsError
from minirl.masking import masked_mean
from minirl.recurrent import RecurrentCore

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}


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
        if own_encoder:
            hidden = ()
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
        activation = ACTIVATIONS[shape.activation]
        self.encoder = (
            DefaultEncoder(spec, shape.conv_layers, activation, shape.normalize_observations)
            if encoder is None
            else UserEncoder(spec, encoder)
        )
        sizes = [self.encoder.size, *shape.hidden_sizes]
        memory = shape.recurrent_size if shape.recurrent_cell else 0
        weights = sum(a * b for a, b in pairwise(sizes)) + 4 * memory * (sizes[-1] + memory)
        # In float32, with a gradient and Adam's two moments for each.
        require_memory(16 * weights, "the network", "lower hidden_sizes or recurrent_size")
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.hidden.append(initialize(nn.Linear(inputs, outputs))).append(activation())
        self.core = None
        if shape.recurrent_cell:
            self.core = RecurrentCore(shape.recurrent_cell, sizes[-1], memory)
        self.size = memory or sizes[-1]
        self.state_size = self.core.state_size if self.core else 0

    def forward(self, leaves: list[Tensor], first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features = self.hidden(self.encoder(leaves)).unflatten(0, first.shape)  # [T, B, F]
        if self.core is not None:
            features, state = self.core(features, first, state)
        return features, state


class Network(nn.Module):
    """What acting, saving and loading need of either network."""

    default_activation: ClassVar[str]
    bootstraps_with_mask: ClassVar[bool]  # whether a state's value depends on what is legal there

    def __init__(self, spec: Spec, architecture: Architecture, encoder: Encoder | None) -> None:
        super().__init__()
        self.spec, self.architecture = spec, architecture
        self.preprocess = Preprocessor(spec, architecture.normalize_observations)
        self.torso = Torso(spec, architecture, encoder)
        self.state_size = self.torso.state_size
        self.reward_scale = 1.0  # turns its values back into the env's rewards

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def policy(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        """How to act, computing no more than that needs."""
        raise NotImplementedError


class ActorCritic(Network):
    default_activation = "tanh"
    bootstraps_with_mask = False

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

    def forward(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor, Tensor]:
        """-> the policy, values [T, B], the next state."""
        leaves = self.preprocess(inputs.obs)
        if self.value_torso is None:
            features, state = self.torso(leaves, inputs.first, state)
            value_features = features
        else:
            policy_state, value_state = state.tensor_split(2, dim=1)
            features, policy_state = self.torso(leaves, inputs.first, policy_state)
            value_features, value_state = self.value_torso(leaves, inputs.first, value_state)
            state = torch.cat([policy_state, value_state], dim=1)
        values = self.value_head(value_features).squeeze(-1)
        return self._distribution(features, inputs.mask), values, state

    def policy(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        if self.state_size > self.torso.state_size:  # the critic's memory must see every row too
            policy, _, state = self(inputs, state)
            return policy, state
        features, state = self.torso(self.preprocess(inputs.obs), inputs.first, state)
        return self._distribution(features, inputs.mask), state

    def _distribution(self, features: Tensor, mask: Tensor | None) -> Distribution:
        outputs = self.policy_head(features)
        if self.log_std is not None:
            return Gaussian(outputs, self.log_std)
        if self.spec.action_shape:
            return MultiCategorical(outputs, mask, self.spec.action_sizes)
        return Categorical(outputs, mask)


class QNetwork(Network):
    default_activation = "relu"
    bootstraps_with_mask = True

    def __init__(self, spec: Spec, architecture: Architecture, encoder: Encoder | None) -> None:
        if not isinstance(spec.action_space, Discrete):
            raise SettingsError(
                f"DQN takes a maximum over the actions, so it needs a Discrete action space, not "
                f"{spec.action_space}. Use PPO or APPO for continuous or MultiDiscrete actions"
            )
        super().__init__(spec, architecture, encoder)
        outputs = spec.action_sizes[0] + architecture.dueling
        self.head = initialize(nn.Linear(self.torso.size, outputs), gain=0.1)
        self.epsilon = 0.0  # how often `policy` explores

    def forward(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """-> Q-values [T, B, actions], the next state. Those of illegal actions mean nothing."""
        features, state = self.torso(self.preprocess(inputs.obs), inputs.first, state)
        outputs = self.head(features)
        if not self.architecture.dueling:
            return outputs, state
        # Wang et al. (2016), eq. 9. Illegal advantages are never trained, so the mean skips them.
        value, advantages = outputs.split([1, outputs.shape[-1] - 1], dim=-1)
        return value + advantages - masked_mean(advantages, inputs.mask).unsqueeze(-1), state

    def policy(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        q_values, state = self(inputs, state)
        return EpsilonGreedy(q_values, inputs.mask, self.epsilon), state


@torch.no_grad()
def update_target(target: Network, online: Network, tau: float = 1.0) -> None:
    """target <- (1 - tau) * target + tau * online. Running statistics are simply copied."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)
    for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
        statistic.copy_(latest)

"""The user's module as a network. docs/your-env.md has its contract."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from minirl.core.batch import Inputs
from minirl.core.distributions import Distribution
from minirl.core.encoders import float_shape
from minirl.core.networks import ActorCritic, Architecture, Network
from minirl.core.spaces import Leaf, Spec
from minirl.core.user_modules import UserModule, build_module
from minirl.errors import ModelShapeError, SettingsError
from minirl.models.state import StateLayout, describe

# A module, something that builds one from the two spaces, or "file.py:name" of either.
Model = nn.Module | Callable[..., nn.Module] | str
N = TypeVar("N", bound=Network)

ROWS, STEPS = 7, 5  # of a dry run; unlike most layers' sizes, so that a message is easy to read


class UserModel(UserModule):
    """Runs the model on [T, B] rows, and resets its memory where an episode starts."""

    def __init__(self, spec: Spec, model: Model, gives_q_values: bool) -> None:
        module = build_module(model, "model", received_space(spec), spec.action_space)
        super().__init__(spec, module)
        self.size = sum(spec.action_sizes) or spec.action_shape[0]
        policy = ["logits"] if spec.action_sizes else ["mean", "log_std"]
        self.output_names = ["q_values"] if gives_q_values else [*policy, "value"]
        self.layout = StateLayout(self._initial) if hasattr(module, "initial_state") else None
        self.state_size = self.layout.size if self.layout else 0
        for rows in (ROWS, 1):  # which also gives lazy layers their weights
            self._check_shapes(rows)

    def run(
        self, leaves: list[Tensor], first: Tensor, state: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """leaves [T * B, ...] -> the model's outputs, each [T, B, ...], and the state after."""
        if self.layout is None:
            return self._arrange(_as_list(self.call(leaves)), first.shape), state

        leaves = [leaf.unflatten(0, first.shape) for leaf in leaves]
        initial = self.layout.flatten(self._initial(len(state))).to(state.device)
        state = torch.where(state[:, -1:] == 0, initial, state)
        # The model gets stretches of time within which no column starts an episode.
        cuts = (first[1:].any(1).nonzero().flatten() + 1).tolist() if len(first) > 1 else []
        stretches = []
        for start, stop in pairwise([0, *cuts, len(first)]):
            memory = self.layout.unflatten(torch.where(first[start, :, None], initial, state))
            *outputs, memory = self.call([leaf[start:stop] for leaf in leaves], memory)
            stretches.append(self._arrange(outputs, first[start:stop].shape))
            state = self.layout.flatten(memory)
        return [torch.cat(parts) for parts in zip(*stretches, strict=True)], state

    # In a Q-network, the model stands in for the `Torso`.

    def forward(self, leaves: list[Tensor], first: Tensor, state: Tensor) -> Tensor:
        (q_values,), _ = self.run(leaves, first, state)
        return q_values.flatten(0, 1)

    def advance(self, leaves: list[Tensor], first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        (q_values,), state = self.run(leaves, first, state)
        return q_values[-1], state

    def _initial(self, rows: int) -> Any:
        return cast(Any, self.module).initial_state(rows)

    def _arrange(self, outputs: list[Tensor], shape: torch.Size) -> list[Tensor]:
        """A value becomes [T, B], and the rest [T, B, actions]."""
        arranged = []
        for name, output in zip(self.output_names, outputs, strict=True):
            if name == "value":
                arranged.append(output.reshape(shape))
            elif output.numel() == self.size:  # such as one log_std for all rows
                arranged.append(output.flatten().expand(*shape, -1))
            else:
                arranged.append(output.reshape(*shape, -1))
        return arranged

    def _check_shapes(self, rows: int) -> None:
        batch, memory = ([STEPS, rows], [self._initial(rows)]) if self.layout else ([rows], [])
        each_action = [*batch, self.size]
        others = {
            "value": [batch, [*batch, 1]],
            "log_std": [each_action, [self.size], [1, self.size]],
        }
        allowed = {
            name: list(map(str, others.get(name, [each_action]))) for name in self.output_names
        }
        if memory:
            allowed["the next state"] = [describe(memory[0])]
        returned = _as_list(self.try_on_zeros("model", batch, *memory))
        pairs = zip(returned, allowed.values(), strict=False)
        if len(returned) != len(allowed) or any(describe(x) not in shapes for x, shapes in pairs):
            wanted = ", ".join(f"{name} {shapes[0]}" for name, shapes in allowed.items())
            raise ModelShapeError(
                f"the model must return {wanted}, in float32, but returned "
                f"{', '.join(map(describe, returned))}. {self.describe_input(batch)}"
            )


def _as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


class ModelActorCritic(ActorCritic):
    """An actor-critic that has no layer of minirl's."""

    torso: Any  # a UserModel

    def __init__(self, spec: Spec, architecture: Architecture, model: UserModel) -> None:
        Network.__init__(self, spec, architecture, model)

    def forward(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        (outputs, *log_std, values), _ = self._run(inputs, state)
        return self._distribution(outputs, inputs.mask, *log_std), values

    def policy(self, inputs: Inputs, state: Tensor) -> Distribution:
        return self.forward(inputs, state)[0]

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        (*outputs, _), state = self._run(inputs, state)
        last, *log_std = (output[-1] for output in outputs)
        return self._distribution(last, inputs.last_mask, *log_std), state

    def _run(self, inputs: Inputs, state: Tensor) -> Any:
        return self.torso.run(self.preprocess(inputs.obs), inputs.first, state)


def build_network(kind: type[N], spec: Spec, architecture: Architecture, own: Model | None) -> N:
    """A network of this kind, around the user's encoder or whole model if there is one."""
    if not architecture.own_model:
        return kind(spec, architecture, own)
    assert own is not None
    if kind in (ActorCritic, ModelActorCritic):
        return cast(N, ModelActorCritic(spec, architecture, UserModel(spec, own, False)))
    if kind.kind == "q":
        network = kind(spec, architecture, UserModel(spec, own, gives_q_values=True))
        network.head = nn.Identity()
        if all(name.startswith("torso.") for name, _ in network.named_parameters()):
            return network
    raise SettingsError(
        f"the algorithm has a network class of its own, {kind.__name__}, which a whole model would "
        "replace: leave out model, or give it as an encoder"
    )


def received_space(spec: Spec) -> Space[Any]:
    """The observation space as a model receives it: channel first, one-hot, without the mask."""

    def box(leaf: Leaf) -> Space[Any]:
        if isinstance(leaf.space, spaces.Box):
            return spaces.Box(*leaf.bounds(), dtype=leaf.space.dtype.type)
        return spaces.Box(0, 1, float_shape(leaf), np.float32)

    def join(nested: Any) -> Space[Any]:
        if isinstance(nested, dict):
            return spaces.Dict({key: join(part) for key, part in nested.items()})
        return spaces.Tuple(map(join, nested)) if isinstance(nested, tuple) else nested

    return join(spec.nest(box))

"""A trained network, as something to act with, to save and to load."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from numpy.typing import NDArray
from torch import Tensor, nn

from minirl.core.batch import Inputs, row_dtype
from minirl.core.distributions import Categorical, Gaussian, MultiCategorical
from minirl.core.encoders import Encoder
from minirl.core.networks import ActorCritic, Network
from minirl.dqn import QNetwork
from minirl.errors import CheckpointError, EnvError, SettingsError
from minirl.masking import has_legal_action, read_mask
from minirl.models.whole import Model
from minirl.runner.devices import choose_devices
from minirl.store import own_code
from minirl.store.checkpoint import (
    CHECKPOINT,
    interpreting,
    locate,
    pack_network,
    read,
    rebuild_network,
    write,
)
from minirl.store.kept import pick
from minirl.store.runfiles import SETTINGS

NETWORKS: dict[str, type[Network]] = {"actor_critic": ActorCritic, "q": QNetwork}


@dataclass(frozen=True)
class Outputs:
    """What the network makes of one observation. Values are in the env's units of reward.

    PPO and APPO give a `value`, and DQN `q_values`. Discrete actions have `probabilities`, and
    continuous ones a `mean` and a `std`.
    """

    probabilities: NDArray[np.float32] | None = None  # discrete actions; parts lie side by side
    mean: NDArray[np.float32] | None = None  # continuous actions, in the env's units, unclipped
    std: NDArray[np.float32] | None = None
    value: float | None = None  # PPO and APPO
    q_values: NDArray[np.float32] | None = None  # DQN; still squashed after value_rescaling


class Policy:
    """Takes observations as the env gives them, and returns actions that the env takes.

    It keeps no memory of its own: the state goes in and comes out. `Player` keeps it for you.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.spec = network, network.spec
        self.observation_space = network.spec.observation_space
        self.action_space = network.spec.action_space
        self._dtype = row_dtype(network.spec)

    @property
    def model(self) -> nn.Module | None:
        """The trained copy of your own model, if the run had one."""
        return getattr(self.network.torso, "module", None)

    def initial_state(self) -> Tensor:
        """The state at an episode's start. It is empty if the policy is not recurrent."""
        return torch.zeros(self.network.state_size, device=self.network.device)

    def act(
        self, obs: Any, state: Tensor | None = None, *, greedy: bool = True, mask: Any = None
    ) -> tuple[Any, Tensor]:
        """-> the action and the next state. `state` is needed only with a memory, and `mask`
        only if the env gives it beside `obs`."""
        actions, states = self.act_batch([obs], [state], greedy=greedy, masks=[mask])
        return actions[0], states[0]

    @torch.no_grad()
    def act_batch(
        self,
        observations: Sequence[Any],
        states: Sequence[Tensor | None],
        *,
        greedy: bool = True,
        masks: Sequence[Any] | None = None,
    ) -> tuple[list[Any], list[Tensor]]:
        """`act` for several observations, each with its own state, in one pass."""
        state = self._stack(states)
        inputs = self._inputs(observations, [None] * len(states) if masks is None else masks)
        policy, state = self.network.advance(inputs, state)
        sampled = policy.mode() if greedy else policy.sample()
        actions = self.spec.env_actions(sampled.cpu().numpy())
        is_discrete = isinstance(self.action_space, Discrete)
        unstacked = actions.tolist() if is_discrete else list(map(np.asarray, actions))
        return unstacked, list(state.unbind())

    @torch.no_grad()
    def inspect(
        self, obs: Any, state: Tensor | None = None, *, mask: Any = None
    ) -> tuple[Outputs, Tensor]:
        """-> the probabilities and values behind `act`, and the next state."""
        state, inputs = self._stack([state]), self._inputs([obs], [mask])
        policy, next_state = self.network.advance(inputs, state)
        found: dict[str, Tensor] = {}
        if isinstance(policy, Gaussian):
            found = {"mean": policy.mean, "std": policy.std}
        elif isinstance(policy, Categorical | MultiCategorical):
            parts = [policy] if isinstance(policy, Categorical) else policy.parts
            found = {"probabilities": torch.cat([part.log_probs.exp() for part in parts], -1)}
        if self.network.kind == QNetwork.kind:  # a copy of dqn.py has a class of its own
            found["q_values"] = self.network(inputs, state)[0] * self.network.reward_scale
        outputs: dict[str, Any] = {name: x[0].cpu().numpy() for name, x in found.items()}
        if "mean" in outputs:
            centre, scale = self.spec.action_units
            outputs["mean"] = (centre + scale * outputs["mean"]).astype(np.float32)
            outputs["std"] = (scale * outputs["std"]).astype(np.float32)
        if isinstance(self.network, ActorCritic):
            outputs["value"] = float(self.network(inputs, state)[1]) * self.network.reward_scale
        return Outputs(**outputs), next_state[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy alone, to a `.pt` file or into a folder."""
        file = locate(path)
        if file.name == CHECKPOINT and file.with_name(SETTINGS).exists():
            raise CheckpointError(
                f"{file.parent} holds a run, which could no longer be resumed: save to another path"
            )
        write(file, {"policy": pack_network(self.network)})

    def _stack(self, states: Sequence[Tensor | None]) -> Tensor:
        shape = (self.network.state_size,)
        if not self.network.state_size:
            states = [self.initial_state() if state is None else state for state in states]
        tensors = [state for state in states if isinstance(state, Tensor) and state.shape == shape]
        if len(tensors) < len(states):
            raise SettingsError(
                "this call needs the policy's state: pass policy.initial_state() at the start of "
                "an episode, and then the state that the last call returned. Or use "
                "minirl.Player(policy), which keeps it for you"
            )
        return torch.stack(tensors).to(self.network.device)

    def _inputs(self, observations: Sequence[Any], masks: Sequence[Any]) -> Inputs:
        spec, row = self.spec, np.zeros(len(observations), self._dtype)
        for column, (obs, mask) in enumerate(zip(observations, masks, strict=True)):
            for leaf in spec.leaves:
                row[leaf.name][column] = values = leaf.read(obs)
                if not np.isfinite(values).all():
                    raise EnvError(f"{leaf.name} is NaN or infinite")
            if mask is None and spec.mask_key is not None:
                mask = obs.get(spec.mask_key)
            if mask is not None and not spec.masked:
                raise EnvError("this policy was trained without action masks: leave out `mask`")
            if mask is None and spec.masked:
                raise EnvError(
                    "this policy was trained with action masks, and got none: pass "
                    'mask=info["action_mask"] or mask=env.action_masks() (masks= for several)'
                )
            if spec.masked:
                row["mask"][column] = read_mask(mask, sum(spec.action_sizes))
        if spec.masked and not has_legal_action(row["mask"], spec.action_sizes).all():
            raise EnvError("the action mask is all false, so there is no action to choose")
        return Inputs.from_rows(row[None], self.network.device)


class Player:
    """Plays a policy for any number of agents, and keeps a separate state for each."""

    def __init__(self, policy: Policy, *, greedy: bool = True) -> None:
        self.policy, self.greedy = policy, greedy
        self.states: dict[Hashable, Tensor] = {}

    def act(self, obs: Any, agent: Hashable = "agent", *, mask: Any = None) -> Any:
        """One agent's action."""
        return self.act_many({agent: obs}, masks={agent: mask})[agent]

    def act_many(
        self, observations: Mapping[Any, Any], *, masks: Mapping[Any, Any] | None = None
    ) -> dict[Any, Any]:
        """One action for each agent id, in one pass. An agent not seen before starts afresh."""
        if not observations:
            return {}
        agents, initial = list(observations), self.policy.initial_state()
        actions, states = self.policy.act_batch(
            [observations[agent] for agent in agents],
            [self.states.get(agent, initial) for agent in agents],
            greedy=self.greedy,
            masks=[(masks or {}).get(agent) for agent in agents],
        )
        self.states.update(zip(agents, states, strict=True))
        return dict(zip(agents, actions, strict=True))

    def reset(self, *agents: Hashable) -> None:
        """Forget these agents' episodes, or with no argument everyone's."""
        for agent in agents or list(self.states):
            self.states.pop(agent, None)


def save(policy: Policy, path: str | os.PathLike[str]) -> None:
    """The same as `policy.save(path)`."""
    policy.save(path)


def load(
    path: str | os.PathLike[str],
    *,
    encoder: Encoder | None = None,
    device: str = "cpu",
    model: Model | None = None,
    network: type[Network] | str | None = None,
    checkpoint: int | str | None = None,
) -> Policy:
    """The policy in a run folder or checkpoint file.

    `checkpoint` picks among a folder's: "last", "best", or the env steps of a kept one. The file
    holds no code, so give your own `encoder`, `model` or `network` class again.
    """
    file = pick(path, checkpoint)
    content = read(file)
    packed = content.get("policy", {})
    own = own_code.choose_module(packed, encoder, model, file)
    kind = _built_in_class(content, file) if network is None else own_code.choose_class(network)
    built = rebuild_network(kind, packed, own, file)
    return Policy(built.to(choose_devices(device, 1)[0]))


def _built_in_class(content: dict[str, Any], path: Path) -> type[Network]:
    """minirl's own class for this checkpoint, unless the user's would act otherwise."""
    with interpreting(path):
        kind = NETWORKS[content["policy"]["kind"]]
    if name := own_code.other_class(kind, content["policy"], path):
        raise CheckpointError(
            f"{path} was trained with your own network class, {name}, and holds its weights but "
            f"not its code: {own_code.NAME_THE_CLASS.format(name)}"
        )
    own_code.require_recorded_class(content, kind, path)
    return kind

"""TorchRL ships parts. These are put together as its PPO, DQN and recurrent tutorials show."""

from functools import partial
from typing import Any

import gymnasium as gym
import torch
from tensordict.nn import AddStateIndependentNormalScale
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequential
from torchrl.data import (
    Bounded,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import ExplorationType
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import (
    MLP,
    ConvNet,
    EGreedyModule,
    LSTMModule,
    MaskedOneHotCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
    set_recurrent_mode,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate, SoftUpdate
from torchrl.objectives.value import GAE

from minirl.adapters.torchrl.envs import MASK, observation_keys
from minirl.adapters.torchrl.views import build_sampler
from minirl.testing import Task, Unsupported

HIDDEN = 32


class Learner:
    """What PPO and DQN share."""

    loss: Any

    def __init__(self, task: Task, envs: Any) -> None:
        self.task, self.envs = task, envs
        self.actions = envs.action_spec_unbatched
        self.memories: list[Any] = []
        self.parts: dict[str, Any] = {}  # of a checkpoint

    def primed(self, envs: Any) -> Any:
        """The envs, carrying each LSTM's state from step to step."""
        for memory in self.memories:
            envs.append_transform(memory.make_tensordict_primer())
        return envs

    @property
    def updates(self) -> int:
        return max((int(moments["step"]) for moments in self.optimizer.state.values()), default=0)

    def _network(self, name: str, outputs: int, out_key: str) -> Any:
        """From the observation's leaves to `out_key`. `name` keeps its keys apart from others'."""
        keys, hidden = observation_keys(self.envs), f"{name}_hidden"
        shapes = [self.envs.observation_spec[key].shape[1:] for key in keys]
        if len(shapes[0]) == 3:
            convolutions = ConvNet(shapes[0][0], num_cells=[16, 16], kernel_sizes=4, strides=3)
            layers = [Module(convolutions, keys, [hidden])]
            size = convolutions(torch.zeros(shapes[0])).numel()
        else:
            layers = [Module(partial(_side_by_side, shapes), keys, [hidden])]
            size = sum(shape.numel() for shape in shapes)
        if self.task.case.recurrent:
            state = [f"{name}_h", f"{name}_c"]
            next_state = [("next", key) for key in state]
            lstm = LSTMModule(
                size, HIDDEN, in_keys=[hidden, *state, "is_init"], out_keys=[hidden, *next_state]
            )
            self.memories.append(lstm)
            layers, size = [*layers, lstm], HIDDEN
        head = MLP(size, outputs, num_cells=[HIDDEN])
        return Sequential(*layers, Module(head, [hidden], [out_key]))

    def _build_optimizer(self) -> None:
        task = self.task
        self.optimizer = torch.optim.Adam(self.loss.parameters(), task.lr)
        rounds = -(-task.steps // task.rollout_steps)
        fall = 1 - task.final_lr / task.lr if task.lr else 0
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: 1 - fall * done / rounds
        )
        self.parts |= {"loss": self.loss, "optimizer": self.optimizer, "schedule": self.schedule}

    def _step(self, minibatch: Any) -> None:
        with set_recurrent_mode(self.task.case.recurrent):
            losses = self.loss(minibatch)
        self.optimizer.zero_grad()
        terms = [value for name, value in losses.items() if name.startswith("loss")]
        torch.stack(terms).sum().backward()
        self.optimizer.step()


def _side_by_side(shapes: list[torch.Size], *leaves: torch.Tensor) -> torch.Tensor:
    flat = [leaf.flatten(-len(shape)).float() for leaf, shape in zip(leaves, shapes, strict=True)]
    return torch.cat(flat, -1)


class PPO(Learner):
    def __init__(self, task: Task, envs: Any) -> None:
        super().__init__(task, envs)
        self.actor, critic = self._actor(), self._network("critic", 1, "state_value")
        self.actor_and_critic = Sequential(critic, self.actor)
        estimator = GAE.for_recurrent if task.case.recurrent else GAE
        self.gae = estimator(
            gamma=task.gamma, lmbda=task.gae_lambda, value_network=critic, average_gae=True
        )
        self.loss = ClipPPOLoss(
            self.actor,
            critic,
            clip_epsilon=task.clip,
            entropy_coeff=task.entropy_coef,
            loss_critic_type="l2",
            clip_value=task.value_clip,
        )
        self.distribution = self.actor.build_dist_from_params
        if task.case.recurrent:  # the critic's state has to be collected too
            self.actor = self.actor_and_critic
        self._build_optimizer()

    def _actor(self) -> Any:
        size = self.actions.shape[-1]
        space = self.task.make_env().action_space
        if isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
            raise Unsupported(f"TorchRL has no distribution for a {type(space).__name__} spec")
        if isinstance(self.actions, Bounded):
            spread = Module(AddStateIndependentNormalScale(size), ["loc"], ["loc", "scale"])
            network = Sequential(*self._network("actor", size, "loc"), spread)
            kind, keys = TanhNormal, {"loc": "loc", "scale": "scale"}
            bounds = {"low": self.actions.space.low, "high": self.actions.space.high}
        else:
            network, bounds = self._network("actor", size, "logits"), {}
            kind, keys = OneHotCategorical, {"logits": "logits"}
            if size == 1:  # TorchRL's own squeezes a lone logit away
                kind = torch.distributions.OneHotCategorical
            if self.task.case.masked:
                kind, keys = MaskedOneHotCategorical, keys | {"mask": MASK}
        return ProbabilisticActor(
            network,
            in_keys=keys,
            spec=self.actions,
            distribution_class=kind,
            distribution_kwargs=bounds,
            return_log_prob=True,
            default_interaction_type=ExplorationType.RANDOM,
        )

    def update(self, rollout: Any) -> None:
        """Learn from [envs, time] steps. A recurrent minibatch holds whole rows of them."""
        task = self.task
        with torch.no_grad(), set_recurrent_mode(task.case.recurrent):
            rollout = self.gae(rollout.exclude("state_value"))
        items = rollout if task.case.recurrent else rollout.reshape(-1)
        size = min(len(items), max(1, task.minibatch_size * len(items) // rollout.numel()))
        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(len(items)),
            sampler=SamplerWithoutReplacement(),
            batch_size=size,
        )
        buffer.extend(items)
        for _ in range(task.epochs):
            for minibatch in buffer:
                self._step(minibatch)
        self.schedule.step()


class DQN(Learner):
    def __init__(self, task: Task, envs: Any) -> None:
        super().__init__(task, envs)
        case, mask = task.case, MASK if task.case.masked else None
        network = self._network("q", self.actions.shape[-1], "action_value")
        greedy = Sequential(*network, QValueModule(spec=self.actions, action_mask_key=mask))
        final_epsilon = task.final_epsilon or task.epsilon
        self.exploration = EGreedyModule(
            self.actions, task.epsilon, final_epsilon, task.steps // 2, action_mask_key=mask
        )
        self.actor = Sequential(greedy, self.exploration)
        self.loss = DQNLoss(greedy, action_space=self.actions)
        self.loss.make_value_estimator(gamma=task.gamma)
        if task.target_tau is None:
            self.updater = HardUpdate(self.loss, value_network_update_interval=task.target_period)
        elif task.target_period == 1:
            self.updater = SoftUpdate(self.loss, tau=task.target_tau)
        else:
            raise Unsupported("TorchRL's soft target moves at every update")

        length = task.sequence_length if case.recurrent else 1
        exponents = (task.priority_alpha, task.priority_beta) if case.prioritized else None
        self.in_time_order = length > 1 or case.n_step > 1
        self.buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(task.replay_capacity, ndim=1 + self.in_time_order),
            sampler=build_sampler(task.replay_capacity, length, exponents),
            transform=MultiStepTransform(case.n_step, task.gamma) if case.n_step > 1 else None,
            batch_size=task.minibatch_size,
        )
        self._build_optimizer()
        self.parts |= {"updater": self.updater, "buffer": self.buffer}

    def update(self, rollout: Any) -> None:
        task = self.task
        self.buffer.extend(rollout if self.in_time_order else rollout.reshape(-1))
        self.exploration.step(rollout.numel())
        if (self.schedule.last_epoch + 1) * task.rollout_steps >= task.warmup_steps:
            for _ in range(task.gradient_steps):
                minibatch = self.buffer.sample()
                # Single steps stand each in a row of its own, or an LSTM would run across them.
                alone = task.case.recurrent and task.sequence_length == 1
                self._step(minibatch.unsqueeze(-1) if alone else minibatch)
                if task.case.prioritized:
                    self.buffer.update_tensordict_priority(minibatch)
                self.updater.step()
        self.schedule.step()

    def target_weights(self) -> Any:
        """A context in which the actor has the target network's weights."""
        return self.loss.target_value_network_params.to_module(self.actor[0])

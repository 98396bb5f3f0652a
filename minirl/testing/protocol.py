"""The contract between the suite and a trainer.

An adapter is a module. It needs two functions, `unsupported(case)` and `train(task)`; `views.py`
lists what else it may offer. An adapter translates: it never repairs its library, and never
computes what the library should have computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Union

import gymnasium as gym
from numpy.typing import ArrayLike

Algorithm = Literal["ppo", "appo", "dqn"]

# The observations of one episode so far, oldest first, exactly as the env returned them. An agent
# answers for the last one. A recurrent agent replays them all from its initial state, so recurrent
# state never crosses the boundary.
History = Sequence[Any]


class Unsupported(Exception):
    """Raised by an adapter whose library cannot do what it was asked. The message says why."""


@dataclass(frozen=True)
class Case:
    """An algorithm with the features that are switched on: one column of the results.

    In a masked case an observation is `{"observation": ..., "action_mask": int8 [actions]}`. The
    env gives the same mask as `info["action_mask"]` and from `action_masks()`: use any of them.
    The parts of a MultiDiscrete action lie side by side in it.
    """

    algorithm: Algorithm
    masked: bool = False
    recurrent: bool = False
    n_step: int = 1  # DQN: rewards in a target
    prioritized: bool = False  # DQN: prioritized replay
    learners: int = 1  # processes that train one model together
    actors: int = 0  # APPO: sampling processes of each learner, which share its envs out; 0: none

    def __str__(self) -> str:
        features = {
            "masked": self.masked,
            "recurrent": self.recurrent,
            f"{self.n_step}step": self.n_step > 1,
            "prioritized": self.prioritized,
            f"{self.learners}learners": self.learners > 1,
            f"{self.actors}actors": self.actors > 0,
        }
        return "-".join([self.algorithm, *(name for name, on in features.items() if on)])


@dataclass(frozen=True)
class Task:
    """One training run. Translate every setting that the case's algorithm has.

    Train with Adam and a small network (32 units a layer is plenty). Switch off whatever changes
    the answer and is not named here: reward clipping and scaling, value clipping, KL penalties.
    Env counts and batch sizes are per learner.
    """

    case: Case
    make_env: Callable[[], gym.Env[Any, Any]]  # picklable; call it once for each copy of the env
    steps: int  # env steps in all, over every copy and learner
    seed: int
    device: str = "cpu"

    gamma: float = 0.5
    lr: float = 0.01  # may be 0, to read an untrained agent
    final_lr: float = 0.0  # the rate moves linearly from `lr` to this over `steps`
    num_envs: int = 8
    rollout_length: int = 8  # steps that each env takes between two rounds of updates
    minibatch_size: int = 64  # steps in one update; APPO updates on a whole rollout instead

    # PPO and APPO
    epochs: int = 4  # times that each rollout is trained on
    gae_lambda: float = 0.9  # PPO only: V-trace runs with lambda 1
    clip: float = 0.2
    entropy_coef: float = 0.0

    # APPO and DQN
    target_period: int = 4  # updates between two hard copies into the target network

    # DQN
    gradient_steps: int = 4  # updates after each rollout
    epsilon: float = 1.0  # constant
    warmup_steps: int = 64  # env steps before the first update
    replay_capacity: int = 2048  # steps
    priority_alpha: float = 0.6
    priority_beta: float = 1.0  # constant
    sequence_length: int = 8  # recurrent: steps trained in one sequence, from its stored state

    # Extras. Each stays off unless the adapter names it in its own `extras`.
    normalize_observations: bool = False  # by their running mean and variance
    normalize_rewards: bool = False  # by the running deviation of returns; values are scaled back
    max_grad_norm: float | None = None  # of the whole gradient; none: the library's default
    value_clip: float | None = None  # PPO: how far a value may move on one rollout
    target_kl: float | None = None  # PPO: leave a rollout once the KL from its policy is about this
    final_epsilon: float | None = None  # DQN: epsilon goes linearly to this in half of `steps`
    target_tau: float | None = None  # DQN: each refresh moves the target only this share of the way
    policy_lag: int | None = None  # APPO: rollouts by which the actors' weights trail
    recurrent_layers: int | None = None  # stacked layers of memory; none: one
    batch_norm: bool = False  # the network starts with batch norm, over a vector observation
    watch: tuple[History, ...] = ()  # record outputs on these for `snapshots()`

    # Extras that only the audit sets. None leaves the choice to the library.
    double_q: bool | None = None  # DQN: the online network picks the bootstrap's action
    dueling: bool | None = None  # DQN: Q = value + advantage
    burn_in: int | None = None  # recurrent DQN: steps before a sequence that only warm the memory
    kl_penalty: bool | None = None  # APPO: the loss has a KL term, of any weight

    # Only for an adapter that has `check_model(model)`: what `minirl check --model` names.
    model: str | None = None

    # More extras.
    separate_encoders: bool = False  # PPO and APPO: policy and critic each train a first layer
    frame_stack: int | None = None  # the library joins this many vectors; zeros before an episode
    raw_pixels: bool = False  # the library is told not to scale uint8 images
    # Train in two calls of half the steps each. Between them, episodes go on or are abandoned.
    pause: Literal["continue", "reset"] | None = None
    resumed_lr: float | None = None  # `resume` gives the library this rate, in place of the saved
    frozen_statistics: bool = False  # `resume` tells the library's normalisers to stop adapting

    # More that the audit sets.
    value_coef: float | None = None  # the weight of the mean squared value error, with no half
    normalize_advantages: bool | None = None  # PPO
    huber: bool | None = None  # DQN: the loss is Huber's, or else squared
    stored_state: bool | None = None  # recurrent DQN: a sequence starts from the actor's state
    priority_mix: float | None = None  # a sequence's priority: this much max error, the rest mean

    @property
    def rollout_steps(self) -> int:
        """Env steps that one learner collects between two rounds of updates."""
        return self.num_envs * self.rollout_length

    @property
    def updates_per_rollout(self) -> int:
        """Gradient steps in one round, for libraries that count a target period in env steps."""
        if self.case.algorithm == "dqn":
            return self.gradient_steps
        if self.case.algorithm == "appo":
            return self.epochs
        return self.epochs * max(1, self.rollout_steps // self.minibatch_size)


EXTRAS = (
    "normalize_observations",
    "normalize_rewards",
    "max_grad_norm",
    "value_clip",
    "target_kl",
    "final_epsilon",
    "target_tau",
    "policy_lag",
    "recurrent_layers",
    "batch_norm",
    "watch",
)
# What an adapter may list in its `fixed`, each with the value that its trainer always uses.
FIXABLE = (
    *("gamma", "lr", "final_lr", "num_envs", "rollout_length", "minibatch_size", "epochs"),
    *("gae_lambda", "clip", "entropy_coef", "target_period", "gradient_steps", "epsilon"),
    *("warmup_steps", "replay_capacity", "priority_alpha", "priority_beta", "sequence_length"),
)
# Apart from those, so that an adapter which offers all of `EXTRAS` does not claim these too.
AUDIT_EXTRAS = (
    *("double_q", "dueling", "burn_in", "kl_penalty", "value_coef"),
    *("normalize_advantages", "huber", "stored_state", "priority_mix"),
)
MORE_EXTRAS = (
    *("separate_encoders", "frame_stack", "raw_pixels"),
    *("pause", "resumed_lr", "frozen_statistics"),
)


class PolicyAgent(Protocol):
    """What PPO and APPO return."""

    def act(self, history: History, greedy: bool) -> Any:
        """The action as the env would get it, from the library's own inference path."""

    def probabilities(self, history: History) -> ArrayLike:
        """[actions], after masking. Asked only of Discrete action spaces."""

    def value(self, history: History) -> float:
        """The critic's estimate, in units of reward."""


class QAgent(Protocol):
    """What DQN returns."""

    def act(self, history: History, greedy: bool) -> Any:
        """The action as the env would get it, from the library's own inference path."""

    def q_values(self, history: History) -> ArrayLike:
        """[actions], of the online network, in units of reward. Illegal entries are not read."""


Agent = Union[PolicyAgent, QAgent]


class Adapter(Protocol):
    """The required part of an adapter."""

    def unsupported(self, case: Case) -> str | None:
        """Why the library cannot run this case, or None if it can."""

    def train(self, task: Task) -> Agent:
        """Train from scratch, in one call to the library."""

"""The optional parts of an adapter. Each unlocks more checks; a missing one is `unsupported`.

Every method stands alone: offer any subset, and raise `Unsupported` for inputs that the library has
no way to express. The classes here only describe; nothing inherits from them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from minirl.testing.protocol import Agent, Task

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Snapshot:
    """One learner's networks after a round of updates, applied to the histories in `task.watch`.

    Any outputs will do (Q-values, logits, values) if both networks are read in the same way, behind
    that learner's own observation normaliser.
    """

    updates: int  # gradient steps so far
    online: ArrayLike  # [histories, outputs]
    target: ArrayLike | None  # the same shape; None if this learner has no target network


class Player(Protocol):
    """The library's own way to play several agents with one policy. It keeps their memories."""

    def act_many(self, observations: Mapping[str, Any]) -> Mapping[str, Any]:
        """The greedy action of each agent named."""

    def reset(self, agent: str) -> None:
        """Start a new episode for this agent alone."""


class AgentViews(Protocol):
    """Optional methods of the agent that `train` returns."""

    def save(self, folder: Path) -> None:
        """Write all that the library can save, replay included, into this empty folder."""

    def snapshots(self) -> Sequence[Sequence[Snapshot]]:
        """For each learner, one snapshot per round of updates. Needs "watch" in `extras`."""

    def first_layer_input(self, observation: Any) -> ArrayLike:
        """[channels, height, width]: what the first convolution receives for this image."""

    def reported_return(self) -> float:
        """The mean episode return that the library last reported while training."""

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> float:
        """The mean return of greedy play, by the library's own evaluation loop."""

    def player(self) -> Player:
        """A fresh player."""

    def close(self) -> None:
        """Release processes and the like. The agent is not used again."""


@dataclass(frozen=True)
class ReplaySpec:
    """A replay buffer fed by one env, with observations of one float and Discrete(4) actions."""

    capacity: int  # steps
    seed: int
    prioritized: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    sequence_length: int = 1  # steps trained on in one draw; above 1, recurrent state is stored
    burn_in: int = 0


@dataclass(frozen=True)
class Step:
    """One env step, going into a replay buffer or coming out."""

    observation: float
    action: int
    reward: float
    next_observation: float
    terminated: bool
    truncated: bool = False  # not read from a draw
    first: bool = False  # recurrent state is reset before this step; read only from sequences
    state: float = 0.0  # the actor's recurrent state before this step; not read from a draw


@dataclass(frozen=True)
class Draw:
    """One sampled transition or sequence, as the learner would use it, without padding."""

    steps: Sequence[Step]
    burn_in: int = 0  # how many of the leading steps get no loss
    state: float = 0.0  # the recurrent state that the learner starts from
    weight: float = 1.0  # the importance weight
    key: Any = None  # whatever `set_priorities` needs to find this draw again


class Replay(Protocol):
    """The library's replay buffer. The last two members are for prioritized replay."""

    def add(self, episode: Sequence[Step]) -> None:
        """Store one whole episode."""

    def sample(self, size: int) -> Sequence[Draw]:
        """Draw one batch."""

    def set_priorities(self, draws: Sequence[Draw], priorities: Sequence[float]) -> None:
        """Set the priorities, as they are before the exponent alpha."""

    def weight_scale(self) -> Literal["batch", "buffer"]:
        """Where the library takes the largest importance weight, by which it divides the rest."""


@dataclass(frozen=True)
class AtariStep:
    """What one step of an Atari game means to the library."""

    terminated: bool  # as the learner sees it
    score: float | None = None  # the episode return that it reports at this step, if any
    reward: float | None = None  # what the learner is given, clipped or not; none: not offered


class AtariGame(Protocol):
    """One game, behind all of the preprocessing that the library trains with."""

    def step(self, action: int) -> AtariStep:
        """Take one step, after resetting as training would if the last one ended an episode."""

    def first_layer_input(self) -> ArrayLike:
        """[frames, height, width]: what the first convolution receives for the latest step."""


class AdapterViews(Protocol):
    """Optional members of the adapter module.

    The pure functions take arrays of shape [T] from one env. `next_values[t]` is the value of the
    observation that step t led to, so it equals `values[t + 1]` unless step t ended an episode.
    """

    extras: Collection[str]  # which of `protocol.EXTRAS` the adapter translates

    def load(self, task: Task, folder: Path) -> Agent:
        """The agent that `save` wrote after training on `task`."""

    def resume(self, task: Task, folder: Path) -> Agent:
        """Continue a saved run until it has taken `task.steps` steps, the earlier ones included."""

    def replay(self, spec: ReplaySpec) -> Replay:
        """An empty replay buffer."""

    def atari(self, game: str, life_loss: bool) -> AtariGame:
        """A new game, such as "MsPacman". With `life_loss`, each lost life is a termination."""

    def gae(
        self,
        rewards: Floats,
        values: Floats,
        next_values: Floats,
        terminated: Flags,
        truncated: Flags,
        gamma: float,
        lam: float,
    ) -> ArrayLike:
        """Advantages, [T]."""

    def vtrace(
        self,
        log_rhos: Floats,
        rewards: Floats,
        values: Floats,
        next_values: Floats,
        terminated: Flags,
        truncated: Flags,
        gamma: float,
    ) -> tuple[ArrayLike, ArrayLike]:
        """Value targets and advantages, each [T], with every importance weight clipped at 1."""

    def n_step_targets(
        self,
        rewards: Floats,
        next_values: Floats,
        terminated: Flags,
        truncated: Flags,
        gamma: float,
        n: int,
    ) -> ArrayLike:
        """Targets, [T]. A window is shorter where its episode or the array ends."""

"""TorchRL's PPO and DQN, with the training loops of its tutorials."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type

from minirl.adapters.hooks import first_convolution_input
from minirl.adapters.torchrl.envs import Script, build_envs, share_statistics
from minirl.adapters.torchrl.learners import DQN, PPO
from minirl.adapters.torchrl.views import Replay, gae, n_step_targets, vtrace
from minirl.testing import Case, History, Snapshot, Task, Unsupported

__all__ = ["gae", "n_step_targets", "vtrace"]

extras = {"normalize_observations", "value_clip", "final_epsilon", "target_tau", "watch"}
replay = Replay

NO_APPO = "TorchRL has V-trace, but no APPO"


def unsupported(case: Case) -> str | None:
    if case.algorithm == "appo" and case != Case("appo"):  # that one has the check of V-trace
        return NO_APPO
    if case.learners > 1:
        return "TorchRL leaves several learners to the user's loop"
    if case.recurrent and case.n_step > 1:
        return "TorchRL's n-step transform moves `next`, which a recurrent loss unrolls over"
    return None


def train(task: Task) -> "Agent":
    return Agent(task).train()


def load(task: Task, folder: Path) -> "Agent":
    agent = Agent(task)
    saved = torch.load(folder / "state.pt", weights_only=False)
    for name, part in agent.parts.items():
        part.load_state_dict(saved[name])
    return agent


def resume(task: Task, folder: Path) -> "Agent":
    return load(task, folder).train()


class Agent:
    def __init__(self, task: Task) -> None:
        if task.case.algorithm == "appo":
            raise Unsupported(NO_APPO)
        if task.device != "cpu":
            raise Unsupported("the torchrl adapter trains only on the CPU")
        np.random.seed(task.seed)  # which the prioritized sampler draws with
        torch.manual_seed(task.seed)
        self.task, self.is_dqn = task, task.case.algorithm == "dqn"
        self.envs = build_envs(task, task.make_env, task.num_envs)
        self.learner: Any = (DQN if self.is_dqn else PPO)(task, self.envs)
        self.collector = Collector(
            self.learner.primed(self.envs),
            self.learner.actor,
            frames_per_batch=task.rollout_steps,
            total_frames=task.steps,
            auto_register_policy_transforms=False,
        )
        self.collector.set_seed(task.seed)
        self.parts = self.learner.parts | {"collector": self.collector}
        self.script = Script(task.make_env())
        self.stage = self.learner.primed(build_envs(task, lambda: self.script, 1))
        self.recorded: list[Snapshot] = []
        self.returns: list[float] = []

    def train(self) -> "Agent":
        for rollout in self.collector:
            ended = rollout["next", "done"]
            self.returns = rollout["next", "episode_reward"][ended].tolist() or self.returns
            self.learner.update(rollout)
            self.collector.update_policy_weights_()
            if self.task.watch and self.learner.updates:
                self.recorded.append(self._snapshot())
        return self

    def act(self, history: History, greedy: bool) -> Any:
        self._play(history, self.learner.actor, greedy)
        return self.script.last_action

    def probabilities(self, history: History) -> Any:
        return self.learner.distribution(self._play(history, self.learner.actor)).probs

    def value(self, history: History) -> float:
        return float(self._play(history, self.learner.actor_and_critic)["state_value"])

    def q_values(self, history: History) -> Any:
        return self._play(history, self.learner.actor)["action_value"]

    def save(self, folder: Path) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state, folder / "state.pt")

    def snapshots(self) -> list[list[Snapshot]]:
        return [self.recorded]

    def first_layer_input(self, observation: Any) -> torch.Tensor:
        return first_convolution_input(self.learner.actor, lambda: self.act([observation], True))

    def reported_return(self) -> float:
        return fmean(self.returns)

    @torch.no_grad()
    @set_exploration_type(ExplorationType.DETERMINISTIC)  # type: ignore[untyped-decorator]
    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> float:
        env = self.learner.primed(build_envs(self.task, make_env, 1))
        env.set_seed(self.task.seed)
        share_statistics(self.envs, env)
        played = (env.rollout(1000, self.learner.actor) for _ in range(episodes))
        return fmean(float(episode["next", "episode_reward"][0, -1]) for episode in played)

    def close(self) -> None:
        self.collector.shutdown()

    def _snapshot(self) -> Snapshot:
        watched, updates = self.task.watch, self.learner.updates
        if not self.is_dqn:
            return Snapshot(updates, [[self.value(history)] for history in watched], None)
        online = [self.q_values(history).tolist() for history in watched]
        with self.learner.target_weights():
            target = [self.q_values(history).tolist() for history in watched]
        return Snapshot(updates, online, target)

    @torch.no_grad()
    def _play(self, history: History, module: Any, greedy: bool = True) -> Any:
        """The last step of a rollout in which the env shows this history."""
        self.script.history = history if self.task.case.recurrent else history[-1:]
        share_statistics(self.envs, self.stage)
        kind = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        with set_exploration_type(kind):
            return self.stage.rollout(len(self.script.history), module)[0, -1]

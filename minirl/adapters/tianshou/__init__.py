"""Tianshou's procedural API: PPO and DQN, run by its trainers and collectors."""

import pickle
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tianshou.data import Batch, Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils import TensorboardLogger
from torch.utils.tensorboard import SummaryWriter

from minirl.adapters.hooks import first_convolution_input
from minirl.adapters.tianshou.algorithm import build_algorithm, with_tianshou_keys, wrapped
from minirl.adapters.tianshou.views import Atari, Replay, gae, n_step_targets
from minirl.testing import Case, History, Snapshot, Task

__all__ = ["gae", "n_step_targets"]

extras = {"normalize_observations", "normalize_rewards", "max_grad_norm", "watch"}
replay, atari = Replay, Atari


def unsupported(case: Case) -> str | None:
    if case.algorithm == "appo":
        return "Tianshou has no APPO"
    if case.learners > 1:
        return "Tianshou trains in one process"
    if case.masked and case.algorithm == "ppo":
        return "Tianshou masks only Q-values"
    return None


def train(task: Task) -> "Agent":
    return Agent(task).train()


def load(task: Task, folder: Path) -> "Agent":
    agent = Agent(task)
    agent.algorithm.load_state_dict(torch.load(folder / "algorithm.pth", weights_only=False))
    agent.buffer = pickle.loads((folder / "buffer.pkl").read_bytes())
    if task.normalize_observations:
        agent.envs.set_obs_rms(pickle.loads((folder / "obs_rms.pkl").read_bytes()))
    shutil.copytree(folder / "log", agent.log, dirs_exist_ok=True)
    return agent


def resume(task: Task, folder: Path) -> "Agent":
    return load(task, folder).train(resume=True)


def _buffer(task: Task) -> Any:
    # A recurrent network is trained on stacks of the latest observations.
    stack = task.sequence_length if task.case.recurrent else 1
    size = task.replay_capacity if task.case.algorithm == "dqn" else task.rollout_steps
    if task.case.prioritized:
        exponents = {"alpha": task.priority_alpha, "beta": task.priority_beta}
        return PrioritizedVectorReplayBuffer(size, task.num_envs, stack_num=stack, **exponents)
    return VectorReplayBuffer(size, task.num_envs, stack_num=stack)


class _Logger(TensorboardLogger):  # type: ignore[misc]
    """Writes only the counters that a resume reads, and notes the last return."""

    mean_return: float | None = None

    def log_training_data(self, data: dict[str, Any], step: int) -> None:
        if data["returns_stat"]:
            self.mean_return = data["returns_stat"]["mean"]

    def log_update_data(self, data: dict[str, Any], step: int) -> None:
        pass

    log_info_data = log_update_data


class Agent:
    def __init__(self, task: Task) -> None:
        np.random.seed(task.seed)
        torch.manual_seed(task.seed)
        self.task, self.is_dqn = task, task.case.algorithm == "dqn"
        self.algorithm, self.buffer = build_algorithm(task), _buffer(task)
        self.policy = self.algorithm.policy
        self.envs = self._envs(task.make_env, task.num_envs)
        self.log = Path(tempfile.mkdtemp(prefix="minirl-check-"))
        self.recorded: list[Snapshot] = []

    def _envs(self, make_env: Callable[[], gym.Env[Any, Any]], copies: int) -> Any:
        envs = DummyVectorEnv([partial(wrapped, make_env, self.task.case)] * copies)
        envs.seed(self.task.seed)
        return VectorEnvNormObs(envs) if self.task.normalize_observations else envs

    def train(self, resume: bool = False) -> "Agent":
        task = self.task
        collector = Collector(self.algorithm, self.envs, self.buffer, exploration_noise=True)
        collector.reset_env()
        # The trainer updates after its first round, so a longer warm-up is collected before it.
        early = max(0, task.warmup_steps - task.rollout_steps) if self.is_dqn and not resume else 0
        if early:
            self.policy.set_eps_inference(task.epsilon)
            collector.collect(n_step=early)
            self.policy.set_eps_inference(0.0)
        if self.is_dqn:
            ratio = task.gradient_steps / task.rollout_steps
            kind = partial(OffPolicyTrainerParams, update_step_num_gradient_steps_per_sample=ratio)
        else:
            kind = partial(OnPolicyTrainerParams, update_step_num_repetitions=task.epochs)
        with closing(SummaryWriter(str(self.log))) as writer:
            self.logger = _Logger(writer, save_interval=1, write_flush=False)
            params = kind(
                training_collector=collector,
                max_epochs=-(-(task.steps - early) // task.rollout_steps),
                epoch_num_steps=task.rollout_steps,
                collection_step_num_env_steps=task.rollout_steps,
                batch_size=task.minibatch_size,
                logger=self.logger,
                save_checkpoint_fn=self._after_epoch,
                resume_from_log=resume,
                show_progress=False,
            )
            self.algorithm.create_trainer(params).run(reset_collectors=False)
        return self

    @torch.no_grad()
    def _after_epoch(self, epoch: int, env_step: int, update_step: int) -> None:
        if not (watched := self.task.watch):
            return
        updates = int(self.algorithm.optim.state_dict()["state"][0]["step"])
        if self.is_dqn:
            online, target = (
                [self._play(history, model=model).logits[0].tolist() for history in watched]
                for model in (None, self.algorithm.model_old)
            )
            self.recorded.append(Snapshot(updates, online, target))
        else:
            self.recorded.append(Snapshot(updates, [[self.value(h)] for h in watched], None))

    def act(self, history: History, greedy: bool) -> Any:
        if not self.is_dqn:
            self.policy.deterministic_eval = greedy
        return self.policy.map_action(self._play(history).act)[0]

    def probabilities(self, history: History) -> Any:
        return self._play(history).dist.probs[0].cpu()

    @torch.no_grad()
    def value(self, history: History) -> float:
        seen = self._batch(history[-1]).obs
        if self.task.case.recurrent:  # the critic takes no state, only a stack as the buffer's
            length = self.task.sequence_length
            padded = [history[0]] * length + list(history)
            seen = np.stack([self._batch(observation).obs for observation in padded[-length:]], 1)
        scale = self.algorithm.ret_rms.var**0.5 if self.task.normalize_rewards else 1
        return float(self.algorithm.critic(seen).item() * scale)

    def q_values(self, history: History) -> Any:
        return self._play(history).logits[0].cpu()

    def save(self, folder: Path) -> None:
        torch.save(self.algorithm.state_dict(), folder / "algorithm.pth")
        (folder / "buffer.pkl").write_bytes(pickle.dumps(self.buffer))
        if self.task.normalize_observations:
            (folder / "obs_rms.pkl").write_bytes(pickle.dumps(self.envs.get_obs_rms()))
        shutil.copytree(self.log, folder / "log")

    def snapshots(self) -> list[list[Snapshot]]:
        return [self.recorded]

    def first_layer_input(self, observation: Any) -> torch.Tensor:
        return first_convolution_input(self.policy, lambda: self.act([observation], True))

    def reported_return(self) -> float | None:
        return self.logger.mean_return

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> float:
        envs = self._envs(make_env, 2)
        if self.task.normalize_observations:
            envs.update_obs_rms = False
            envs.set_obs_rms(self.envs.get_obs_rms())
        if not self.is_dqn:
            self.policy.deterministic_eval = True
        played = Collector(self.algorithm, envs).collect(None, episodes, reset_before_collect=True)
        return float(played.returns_stat.mean)

    def close(self) -> None:
        self.envs.close()
        shutil.rmtree(self.log)

    @torch.no_grad()
    def _play(self, history: History, **options: Any) -> Any:
        """The policy's output for the last observation, called as a collector calls it."""
        state = None
        for observation in history if self.task.case.recurrent else history[-1:]:
            output = self.policy(self._batch(observation), state, **options)
            state = output.state
        return output

    def _batch(self, observation: Any) -> Any:
        seen = with_tianshou_keys(observation) if self.task.case.masked else observation
        if self.task.normalize_observations:
            seen = self.envs.get_obs_rms().norm(seen)
        return Batch([{"obs": seen, "info": {}}])

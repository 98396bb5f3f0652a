"""Stable-Baselines3 and sb3-contrib: PPO, MaskablePPO, RecurrentPPO and DQN."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    sync_envs_normalization,
)

from minirl.adapters.hooks import first_convolution_input
from minirl.adapters.sb3.views import atari as atari
from minirl.adapters.sb3.views import gae as gae
from minirl.adapters.sb3.views import replay as replay
from minirl.adapters.sb3_settings import settings_of
from minirl.testing import Case, History, Snapshot, Task
from minirl.testing.protocol import MORE_EXTRAS

HIDDEN = 32

extras = {"normalize_observations", "normalize_rewards", "value_clip", "watch"}
extras |= {"max_grad_norm", "target_kl", "final_epsilon", "target_tau"}
extras |= {"recurrent_layers", "batch_norm", "value_coef", "normalize_advantages", *MORE_EXTRAS}


def unsupported(case: Case) -> str | None:
    if case.algorithm == "appo":
        return "SB3 has no APPO"
    if case.learners > 1:
        return "SB3 trains in one process"
    if case.algorithm == "dqn" and (case.masked or case.recurrent or case.prioritized):
        return "SB3's DQN has no masks, memory or prioritized replay"
    if case.masked and case.recurrent:
        return "sb3-contrib has masks and LSTMs, but not both"
    return None


def train(task: Task) -> "Agent":
    env = _envs(task, task.make_env, task.num_envs)
    if task.normalize_observations or task.normalize_rewards:
        observations, rewards = task.normalize_observations, task.normalize_rewards
        env = VecNormalize(env, norm_obs=observations, norm_reward=rewards, gamma=task.gamma)
    settings = settings_of(task)
    settings |= {"max_grad_norm": task.max_grad_norm} if task.max_grad_norm else {}
    settings["policy_kwargs"] = _network_settings(task)
    model = _algorithm(task.case)(_policy_name(env, task.case), env, device=task.device, **settings)
    agent = Agent(model, task)
    calls = 2 if task.pause else 1
    for _ in range(calls):
        starts_anew = task.pause != "continue"
        model.learn(task.steps // calls, _Watcher(agent), reset_num_timesteps=starts_anew)
    return agent


def load(task: Task, folder: Path) -> "Agent":
    env = _envs(task, task.make_env, task.num_envs)
    if task.normalize_observations or task.normalize_rewards:
        env = VecNormalize.load(str(folder / "normalizer.pkl"), env)
        env.training = not task.frozen_statistics
    changes = {} if task.resumed_lr is None else {"learning_rate": task.resumed_lr}
    model = _algorithm(task.case).load(folder / "model.zip", env, task.device, **changes)
    return Agent(model, task)


def resume(task: Task, folder: Path) -> "Agent":
    agent = load(task, folder)
    if task.case.algorithm == "dqn":
        agent.model.load_replay_buffer(folder / "replay.pkl")
    remaining = task.steps - agent.model.num_timesteps
    agent.model.learn(remaining, callback=_Watcher(agent), reset_num_timesteps=False)
    return agent


def _envs(
    task: Task, make_env: Callable[[], gym.Env[Any, Any]], copies: int, seed: int | None = None
) -> VecEnv:
    wrapper = _unmasked if task.case.masked else None
    envs = make_vec_env(make_env, copies, seed, wrapper_class=wrapper)
    return VecFrameStack(envs, task.frame_stack) if task.frame_stack else envs


def _unmasked(env: Any) -> gym.Env[Any, Any]:
    """MaskablePPO asks `action_masks()`, so the observation can be the plain one."""
    space = env.observation_space["observation"]
    return gym.wrappers.TransformObservation(env, itemgetter("observation"), space)


def _algorithm(case: Case) -> Any:
    if case.algorithm == "dqn":
        return DQN
    return MaskablePPO if case.masked else RecurrentPPO if case.recurrent else PPO


def _policy_name(env: VecEnv, case: Case) -> str:
    space = env.observation_space
    inputs = "Cnn" if is_image_space(space) else "Mlp"
    inputs = "MultiInput" if isinstance(space, gym.spaces.Dict) else inputs
    return f"{inputs}LstmPolicy" if case.recurrent else f"{inputs}Policy"


class _BatchNormExtractor(FlattenExtractor):
    def __init__(self, observation_space: gym.Space[Any]) -> None:
        super().__init__(observation_space)
        self.norm = torch.nn.BatchNorm1d(self.features_dim)

    def forward(self, observations: torch.Tensor) -> Any:
        return self.norm(super().forward(observations))


class _LinearExtractor(FlattenExtractor):
    def __init__(self, observation_space: gym.Space[Any]) -> None:
        super().__init__(observation_space)
        self.layer = torch.nn.Linear(self.features_dim, HIDDEN)
        self._features_dim = HIDDEN

    def forward(self, observations: torch.Tensor) -> Any:
        return self.layer(super().forward(observations))


def _network_settings(task: Task) -> dict[str, Any]:
    settings: dict[str, Any] = {"net_arch": [HIDDEN], "normalize_images": not task.raw_pixels}
    if task.separate_encoders:
        settings |= {"features_extractor_class": _LinearExtractor}
        settings |= {"share_features_extractor": False}
    if task.case.recurrent:
        settings |= {"lstm_hidden_size": HIDDEN, "n_lstm_layers": task.recurrent_layers or 1}
    if task.batch_norm:
        settings |= {"features_extractor_class": _BatchNormExtractor}
    return settings


class Agent:
    def __init__(self, model: Any, task: Task) -> None:
        self.model, self.task, self.case = model, task, task.case
        model.set_logger(Logger(None, []))  # its own would leave a temporary folder behind
        self.normalizer: VecNormalize | None = model.get_vec_normalize_env()
        self.recorded: list[Snapshot] = []

    def act(self, history: History, greedy: bool) -> Any:
        state, history = None, self._stacked(history)
        for observation in history if self.case.recurrent else history[-1:]:
            mask = {"action_masks": observation["action_mask"]} if self.case.masked else {}
            seen = self._normalized(observation)
            action, state = self.model.predict(seen, state, deterministic=greedy, **mask)
        return action

    @torch.no_grad()
    def probabilities(self, history: History) -> torch.Tensor:
        history = self._stacked(history)
        policy, last = self.model.policy, self._tensor(history[-1])
        if self.case.recurrent:
            states = self._states_after(history[:-1])
            action, _ = policy.get_distribution(last, states.pi, self._no_reset())
        elif self.case.masked:
            action = policy.get_distribution(last, history[-1]["action_mask"])
        else:
            action = policy.get_distribution(last)
        return torch.as_tensor(action.distribution.probs[0]).cpu()

    @torch.no_grad()
    def value(self, history: History) -> float:
        history = self._stacked(history)
        memory = (
            (self._states_after(history[:-1]).vf, self._no_reset()) if self.case.recurrent else ()
        )
        value = self.model.policy.predict_values(self._tensor(history[-1]), *memory).item()
        return float(self._in_rewards(value))

    @torch.no_grad()
    def q_values(self, history: History) -> Any:
        last = self._tensor(self._stacked(history)[-1])
        return self._in_rewards(self.model.q_net(last)[0].cpu().numpy())

    def save(self, folder: Path) -> None:
        self.model.save(folder / "model.zip")
        if self.normalizer:
            self.normalizer.save(str(folder / "normalizer.pkl"))
        if self.case.algorithm == "dqn":
            self.model.save_replay_buffer(folder / "replay.pkl")

    def snapshots(self) -> list[list[Snapshot]]:
        return [self.recorded]

    def first_layer_input(self, observation: Any) -> torch.Tensor:
        return first_convolution_input(self.model.policy, lambda: self.act([observation], True))

    def reported_return(self) -> float:
        return safe_mean([episode["r"] for episode in self.model.ep_info_buffer])

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> Any:
        env = _envs(self.task, make_env, 2, self.task.seed)
        if self.case.algorithm == "dqn":  # without a Monitor, SB3 adds the rewards up elsewhere
            env = DummyVecEnv([make_env] * 2)
            env.seed(self.task.seed)
        if self.normalizer:  # as EvalCallback does it
            observations = self.normalizer.norm_obs
            # Without a Monitor, SB3 warns that it can report only the rewards that it is handed.
            rewards = self.normalizer.norm_reward and self.case.algorithm != "dqn"
            env = VecNormalize(env, training=False, norm_obs=observations, norm_reward=rewards)
            sync_envs_normalization(self.normalizer, env)
        evaluate = evaluate_maskable_policy if self.case.masked else evaluate_policy
        return evaluate(self.model, env, episodes)[0]

    @torch.no_grad()
    def record(self) -> None:
        watched = self.task.watch
        if self.case.algorithm == "dqn":
            online, target = (
                torch.cat([network(self._tensor(h[-1])) for h in watched]).cpu().numpy()
                for network in (self.model.q_net, self.model.q_net_target)
            )
            snapshot = Snapshot(self.model._n_updates, online, target)
        else:
            updates = self.model._n_updates * self.task.updates_per_rollout // self.task.epochs
            snapshot = Snapshot(updates, [[self.value(history)] for history in watched], None)
        self.recorded.append(snapshot)

    def _in_rewards(self, values: Any) -> Any:
        return self.normalizer.unnormalize_reward(values) if self.normalizer else values

    def _stacked(self, history: History) -> History:
        if not self.task.frame_stack:
            return history
        space: Any = self.task.make_env().observation_space
        stack, goes_on = StackedObservations(1, self.task.frame_stack, space), np.zeros(1, bool)
        return [stack.update(seen[None], goes_on, [{}])[0][0].copy() for seen in history]

    def _normalized(self, observation: Any) -> Any:
        seen = observation["observation"] if self.case.masked else observation
        return self.normalizer.normalize_obs(seen) if self.normalizer else seen

    def _tensor(self, observation: Any) -> Any:
        self.model.policy.set_training_mode(False)  # as `predict` does
        return self.model.policy.obs_to_tensor(self._normalized(observation))[0]

    def _no_reset(self) -> torch.Tensor:
        return torch.zeros(1, device=self.model.device)

    def _states_after(self, history: History) -> RNNStates:
        blank = torch.zeros(self.model.policy.lstm_hidden_state_shape, device=self.model.device)
        states = RNNStates((blank, blank), (blank, blank))
        for observation in history:
            *_, states = self.model.policy(
                self._tensor(observation), states, self._no_reset(), True
            )
        return states


class _Watcher(BaseCallback):
    """Takes a snapshot after each round of updates. SB3 calls back only before the next rollout."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.trained = False

    def _on_step(self) -> bool:
        self.trained = True
        return True

    def _on_rollout_start(self) -> None:
        if self.trained and self.agent.task.watch:
            self.agent.record()

    def _on_training_end(self) -> None:
        self._on_rollout_start()

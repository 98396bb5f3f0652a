"""SBX: PPO and DQN in JAX. The audit cannot read them, so only the checks that train apply."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from sbx import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import safe_mean

from minirl.adapters.sb3_settings import settings_of
from minirl.testing import Case, History, Task, Unsupported

HIDDEN = 32

extras = {"final_epsilon", "target_tau"}


def unsupported(case: Case) -> str | None:
    if case in (Case("ppo"), Case("dqn"), Case("dqn", n_step=case.n_step)):
        return None
    return "SBX has plain PPO, and DQN with or without n-step targets"


def train(task: Task) -> "Agent":
    if task.device != "cpu":
        raise Unsupported("JAX chooses its own device")
    env = make_vec_env(task.make_env, task.num_envs)
    policy = "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy"
    model = _algorithm(task)(policy, env, policy_kwargs={"net_arch": [HIDDEN]}, **settings_of(task))
    agent = Agent(model, task)
    model.learn(task.steps)
    return agent


def load(task: Task, folder: Path) -> "Agent":
    env = make_vec_env(task.make_env, task.num_envs)
    return Agent(_algorithm(task).load(folder / "model.zip", env), task)


def resume(task: Task, folder: Path) -> "Agent":
    agent = load(task, folder)
    if task.case.algorithm == "dqn":
        agent.model.load_replay_buffer(folder / "replay.pkl")
    agent.model.learn(task.steps - agent.model.num_timesteps, reset_num_timesteps=False)
    return agent


def _algorithm(task: Task) -> Any:
    return DQN if task.case.algorithm == "dqn" else PPO


class Agent:
    def __init__(self, model: Any, task: Task) -> None:
        self.model, self.task = model, task
        model.set_logger(Logger(None, []))  # its own would leave a temporary folder behind

    def act(self, history: History, greedy: bool) -> Any:
        return self.model.predict(history[-1], deterministic=greedy)[0]

    def probabilities(self, history: History) -> Any:
        return self._apply(self.model.policy.actor_state, history).probs_parameter()[0]

    def value(self, history: History) -> Any:
        return self._apply(self.model.policy.vf_state, history).item()

    def q_values(self, history: History) -> Any:
        return self._apply(self.model.policy.qf_state, history)[0]

    def save(self, folder: Path) -> None:
        self.model.save(folder / "model.zip")
        if self.task.case.algorithm == "dqn":
            self.model.save_replay_buffer(folder / "replay.pkl")

    def reported_return(self) -> float:
        return safe_mean([episode["r"] for episode in self.model.ep_info_buffer])

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> Any:
        return evaluate_policy(self.model, make_vec_env(make_env, 2, self.task.seed), episodes)[0]

    def _apply(self, state: Any, history: History) -> Any:
        return state.apply_fn(state.params, self.model.policy.prepare_obs(history[-1])[0])

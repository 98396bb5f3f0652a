"""RLlib's new API stack: PPO, APPO and DQN. docs/results.md has the set-up."""

from minirl.adapters.rllib.local import HOME, start_ray

# isort: split

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from ray.rllib.core import COMPONENT_LEARNER_GROUP as LEARNERS
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from minirl.adapters.rllib.config import configure, remote_samplers
from minirl.adapters.rllib.inference import Inference
from minirl.adapters.rllib.replay_view import Replay
from minirl.testing import Case, Snapshot, Task, Unsupported

STEPS_TAKEN = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)

extras = {"normalize_observations", "max_grad_norm", "final_epsilon", "target_tau", "watch"}
extras |= {"double_q", "dueling", "burn_in", "kl_penalty"}
replay = Replay


def unsupported(case: Case) -> str | None:
    if case.masked and (case.algorithm != "ppo" or case.recurrent):
        return "RLlib ships a masking module only for feed-forward PPO"
    if case.recurrent and (case.prioritized or case.n_step > 1):
        return "RLlib replays sequences only uniformly, with 1-step targets"
    return None


def train(task: Task) -> "Agent":
    with _running(task, configure(task)) as algorithm:
        return _train(algorithm, task)


def load(task: Task, folder: Path) -> "Agent":
    with _running(task, configure(task)) as algorithm:
        algorithm.restore_from_path(folder)
        return Agent(algorithm, task, snapshots=[], mean_return=None)


def resume(task: Task, folder: Path) -> "Agent":
    with _running(task, configure(task)) as algorithm:
        algorithm.restore_from_path(folder)
        return _train(algorithm, task)


@contextmanager
def _running(task: Task, config: Any) -> Iterator[Any]:
    """An algorithm that is stopped afterwards: even an idle one has processes and busy threads."""
    if task.device != "cpu":
        raise Unsupported("the rllib adapter trains only on the CPU")
    if task.normalize_observations and remote_samplers(task.case):
        raise Unsupported("the rllib adapter reads no observation statistics from remote samplers")
    start_ray()
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def _train(algorithm: Any, task: Task) -> "Agent":
    snapshots: list[list[Snapshot]] = [[] for _ in range(task.case.learners)]
    mean_return = None
    while algorithm.metrics.peek(STEPS_TAKEN, default=0) < task.steps:
        mean_return = algorithm.train()[ENV_RUNNER_RESULTS].get(EPISODE_RETURN_MEAN)
        # Asking also waits for remote learners. Unpaced, APPO's samplers would spend a budget
        # this small before its learners had made their first updates.
        for recorded, (module, updates) in zip(snapshots, _learners(algorithm), strict=True):
            if task.watch and updates:
                recorded.append(Inference(module, algorithm, task).snapshot(updates))
    return Agent(algorithm, task, snapshots, mean_return)


def _learners(algorithm: Any) -> list[tuple[Any, int]]:
    """Each learner's module, and how many steps its optimizer has taken."""

    def read(learner: Any) -> tuple[Any, int]:  # nested, so that Ray sends it by value
        steps = [int(moments["step"]) for moments in learner.get_optimizer().state.values()]
        return learner.module[DEFAULT_MODULE_ID].unwrapped(), max(steps, default=0)

    return [result.get() for result in algorithm.learner_group.foreach_learner(read)]


class Agent(Inference):
    """What is kept of an algorithm: the first learner's module, and a checkpoint."""

    def __init__(
        self, algorithm: Any, task: Task, snapshots: list[list[Snapshot]], mean_return: float | None
    ) -> None:
        super().__init__(_learners(algorithm)[0][0], algorithm, task)
        self.recorded, self.mean_return = snapshots, mean_return
        self.checkpoint = Path(algorithm.save_to_path(tempfile.mkdtemp(dir=HOME)))

    def save(self, folder: Path) -> None:
        shutil.copytree(self.checkpoint, folder, dirs_exist_ok=True)

    def snapshots(self) -> list[list[Snapshot]]:
        return self.recorded

    def reported_return(self) -> float | None:
        return self.mean_return

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> float:
        if self.task.normalize_observations:
            raise Unsupported("the rllib adapter evaluates only without observation statistics")
        task = replace(self.task, make_env=make_env)
        config = configure(task).evaluation(
            evaluation_interval=1,
            evaluation_duration=episodes,
            evaluation_config={"explore": False},
        )
        with _running(task, config) as algorithm:
            algorithm.restore_from_path(self.checkpoint / LEARNERS, component=LEARNERS)
            return float(algorithm.evaluate()[ENV_RUNNER_RESULTS][EPISODE_RETURN_MEAN])

    def close(self) -> None:
        shutil.rmtree(self.checkpoint)

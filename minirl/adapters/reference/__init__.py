"""minirl's own PPO, APPO and DQN, or a user's edited copy of one of their files."""

import multiprocessing
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import minirl
from minirl.adapters.hooks import first_convolution_input
from minirl.adapters.reference import own_model
from minirl.adapters.reference.atari_view import AtariView
from minirl.adapters.reference.replay_view import ReplayView
from minirl.api.policy import Outputs, Player, Policy
from minirl.core.config import Config
from minirl.runner.run import Run
from minirl.store.runfiles import read_metrics
from minirl.testing import Case, History, ReplaySpec, Snapshot, Task, Unsupported
from minirl.testing.protocol import AUDIT_EXTRAS, EXTRAS

HIDDEN = 32
# The audit's extras that are settings here too.
SAME_NAMES = [name for name in AUDIT_EXTRAS if name not in ("huber", "kl_penalty")]

if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
    # Importing takes a new learner or actor longer than a whole probe. Torch imports the second
    # module for the first optimizer.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])


class Reference:
    extras = frozenset(EXTRAS + AUDIT_EXTRAS) - {"recurrent_layers"}
    extras |= {"separate_encoders", "resumed_lr"}

    def __init__(self, configs: Mapping[str, type[Config]]) -> None:
        self.configs = configs

    @classmethod
    def of_copy(cls, config: type[Config]) -> "Reference":
        """The adapter for a copy of an algorithm file. Its settings tell which one it was."""
        if hasattr(config, "capacity"):
            return cls({"dqn": config})
        return cls({"appo" if hasattr(config, "actors") else "ppo": config})

    def unsupported(self, case: Case) -> str | None:
        if case.algorithm in self.configs:
            return None
        return f"the file holds only {', '.join(self.configs).upper()}"

    def check_model(self, model: str) -> None:
        own_model.require_usable(model, list(self.configs))
        self.extras -= {"batch_norm", "dueling", "separate_encoders"}  # of the built-in network

    def train(self, task: Task) -> "Agent":
        return self._run(task, saved=None)

    def resume(self, task: Task, folder: Path) -> "Agent":
        return self._run(task, saved=folder)

    def load(self, task: Task, folder: Path) -> "Agent":
        policy = minirl.load(folder, model=task.model)
        return Agent(policy, task, tempfile.TemporaryDirectory())

    def replay(self, spec: ReplaySpec) -> ReplayView:
        return ReplayView(spec)

    def atari(self, game: str, life_loss: bool) -> AtariView:
        return AtariView(game, life_loss)

    def gae(self, *args: Any) -> Any:
        return self._apply("ppo", "gae", args)

    def vtrace(self, *args: Any) -> Any:
        return torch.stack(self._apply("appo", "vtrace", args))

    def n_step_targets(self, *args: Any) -> Any:
        return self._apply("dqn", "n_step_targets", args)

    def _apply(self, algorithm: str, name: str, args: tuple[Any, ...]) -> Any:
        function = getattr(sys.modules[self.configs[algorithm].__module__], name, None)
        if function is None:
            raise Unsupported(f"the file defines no {name}()")
        return function(*(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in args))

    def _run(self, task: Task, saved: Path | None) -> "Agent":
        scratch = tempfile.TemporaryDirectory(prefix="minirl-check-")
        folder = Path(scratch.name)
        if saved is not None:
            shutil.copytree(saved, folder / "run")
        settings = _shared_settings(task) | OWN_SETTINGS[task.case.algorithm](task)
        given = {name: getattr(task, name) for name in SAME_NAMES}
        settings |= {name: value for name, value in given.items() if value is not None}
        settings |= {"shared_torso": False} if task.separate_encoders else {}
        settings |= {} if task.resumed_lr is None else {"lr": task.resumed_lr}
        if task.model:
            del settings["hidden_sizes"]
            settings.pop("recurrent_size", None)
        too_few_gpus = task.device == "cuda" and 0 < torch.cuda.device_count() < task.case.learners
        train = own_model.train if task.model else minirl.train
        policy = train(
            self.configs[task.case.algorithm](**settings),
            task.make_env,
            task.steps,
            model=task.model,
            seed=task.seed,
            learners=task.case.learners,
            device="auto" if too_few_gpus else task.device,
            out=folder / "run",
            resume=saved is not None,
            callback=partial(_take_snapshot, task.watch, folder) if task.watch else None,
            progress=False,
        )
        return Agent(policy, task, scratch)


def _shared_settings(task: Task) -> dict[str, Any]:
    return {
        "num_envs": task.num_envs,
        "rollout_length": task.rollout_length,
        "minibatch_size": task.minibatch_size,
        "gamma": task.gamma,
        "lr": minirl.Linear(task.lr, task.final_lr),
        "hidden_sizes": (HIDDEN,),
        # A user's batch norm gathers no statistics here, so minirl's own stand in for it.
        "normalize_observations": task.normalize_observations or task.batch_norm,
        "normalize_rewards": task.normalize_rewards,
        "threads": 1,
        **({"max_grad_norm": task.max_grad_norm} if task.max_grad_norm else {}),
        **({"recurrent": True, "recurrent_size": HIDDEN} if task.case.recurrent else {}),
    }


def _ppo_settings(task: Task) -> dict[str, Any]:
    return {
        "epochs": task.epochs,
        "lam": task.gae_lambda,
        "clip": task.clip,
        "entropy_coef": task.entropy_coef,
        "value_clip": task.value_clip,
        "target_kl": task.target_kl,
    }


def _appo_settings(task: Task) -> dict[str, Any]:
    return {
        "actors": task.case.actors,
        "num_envs": task.num_envs // max(1, task.case.actors),
        "minibatch_size": task.rollout_steps,
        "max_lag": task.policy_lag or 1,
        "epochs": task.epochs,
        "clip": task.clip,
        "entropy_coef": task.entropy_coef,
        "target_every_updates": task.target_period,
        **({"target_kl": 0.05} if task.kl_penalty else {}),
    }


def _dqn_settings(task: Task) -> dict[str, Any]:
    steps_per_update = task.rollout_steps // task.gradient_steps
    settings = {
        "steps_per_update": steps_per_update,
        "learning_starts": task.warmup_steps - 1,  # it waits for more steps than this
        "target_every_steps": task.target_period * steps_per_update * task.case.learners,
        "epsilon": minirl.Linear(task.epsilon, task.final_epsilon or task.epsilon, task.steps / 2),
        "target_tau": task.target_tau or 1.0,
        "n_step": task.case.n_step,
        "capacity": task.replay_capacity,
        "prioritized": task.case.prioritized,
        "save_replay": True,
    }
    if task.case.prioritized:
        settings |= {"alpha": task.priority_alpha, "beta": task.priority_beta}
    if task.case.recurrent:  # its minibatches count sequences
        sequences = max(1, task.minibatch_size // task.sequence_length)
        settings |= {"sequence_length": task.sequence_length, "minibatch_size": sequences}
    return settings | ({} if task.huber is None else {"loss": "huber" if task.huber else "squared"})


OWN_SETTINGS = {"ppo": _ppo_settings, "appo": _appo_settings, "dqn": _dqn_settings}


def _inspect(policy: Policy, history: History) -> Outputs:
    state = policy.initial_state()
    for observation in history:
        outputs, state = policy.inspect(observation, state)
    return outputs


def _take_snapshot(watch: tuple[History, ...], folder: Path, run: Run) -> None:
    """Runs in each learner's own process, so the snapshots come back through files."""

    def read(network: Any) -> Any:
        outputs: list[Any] = [_inspect(Policy(network), history) for history in watch]
        return [
            np.append(o.probabilities, o.value) if o.q_values is None else o.q_values
            for o in outputs
        ]

    target = run.kept.get("target")
    snapshot = Snapshot(run.optimizer.updates, read(run.network), target and read(target))
    with (folder / f"snapshots-{run.learners.rank}.pickle").open("ab") as file:
        pickle.dump(snapshot, file)


class Agent:
    def __init__(
        self, policy: Policy, task: Task, scratch: tempfile.TemporaryDirectory[str]
    ) -> None:
        self.policy, self.task = policy, task
        self.scratch, self.folder = scratch, Path(scratch.name)

    def act(self, history: History, greedy: bool) -> Any:
        state = self.policy.initial_state()
        for observation in history:
            action, state = self.policy.act(observation, state, greedy=greedy)
        return action

    def probabilities(self, history: History) -> Any:
        return _inspect(self.policy, history).probabilities

    def value(self, history: History) -> Any:
        return _inspect(self.policy, history).value

    def q_values(self, history: History) -> Any:
        return _inspect(self.policy, history).q_values

    def save(self, folder: Path) -> None:
        shutil.copytree(self.folder / "run", folder, dirs_exist_ok=True)

    def snapshots(self) -> list[list[Snapshot]]:
        return [_unpickle_all(path) for path in sorted(self.folder.glob("snapshots-*.pickle"))]

    def first_layer_input(self, observation: Any) -> torch.Tensor:
        return first_convolution_input(self.policy.network, lambda: self.act([observation], True))

    def reported_return(self) -> Any:
        return read_metrics(self.folder / "run")[-1]["mean_return"]

    def evaluate(self, make_env: Callable[[], gym.Env[Any, Any]], episodes: int) -> float:
        return minirl.evaluate(self.policy, make_env, episodes, seed=self.task.seed).mean_return

    def player(self) -> Player:
        return Player(self.policy)

    def close(self) -> None:
        self.scratch.cleanup()


def _unpickle_all(path: Path) -> list[Any]:
    found = []
    with path.open("rb") as file:
        while file.peek(1):
            found.append(pickle.load(file))
    return found


adapter = Reference({"ppo": minirl.PPO, "appo": minirl.APPO, "dqn": minirl.DQN})

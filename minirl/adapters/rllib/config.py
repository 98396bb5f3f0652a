"""A task in RLlib's words. Ray's workers import this module too, for `Env`."""

import math
from dataclasses import replace
from typing import Any

import gymnasium as gym
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from minirl.testing import Case, Task, Unsupported

HIDDEN = 32


def configure(task: Task) -> Any:
    """The `AlgorithmConfig`. One training iteration is one round of updates."""
    case, samplers = task.case, remote_samplers(task.case)
    if case.algorithm == "dqn" and case.recurrent:  # its exploration crashes with several envs
        task = replace(task, num_envs=1, rollout_length=task.rollout_steps)
    config = {"ppo": _ppo, "appo": _appo, "dqn": _dqn}[case.algorithm](task)
    if task.max_grad_norm:
        config.training(grad_clip=task.max_grad_norm, grad_clip_by="global_norm")
    return (
        config.environment(Env, env_config={"make_env": task.make_env, "masked": case.masked})
        .env_runners(
            num_env_runners=samplers,
            num_cpus_per_env_runner=0,
            num_envs_per_env_runner=task.num_envs * case.learners // max(samplers, 1),
            rollout_fragment_length=task.rollout_length,
            env_to_module_connector=preprocessing(task),
        )
        .learners(num_learners=case.learners if case.learners > 1 else 0)  # 0: in this process
        .training(gamma=task.gamma, lr=_linear(task.lr, task.final_lr, task.steps))
        .rl_module(
            rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule) if case.masked else None,
            model_config=_model(task),
        )
        .reporting(
            min_time_s_per_iteration=0,
            min_sample_timesteps_per_iteration=task.rollout_steps * case.learners,
        )
        .debugging(seed=task.seed, log_sys_usage=False)
    )


def _linear(first: float, last: float, steps: int) -> Any:
    return first if first == last else [[0, first], [steps, last]]


def remote_samplers(case: Case) -> int:
    """APPO deals whole rollouts out to its learners, so several learners need a sampler each."""
    if case.algorithm == "appo" and case.learners > 1:
        return max(case.actors, 1) * case.learners
    return case.actors


def _ppo(task: Task) -> Any:
    return PPOConfig().training(
        train_batch_size_per_learner=task.rollout_steps,
        minibatch_size=min(task.minibatch_size, task.rollout_steps),
        num_epochs=task.epochs,
        lambda_=task.gae_lambda,
        clip_param=task.clip,
        entropy_coeff=task.entropy_coef,
        vf_clip_param=math.inf,
        use_kl_loss=False,
    )


def _appo(task: Task) -> Any:
    return APPOConfig().training(
        train_batch_size_per_learner=task.rollout_steps,
        # The circular buffer reuses a batch as often as timing allows. Epochs are exact.
        num_epochs=task.epochs,
        circular_buffer_num_batches=1,
        circular_buffer_iterations_per_batch=1,
        # In batches over all learners, times the two numbers above.
        target_network_update_freq=task.target_period * task.case.learners,
        clip_param=task.clip,
        entropy_coeff=task.entropy_coef,
        use_kl_loss=bool(task.kl_penalty),
        timeout_s_sampler_manager=1.0,  # at 0 it polls, and takes a core from the samplers
    )


def _dqn(task: Task) -> Any:
    if task.rollout_length < task.case.n_step:
        raise Unsupported("RLlib refuses rollouts that are shorter than the n-step window")
    replay: dict[str, Any] = {"type": "EpisodeReplayBuffer", "capacity": task.replay_capacity}
    if task.case.prioritized:
        replay["type"] = "PrioritizedEpisodeReplayBuffer"
        replay |= {"alpha": task.priority_alpha, "beta": task.priority_beta}
    steps_per_update = task.rollout_steps / task.gradient_steps
    choices = {"double_q": task.double_q, "dueling": task.dueling, "burn_in_len": task.burn_in}
    return DQNConfig().training(
        **{name: value for name, value in choices.items() if value is not None},
        train_batch_size_per_learner=task.minibatch_size,
        training_intensity=task.minibatch_size / steps_per_update,
        target_network_update_freq=task.target_period * steps_per_update * task.case.learners,
        num_steps_sampled_before_learning_starts=task.warmup_steps,
        n_step=task.case.n_step,
        epsilon=_linear(task.epsilon, task.final_epsilon or task.epsilon, task.steps // 2),
        tau=task.target_tau or 1.0,
        replay_buffer_config=replay,
        store_buffer_in_checkpoints=True,
    )


def _model(task: Task) -> Any:
    return DefaultModelConfig(
        fcnet_hiddens=[HIDDEN],
        vf_share_layers=False,
        use_lstm=task.case.recurrent,
        lstm_cell_size=HIDDEN,
        max_seq_len=task.sequence_length,
    )


def preprocessing(task: Task, *, frozen: bool = False) -> Any:
    """A factory of the connectors between env and model. `frozen` ones learn no statistics."""
    space = task.make_env().observation_space
    shape = space.shape if isinstance(space, gym.spaces.Box) else ()
    if len(shape) == 3:
        raise Unsupported("RLlib's default CNN takes no uint8 images")
    # The default models take vectors. For the rest, the documentation says to flatten.
    native = task.case.masked or len(shape) == 1
    normalized = task.normalize_observations

    def connectors(env: Any, spaces: Any, device: Any) -> list[Any]:
        flatten = [] if native else [FlattenObservations()]
        return flatten + ([MeanStdFilter(update_stats=not frozen)] if normalized else [])

    return connectors


def with_rllib_keys(masked: Any) -> dict[str, Any]:
    """A masked observation, or its space, as RLlib's masking module expects it."""
    return {"observations": masked["observation"], "action_mask": masked["action_mask"]}


class Env(gym.ObservationWrapper[Any, Any, Any]):
    """The task's env as a class that takes a config, which is how RLlib builds envs."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config["make_env"]())
        self.masked = config["masked"]
        if self.masked:
            self.observation_space = gym.spaces.Dict(with_rllib_keys(self.env.observation_space))

    def observation(self, observation: Any) -> Any:
        return with_rllib_keys(observation) if self.masked else observation

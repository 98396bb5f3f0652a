"""A task as the arguments of SB3's algorithms, which SBX's take too."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from minirl.testing import Task


def settings_of(task: Task) -> dict[str, Any]:
    return {
        "learning_rate": LinearSchedule(task.lr, task.final_lr, end_fraction=1.0),
        "batch_size": task.minibatch_size,
        "gamma": task.gamma,
        "seed": task.seed,
        **(_dqn_settings(task) if task.case.algorithm == "dqn" else _ppo_settings(task)),
    }


def _ppo_settings(task: Task) -> dict[str, Any]:
    return {
        "n_steps": task.rollout_length,
        "n_epochs": task.epochs,
        "gae_lambda": task.gae_lambda,
        "clip_range": task.clip,
        "clip_range_vf": task.value_clip,
        "target_kl": task.target_kl,
        "ent_coef": task.entropy_coef,
        "normalize_advantage": task.normalize_advantages is not False,
        **({} if task.value_coef is None else {"vf_coef": task.value_coef}),
    }


def _dqn_settings(task: Task) -> dict[str, Any]:
    return {
        "train_freq": task.rollout_length,
        "gradient_steps": task.gradient_steps,
        "n_steps": task.case.n_step,
        "buffer_size": task.replay_capacity,
        "learning_starts": task.warmup_steps - 1,  # it waits for more steps than this
        "target_update_interval": task.target_period * task.rollout_steps // task.gradient_steps,
        "exploration_initial_eps": task.epsilon,
        "exploration_final_eps": task.final_epsilon or task.epsilon,
        "exploration_fraction": 0.5,
        "tau": task.target_tau or 1.0,
    }

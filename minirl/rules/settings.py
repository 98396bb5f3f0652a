"""The settings that the audit reads. Correct trainers differ in them, so no value is a fault."""

from typing import NamedTuple

Value = float | str | bool | None

# name: its kind, which is a type or the words that it can be. Any may also be `none`.
SETTINGS: dict[str, type | tuple[str, ...]] = {
    "gamma": float,
    "gae_lambda": float,
    "critic_lambda": float,
    "rho_max": float,
    "c_max": float,
    "vtrace_policy": ("learner", "target"),
    "policy_lag": float,
    "n_step": float,
    "rewards_to_go": bool,
    "clip": float,
    "clip_above": float,
    "dual_clip": float,
    "target_ratio_max": float,
    "entropy_coef": float,
    "value_coef": float,
    "kl_term": bool,
    "kl_coef": float,
    "kl_stop": float,
    "advantage_normalization": ("minibatch", "rollout"),
    "return_normalization": ("rollout", "running"),
    "value_clip": float,
    "value_clipping": ("pessimistic", "plain"),
    "loss": ("squared", "huber"),
    "huber_delta": float,
    "double_q": bool,
    "dueling": ("mean", "max"),
    "value_rescaling": bool,
    "noisy_layers": bool,
    "atoms": float,
    "v_min": float,
    "v_max": float,
    "quantiles": float,
    "temperature": float,
    "learned_temperature": bool,
    "target_entropy": float,
    "target_noise": float,
    "target_noise_clip": float,
    "target_actor": bool,
    "policy_delay": float,
    "target_period": float,
    "target_period_updates": float,
    "target_tau": float,
    "prioritized": bool,
    "priority_alpha": float,
    "priority_beta": float,
    "priority_mix": float,
    "importance_exponent": float,
    "epsilon": float,
    "buffer_size": float,
    "initial_state": ("stored", "zero"),
    "sequence_length": float,
    "burn_in": float,
    "gradient_reach": float,
    "reward_scale": float,
    "reward_shift": float,
    "termination_reward": float,
    "reward_transform": ("clip", "sign", "running", "shaped"),
    "time_limits": ("obeyed", "ignored"),
    "learners": float,
    "epochs": float,
    "minibatch_size": float,
    "max_grad_norm": float,
    "max_grad_value": float,
    "backwards_per_step": float,
}


class Reading(NamedTuple):
    """A setting, as a report shows it."""

    name: str
    value: Value
    note: str = ""


def show_value(value: Value) -> str:
    return f"{value:.10g}" if type(value) in (int, float) else str(value).lower()

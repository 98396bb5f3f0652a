"""Every rule and every setting that the audit reads. Rules are listed worst first."""

from typing import NamedTuple

ALGORITHMS = ("ppo", "a2c", "dqn")
ACTOR_CRITICS, PPO, DQN = ("ppo", "a2c"), ("ppo",), ("dqn",)


class Rule(NamedTuple):
    algorithms: tuple[str, ...]
    core: bool  # whether the audit is incomplete without it
    statement: str


RULES = {
    "algorithm": Rule((), True, "The script trains PPO, A2C or DQN."),
    "detached_targets": Rule(ALGORITHMS, True, "Targets and advantages carry no gradient."),
    "softmax": Rule(ACTOR_CRITICS, False, "The policy is one softmax, over the actions."),
    "parameters_move": Rule(ALGORITHMS, False, "Every trainable parameter moves."),
    "advantage_sign": Rule(ACTOR_CRITICS, True, "A better action becomes more likely."),
    "value_loss": Rule(ALGORITHMS, False, "The loss moves each value towards its target."),
    "scored_action": Rule(ALGORITHMS, True, "The action that is scored is the one that was drawn."),
    "ordinary_target": Rule(ALGORITHMS, True, "A target is the reward and the discounted future."),
    "target_refresh": Rule(DQN, True, "The target network is refreshed from the online one."),
    "bootstrap": Rule(DQN, True, "The target network values the best next action."),
    "gae": Rule(ACTOR_CRITICS, True, "The advantage sums the TD errors of its own episode."),
    "ratio": Rule(PPO, True, "The ratio is the new probability over the one that acted."),
    "termination": Rule(ALGORITHMS, True, "Nothing after a termination counts."),
    "real_rows": Rule(ALGORITHMS, True, "No final or reset row gets a gradient."),
    "time_limit": Rule(ALGORITHMS, True, "At a time limit, the final observation's value counts."),
    "rollout_end": Rule(ACTOR_CRITICS, True, "At a rollout's end, the next value counts."),
    "clip_above": Rule(PPO, True, "Above 1 + clip, a ratio stops gaining, and still loses."),
    "clip_below": Rule(PPO, True, "Below 1 - clip, a ratio stops gaining, and still loses."),
    "entropy_sign": Rule(ACTOR_CRITICS, True, "Entropy is a bonus, if it counts at all."),
    "gradient_accumulation": Rule(ALGORITHMS, False, "No gradient is applied twice."),
    "first_ratio": Rule(PPO, False, "At a round's first update, the ratio is 1."),
    "reward_scaling": Rule(ALGORITHMS, False, "A scaled reward keeps its sign."),
    "row_use": Rule(ACTOR_CRITICS, False, "Each step is used as often as the others."),
    "advantage_axis": Rule(ACTOR_CRITICS, False, "Advantages are normalised together, if at all."),
    "kl_penalty": Rule(PPO, False, "A KL term is a penalty."),
    "value_clipping": Rule(PPO, False, "A value clip stops values that moved far from the old."),
    "dueling": Rule(DQN, False, "A dueling head centres its advantages over the actions."),
    "exploration": Rule(DQN, False, "The agent prefers its best action, and tries the others."),
    "buffer": Rule(DQN, False, "New steps reach the updates."),
    "prioritized_sampling": Rule(DQN, False, "Prioritized sampling prefers large errors."),
    "importance_weights": Rule(DQN, False, "A step that is drawn more often weighs less."),
    "gradient_clipping": Rule(ALGORITHMS, False, "A gradient clip acts on the applied gradient."),
}

# name: its kind, which is a type or the words that it can be. Any may also be `none`.
SETTINGS: dict[str, type | tuple[str, ...]] = {
    "gamma": float,
    "gae_lambda": float,
    "critic_lambda": float,
    "n_step": float,
    "clip": float,
    "clip_above": float,
    "dual_clip": float,
    "entropy_coef": float,
    "value_coef": float,
    "kl_coef": float,
    "kl_stop": float,
    "advantage_normalization": ("minibatch", "rollout"),
    "return_normalization": ("rollout",),
    "value_clip": float,
    "value_clipping": ("pessimistic", "plain"),
    "loss": ("squared", "huber"),
    "huber_delta": float,
    "double_q": bool,
    "dueling": ("mean", "max"),
    "value_rescaling": bool,
    "target_period": float,
    "target_period_updates": float,
    "target_tau": float,
    "prioritized": bool,
    "priority_alpha": float,
    "importance_exponent": float,
    "epsilon": float,
    "buffer_size": float,
    "reward_scale": float,
    "reward_shift": float,
    "reward_transform": ("clip", "sign", "running"),
    "time_limits": ("obeyed", "ignored"),
    "epochs": float,
    "minibatch_size": float,
    "max_grad_norm": float,
    "max_grad_value": float,
    "backwards_per_step": float,
}


def rules_of(algorithm: str) -> list[str]:
    return [name for name, rule in RULES.items() if algorithm in rule.algorithms]

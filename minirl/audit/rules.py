"""Every rule and every setting that the audit reads. Rules are listed worst first."""

from collections.abc import Collection
from typing import NamedTuple

ALGORITHMS = ("ppo", "a2c", "appo", "impala", "dqn")
ACTOR_CRITICS, ON_POLICY, VTRACE = ALGORITHMS[:4], ("ppo", "a2c"), ("appo", "impala")
CLIPPED, PPO, DQN = ("ppo", "appo"), ("ppo",), ("dqn",)


class Rule(NamedTuple):
    algorithms: tuple[str, ...]
    core: bool  # whether the audit is incomplete without it
    statement: str
    needs: str | None = None  # the feature that it is about
    unless: str | None = None  # a feature that has another rule in its place


RULES = {
    "algorithm": Rule((), True, "The script trains PPO, A2C, APPO, IMPALA or DQN."),
    "detached_targets": Rule(ALGORITHMS, True, "Targets and advantages carry no gradient."),
    "softmax": Rule(ACTOR_CRITICS, False, "The policy is one softmax, over the actions."),
    "parameters_move": Rule(ALGORITHMS, False, "Every trainable parameter moves."),
    "learners_agree": Rule(ALGORITHMS, True, "All learners have the same weights.", "learners"),
    "advantage_sign": Rule(ACTOR_CRITICS, True, "A better action becomes more likely."),
    "value_loss": Rule(ALGORITHMS, False, "The loss moves each value towards its target."),
    "scored_action": Rule(ALGORITHMS, True, "The action that is scored is the one that was drawn."),
    "legal_actions": Rule(ALGORITHMS, True, "No forbidden action is taken.", "masks"),
    "loss_mask": Rule(ACTOR_CRITICS, True, "The loss uses the mask that acting used.", "masks"),
    "memory_history": Rule(
        ALGORITHMS, True, "A trained row remembers its own episode, in order.", "memory"
    ),
    "acting_memory": Rule(
        ALGORITHMS, False, "The actor remembers its own episode, in order.", "memory"
    ),
    "vtrace_weights": Rule(VTRACE, True, "V-trace's clipped weights correct for the actors' lag."),
    "ordinary_target": Rule(ALGORITHMS, True, "A target is the reward and the discounted future."),
    "target_refresh": Rule(
        ("appo", "dqn"), True, "The target network is refreshed from the online one."
    ),
    "bootstrap": Rule(DQN, True, "The target network values the best next action."),
    "bootstrap_mask": Rule(DQN, True, "A bootstrap uses the next step's mask.", "masks"),
    "bootstrap_memory": Rule(
        ALGORITHMS, True, "A bootstrap remembers the steps that led to it.", "memory"
    ),
    "vtrace_advantage": Rule(VTRACE, True, "The advantage looks ahead to the next V-trace target."),
    "gae": Rule(ON_POLICY, True, "The advantage sums the TD errors of its own episode."),
    "ratio": Rule(CLIPPED, True, "The ratio is the new probability over the one that acted."),
    "termination": Rule(ALGORITHMS, True, "Nothing after a termination counts."),
    "real_rows": Rule(ALGORITHMS, True, "No final or reset row gets a gradient."),
    "padding": Rule(ALGORITHMS, True, "No padded or burn-in row gets a gradient.", "memory"),
    "time_limit": Rule(ALGORITHMS, True, "At a time limit, the final observation's value counts."),
    "rollout_end": Rule(ACTOR_CRITICS, True, "At a rollout's end, the next value counts."),
    "clip_above": Rule(CLIPPED, True, "Above 1 + clip, a ratio stops gaining, and still loses."),
    "clip_below": Rule(CLIPPED, True, "Below 1 - clip, a ratio stops gaining, and still loses."),
    "entropy_sign": Rule(ACTOR_CRITICS, True, "Entropy is a bonus, if it counts at all."),
    "own_data": Rule(ALGORITHMS, True, "Each learner has its own data.", "learners"),
    "sequence_weights": Rule(
        DQN, True, "A sequence's weight agrees with how often it is drawn.", "memory"
    ),
    "gradient_accumulation": Rule(ALGORITHMS, False, "No gradient is applied twice."),
    "first_ratio": Rule(PPO, False, "At a round's first update, the ratio is 1."),
    "reward_scaling": Rule(ALGORITHMS, False, "A scaled reward keeps its sign."),
    "row_use": Rule(ON_POLICY, False, "Each step is used as often as the others."),
    "advantage_axis": Rule(ACTOR_CRITICS, False, "Advantages are normalised together, if at all."),
    "kl_penalty": Rule(CLIPPED, False, "A KL term is a penalty."),
    "value_clipping": Rule(PPO, False, "A value clip stops values that moved far from the old."),
    "dueling": Rule(DQN, False, "A dueling head centres its advantages over the actions."),
    "exploration": Rule(DQN, False, "The agent prefers its best action, and tries the others."),
    "buffer": Rule(DQN, False, "New steps reach the updates."),
    "prioritized_sampling": Rule(DQN, False, "Prioritized sampling prefers large errors."),
    "importance_weights": Rule(
        DQN, False, "A step that is drawn more often weighs less.", unless="memory"
    ),
    "even_exploration": Rule(DQN, False, "Exploration is even over the legal actions.", "masks"),
    "row_weights": Rule(
        ALGORITHMS, False, "A row weighs the same, whichever learner has it.", "learners"
    ),
    "gradient_clipping": Rule(ALGORITHMS, False, "A gradient clip acts on the applied gradient."),
}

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
    "reward_transform": ("clip", "sign", "running"),
    "time_limits": ("obeyed", "ignored"),
    "learners": float,
    "epochs": float,
    "minibatch_size": float,
    "max_grad_norm": float,
    "max_grad_value": float,
    "backwards_per_step": float,
}


def rules_of(algorithm: str, features: Collection[str] = ()) -> list[str]:
    return [
        name
        for name, rule in RULES.items()
        if algorithm in rule.algorithms and rule.needs in (None, *features)
        if rule.unless not in features
    ]

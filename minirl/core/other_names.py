"""What to say about a setting that minirl does not have. Only what means the same is suggested."""

import difflib
from collections.abc import Iterable

# Our setting: what other libraries call it, in every algorithm that has it.
OTHER_NAMES = {
    "lr": "learning_rate lr_schedule",
    "gamma": "discount discount_factor",
    "lam": "gae_lambda lambda lambda_",
    "clip": "clip_range clip_param clip_coef eps_clip",
    "value_clip": "clip_range_vf",
    "value_coef": "vf_coef vf_loss_coeff",
    "entropy_coef": "ent_coef entropy_coeff entropy_coeff_schedule",
    "max_grad_norm": "grad_clip",
    "epochs": "n_epochs num_sgd_iter num_epochs update_epochs",
    "num_envs": "n_envs num_envs_per_worker num_envs_per_env_runner",
    "rollout_length": "num_steps rollout_fragment_length",
    "minibatch_size": "sgd_minibatch_size",
    "actors": "num_workers num_rollout_workers num_env_runners num_actors",
    "recurrent": "use_lstm lstm",
    "recurrent_size": "lstm_cell_size lstm_hidden_size",
    "sequence_length": "max_seq_len replay_sequence_length",
    "burn_in": "replay_burn_in",
    "hidden_sizes": "net_arch fcnet_hiddens",
    "activation": "activation_fn fcnet_activation",
    "shared_torso": "vf_share_layers",
    "normalize_advantages": "normalize_advantage norm_adv",
    "capacity": "buffer_size",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "target_every_steps": "target_update_interval target_network_update_freq",
    "target_tau": "tau",
    "alpha": "prioritized_replay_alpha",
    "beta": "prioritized_replay_beta",
    "kl_coef": "kl_coeff",
    "eval_episodes": "n_eval_episodes evaluation_num_episodes",
    "keep_checkpoints": "keep_checkpoints_num num_to_keep",
    "steps": "total_timesteps timesteps_total",
    "learners": "num_learners",
}

WHOLE_ROLLOUT = "a whole rollout has num_envs * rollout_length rows, and a minibatch minibatch_size"
EPSILON = "give epsilon a schedule, as in epsilon=[(0, 1.0), (10_000, 0.05)]"

# Names whose meaning depends on the algorithm, or is not quite that of any setting here:
# (names, a setting that the config must have for this to apply, what to say). The first that fits.
NOTES = [
    ("n_steps", "n_step", "the nearest is 'n_step', the rewards in a target"),
    ("n_steps", "rollout_length", "the nearest is 'rollout_length'"),
    ("batch_size train_batch_size", "capacity", "the nearest is 'minibatch_size'"),
    ("batch_size train_batch_size", "actors", "the nearest is 'minibatch_size'"),
    ("batch_size train_batch_size num_minibatches", "epochs", WHOLE_ROLLOUT),
    (
        "training_intensity",
        "steps_per_update",
        "set steps_per_update to minibatch_size / training_intensity",
    ),
    (
        "train_freq train_frequency gradient_steps",
        "steps_per_update",
        "steps_per_update is the env steps, over all envs, for each gradient step",
    ),
    (
        "target_every_steps target_update_interval target_network_update_freq",
        "target_every_updates",
        "the nearest is 'target_every_updates', which counts updates and not env steps",
    ),
    (
        "target_every_updates",
        "target_every_steps",
        "the nearest is 'target_every_steps', which counts env steps and not updates",
    ),
    (
        "vf_clip_param clip_vloss",
        "value_clip",
        "value_clip differs: it is the distance that a value is rewarded for moving",
    ),
    ("kl_target", "kl_coef", "the nearest is 'target_kl'"),
    ("kl_target kl_coeff kl_coef", "value_clip", "it has no KL penalty; target_kl stops early"),
    ("exploration_fraction exploration_initial_eps exploration_final_eps", "epsilon", EPSILON),
    ("epsilon_timesteps initial_epsilon final_epsilon exploration_config", "epsilon", EPSILON),
    (
        "num_workers num_rollout_workers num_env_runners",
        "env_workers",
        "num_envs is the number of envs in all, and env_workers spreads them over processes",
    ),
    (
        "evaluation_interval eval_freq",
        "eval_every_steps",
        "eval_every_steps counts env steps over all envs, and 1 means after every iteration",
    ),
    (
        "checkpoint_freq checkpoint_frequency save_freq",
        "checkpoint_every_steps",
        "checkpoint_every_steps counts env steps over all envs, and a callback can run.save()",
    ),
    (
        "mode difficulty obs_type continuous frameskip",
        "frame_stack",
        "an id's games always have the standard preprocessing: for any other, pass a function "
        "that builds the env, with gymnasium.wrappers.AtariPreprocessing",
    ),
    ("repeat_action_probability", "sticky_actions", "the nearest is 'sticky_actions'"),
]

# A slip of the fingers is at least this similar to the word that was meant.
MISSPELLING = 0.85


def unknown_setting(name: str, owner: str, names: Iterable[str]) -> str:
    names = list(names)
    same = [ours for ours in names if name in OTHER_NAMES.get(ours, "").split()]
    notes = [note for theirs, needed, note in NOTES if name in theirs.split() and needed in names]
    real_names = [*OTHER_NAMES, *OTHER_NAMES.values(), *(f"{a} {b}" for a, b, _ in NOTES)]
    if not (same or name in " ".join(real_names).split()):
        same = difflib.get_close_matches(name, names, n=1, cutoff=MISSPELLING)
    if not (same or notes):
        return f"{owner} has no setting {name!r}, and none that is known to mean the same"
    return f"{owner} has no setting {name!r}; {f'the nearest is {same[0]!r}' if same else notes[0]}"

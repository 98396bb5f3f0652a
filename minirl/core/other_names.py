"""What to say about a setting that minirl does not have. Only what means the same is suggested."""

import difflib
from collections.abc import Collection, Iterator

# What `minirl.train` takes beside the config. Other libraries keep both in one place.
TRAIN_ARGUMENTS = (
    *("env", "steps", "seed", "learners", "device", "out", "resume", "overwrite", "env_kwargs"),
    *("encoder", "callback", "progress", "model", "eval_env", "eval_env_kwargs", "checkpoint"),
    *("start_from", "auto_resume"),
)

# Our setting: what other libraries call it, in every algorithm that has it.
OTHER_NAMES = {
    "lr": "learning_rate lr_schedule",
    "adam_eps": "adam_epsilon",
    "gamma": "discount discount_factor",
    "lam": "gae_lambda lambda lambda_",
    "clip": "clip_range clip_param clip_coef eps_clip",
    "value_clip": "clip_range_vf",
    "value_coef": "vf_coef vf_loss_coeff",
    "entropy_coef": "ent_coef entropy_coeff entropy_coeff_schedule",
    "max_grad_norm": "grad_clip",
    "epochs": "n_epochs num_sgd_iter num_epochs update_epochs circular_buffer_iterations_per_batch",
    "num_envs": "n_envs num_envs_per_worker num_envs_per_env_runner",
    "rollout_length": "num_steps rollout_fragment_length",
    "minibatch_size": "sgd_minibatch_size",
    "actors": "num_workers num_rollout_workers num_env_runners num_actors",
    "buffer_batches": "circular_buffer_num_batches",
    "rho_max": "vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold",
    "target_ratio_max": "target_worker_clipping",
    "recurrent": "use_lstm lstm",
    "recurrent_size": "lstm_cell_size lstm_hidden_size",
    "sequence_length": "max_seq_len replay_sequence_length",
    "burn_in": "replay_burn_in burn_in_len",
    "hidden_sizes": "net_arch fcnet_hiddens hiddens head_fcnet_hiddens post_fcnet_hiddens",
    "activation": "activation_fn fcnet_activation conv_activation",
    "shared_torso": "vf_share_layers share_features_extractor",
    "normalize_observations": "norm_obs observation_filter",
    "normalize_rewards": "norm_reward",
    "normalize_advantages": "normalize_advantage norm_adv",
    "capacity": "buffer_size",
    "prioritized": "prioritized_replay",
    "save_replay": "store_buffer_in_checkpoints save_replay_buffer",
    "loss": "td_error_loss_fn",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "target_every_steps": "target_update_interval target_network_update_freq",
    "target_tau": "tau",
    "alpha": "prioritized_replay_alpha",
    "beta": "prioritized_replay_beta",
    "kl_coef": "kl_coeff",
    "eval_episodes": "n_eval_episodes evaluation_num_episodes evaluation_duration",
    "eval_greedy": "deterministic",
    "keep_checkpoints": "keep_checkpoints_num num_to_keep",
    "steps": "total_timesteps timesteps_total",
    "compile": "torch_compile_learner",
    "learners": "num_learners num_learner_workers",
    "out": "tensorboard_log tb_log_name storage_path local_dir",
    "env_kwargs": "env_config",
    "encoder": "features_extractor_class features_extractor_kwargs",
    "model": "custom_model custom_model_config rl_module_spec",
    "callback": "callbacks callbacks_class on_train_result",
    "progress": "progress_bar verbose",
    "frame_size": "screen_size",
    "frame_stack": "n_stack",
    "life_loss": "terminal_on_life_loss",
    "sticky_actions": "repeat_action_probability action_repeat_probability",
}

WHOLE_ROLLOUT = "a whole rollout has num_envs * rollout_length rows, and a minibatch minibatch_size"
BATCH_SIZES = "batch_size train_batch_size train_batch_size_per_learner"
NETWORK = "hidden_sizes, conv_layers, activation and recurrent shape the built-in network"
EPSILON = "give epsilon a schedule, as in epsilon=[(0, 1.0), (10_000, 0.05)]"

# Names whose meaning depends on the algorithm, or is not quite that of any setting here:
# (names, a setting that the config must have for this to apply, what to say). The first that fits.
NOTES = [
    ("n_steps", "n_step", "the nearest is 'n_step', the rewards in a target"),
    ("n_steps", "rollout_length", "the nearest is 'rollout_length'"),
    (BATCH_SIZES, "capacity", "the nearest is 'minibatch_size'"),
    (BATCH_SIZES, "actors", "the nearest is 'minibatch_size'"),
    (f"{BATCH_SIZES} num_minibatches", "epochs", WHOLE_ROLLOUT),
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
        "target_every_steps target_update_interval target_network_update_freq "
        "target_update_frequency",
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
    ("use_kl_loss", "kl_coef", "setting target_kl turns the KL penalty on"),
    (
        "kl_target kl_coeff kl_coef use_kl_loss",
        "value_clip",
        "PPO has no KL penalty; target_kl stops early",
    ),
    ("use_gae", "lam", "lam=1 gives plain discounted returns"),
    ("grad_clip_by", "max_grad_norm", "max_grad_norm always clips by the global norm"),
    ("optimizer optimizer_class optimizer_kwargs", "adam_eps", "it is Adam, with lr and adam_eps"),
    ("broadcast_interval", "max_lag", "actors get new weights every iteration, max_lag late"),
    ("policy policy_kwargs model_config model_config_dict", "hidden_sizes", NETWORK),
    ("conv_filters", "conv_layers", "conv_layers takes (channels, kernel, stride), and never pads"),
    (
        "replay_buffer_config replay_buffer_class replay_buffer_kwargs",
        "capacity",
        "capacity, prioritized, alpha and beta set up the replay buffer",
    ),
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
        "log_interval min_sample_timesteps_per_iteration",
        "log_every_steps",
        "log_every_steps counts env steps over all envs",
    ),
    (
        "evaluation_config",
        "eval_env_kwargs",
        "eval_env and eval_env_kwargs give evaluations an env of their own",
    ),
    (
        "evaluation_num_env_runners evaluation_num_workers",
        "env_workers",
        "evaluations use as many env_workers as training does",
    ),
    (
        "num_gpus num_gpus_per_learner",
        "device",
        "device cuda gives each of the learners a GPU of its own",
    ),
    (
        "reset_num_timesteps",
        "resume",
        "resume continues a run's count of steps, and start_from begins a new one",
    ),
    (
        "mode difficulty obs_type continuous frameskip frame_skip",
        "frame_stack",
        "an id's games always have the standard preprocessing: for any other, pass a function "
        "that builds the env, with gymnasium.wrappers.AtariPreprocessing",
    ),
]

# A slip of the fingers is at least this similar to the word that was meant.
MISSPELLING = 0.85


def unknown_setting(
    name: str, owner: str, names: Collection[str], elsewhere: Collection[str] = (), place: str = ""
) -> str:
    """`owner` takes `names`, and those that are `elsewhere` have to be given to `place`."""
    unknown = f"{owner} has no setting {name!r}"
    if name in elsewhere:
        return f"{unknown}; give it to {place}"
    for ours, advice in _advice(name, [*names, *elsewhere]):
        return f"{unknown}; {advice}" + ("" if ours in names else f" (give that to {place})")
    return f"{unknown}, and none that is known to mean the same"


def _advice(name: str, known: list[str]) -> Iterator[tuple[str, str]]:
    """Our setting and what to say of it, best first."""
    for ours in known:
        if name in OTHER_NAMES.get(ours, "").split():
            yield ours, f"the nearest is {ours!r}"
    for theirs, ours, note in NOTES:
        if name in theirs.split() and ours in known:
            yield ours, note
    real_names = [*OTHER_NAMES, *OTHER_NAMES.values(), *(f"{a} {b}" for a, b, _ in NOTES)]
    if name not in " ".join(real_names).split():  # another algorithm's setting is no misspelling
        for ours in difflib.get_close_matches(name, known, n=1, cutoff=MISSPELLING):
            yield ours, f"the nearest is {ours!r}"

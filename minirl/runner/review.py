"""Before a run starts: refuse what cannot work, and warn of what may not be what was meant."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from minirl.core.spaces import Leaf
from minirl.core.user_modules import UserEncoder
from minirl.errors import SettingsError, say, warn
from minirl.models.dry_run import dry_run
from minirl.models.whole import UserModel
from minirl.runner.changes import EXTENT, describe, differences, refusals
from minirl.runner.job import Job
from minirl.runner.seeding import seeded
from minirl.store import checkpoint
from minirl.store.kept import pick
from minirl.system.memory import PROCESS_BYTES, require_memory

BUILT_IN_NETWORK = (
    *("hidden_sizes", "conv_layers", "activation"),
    *("recurrent_cell", "recurrent_size", "shared_torso"),
)
USUAL_CHANNELS = 4  # or fewer: grey, colour, or a stack of frames


def review(job: Job) -> Job:
    """-> the job, with the settings that follow from the user's model."""
    if problems := list(_problems(job)):
        raise SettingsError(*problems)
    processes = job.options.learners * (1 + job.config.env_workers) - 1
    require_memory(processes * PROCESS_BYTES, "the processes", "lower learners or env_workers")
    job = _try_own_module(job)
    for doubt in _doubts(job):
        warn(doubt)
    _review_resume(job)
    return job


def _problems(job: Job) -> Iterator[str]:
    config, source, evaluated = job.config, job.source, job.eval_source
    if config.env_workers and not source.can_use_workers:
        yield f"env_workers has no effect on {source.name}, which is a vector env already"
    if source.vector_size and config.num_envs not in (source.vector_size, type(config).num_envs):
        yield f"num_envs is {config.num_envs}, but {source.name} has {source.vector_size}"
    if source.is_instance and (
        job.options.learners > 1 or (config.eval_every_steps and not evaluated)
    ):
        yield str(source.shared_instance_error("learners or eval_every_steps"))
    if config.channel_axis and not any(leaf.has_channels for leaf in source.spec.leaves):
        yield "channel_axis has no effect without images that have channels"
    if evaluated:
        if not config.eval_every_steps:
            yield "eval_env and eval_env_kwargs have no effect without eval_every_steps: set it"
        if evaluated.is_instance:
            yield "eval_env must be an id or a function that builds the env, not a built one"
        if misfits := evaluated.misfits(source.spec):
            yield f"the evaluation's env does not fit {source.name}: {'; '.join(misfits)}"
    if config.keep_checkpoints and job.options.out is None:
        yield "keep_checkpoints has no effect without out: set that too"
    if job.model is not None:
        if job.encoder is not None:
            yield "model is the whole network, so encoder has no effect: give one of them"
        for field in dataclasses.fields(config):
            if field.name in BUILT_IN_NETWORK and getattr(config, field.name) != field.default:
                yield f"{field.name} shapes the built-in network, and has no effect on your model"


def _try_own_module(job: Job) -> Job:
    config, spec = job.config, job.source.spec
    learns_q_values = hasattr(config, "dueling")
    with seeded(0):
        if job.encoder is not None:
            dry_run(UserEncoder(spec, job.encoder), scores_actions=not learns_q_values)
        if job.model is None:
            return job
        model = UserModel(spec, job.model, learns_q_values)
        dry_run(model, scores_actions=not learns_q_values)

    changes: dict[str, Any] = {}
    if config.recurrent and not model.state_size:
        raise SettingsError(
            "recurrent is set, but the model has no memory: give it initial_state(n), or leave "
            "recurrent out"
        )
    if model.state_size and not config.recurrent:
        say("the model has a memory, so recurrent is set")
        changes["recurrent"] = True
    if getattr(config, "dueling", False):
        say("the model gives the Q-values itself, so dueling is switched off")
        changes["dueling"] = False
    return dataclasses.replace(job, config=dataclasses.replace(config, **changes))


def _doubts(job: Job) -> Iterator[str]:
    config, options = job.config, job.options
    yield from _short_sequences(config)
    for leaf in job.source.spec.leaves:
        if leaf.has_channels and not job.source.spec.channel_axis and not _is_plain_image(leaf):
            channels, height, width = leaf.shape
            yield (
                f"{leaf.name} has shape {leaf.env_shape}, and is read as {channels} channels of "
                f"{height}x{width}. That is a guess: set channel_axis to first or last"
            )
        is_scaled = leaf.is_pixels or config.normalize_observations or job.own_module is not None
        if leaf.is_image and not is_scaled and np.all(getattr(leaf.space, "high", 0) == 255):
            yield (
                f"{leaf.name} reaches 255, but only uint8 pixels are scaled to 1: give its space "
                "that dtype, or set normalize_observations"
            )
    if (config.eval_every_steps or 0) > options.steps:
        yield f"eval_every_steps is more than the run's {options.steps:,} steps: lower it"
    if options.out is None and config.checkpoint_every_steps != type(config).checkpoint_every_steps:
        yield "checkpoint_every_steps has no effect without out: set that too"


def _short_sequences(config: Any) -> Iterator[str]:
    """PPO cuts a rollout into equal sequences, and a prime length allows none but single rows."""
    if not config.recurrent or not hasattr(config, "unroll_length") or config.sequence_length:
        return
    fitting = min(config.rollout_length, config.minibatch_size)
    if config.unroll_length < fitting / 2:
        yield (
            f"the memory learns from sequences of only {config.unroll_length} row(s), since their "
            f"length must divide rollout_length ({config.rollout_length}) and fit minibatch_size "
            f"({config.minibatch_size}). Set rollout_length to a multiple of {fitting}, or raise "
            f"minibatch_size to {config.rollout_length}"
        )


def _is_plain_image(leaf: Leaf) -> bool:
    """Whether its shape leaves no doubt: a square picture, or one with a few channels."""
    channels, middle, side = leaf.env_shape[-3:][:: -1 if leaf.channels_last else 1]
    if middle in (channels, side):
        return middle != channels
    return channels <= USUAL_CHANNELS < side


def _review_resume(job: Job) -> None:
    """Only the first learner's machine needs to have the checkpoint."""
    if not (job.options.resume and checkpoint.locate(str(job.options.out)).is_file()):
        return
    path = pick(str(job.options.out), job.options.checkpoint)
    with checkpoint.interpreting(path):
        saved = checkpoint.read(path).get("training")
        if not saved or saved["config_class"] != type(job.config).__name__:
            return  # which is refused when the run is restored
        changes = differences(saved["settings"], job.settings())
        is_finished = saved["steps"] >= job.options.steps
    if problems := list(refusals(changes)):
        raise SettingsError(*problems)
    extent = {name: changes.pop(name) for name in EXTENT if name in changes}
    if is_finished:
        if changes:
            warn(f"the run has no steps left, so this is not changed: {describe(changes)}")
        return
    if extent:
        say(f"changing {describe(extent)}")
    if changes:
        warn(
            f"this resume changes the saved settings: {describe(changes)}. To keep them, use "
            "minirl.resume(out), or --resume without those flags"
        )

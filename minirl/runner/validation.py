"""Before a run starts: refuse what cannot work, and warn of what may not be what was meant."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from minirl.atari import READY_MADE
from minirl.core.batch import Inputs, row_dtype
from minirl.core.encoders import Preprocessor
from minirl.core.other_names import NETWORK
from minirl.core.spaces import Leaf, Spec
from minirl.core.user_modules import UserEncoder
from minirl.errors import SettingsError, say, warn
from minirl.models.dry_run import dry_run, is_in_unit_range
from minirl.models.whole import UserModel
from minirl.runner.changes import announce
from minirl.runner.job import Job
from minirl.runner.seeding import seeded
from minirl.runner.source import EnvSource
from minirl.system.memory import PROCESS_BYTES, require_memory

BUILT_IN_NETWORK = (
    *("hidden_sizes", "conv_layers", "activation"),
    *("recurrent_cell", "recurrent_size", "shared_torso"),
)
USUAL_CHANNELS = 4  # or fewer: grey, colour, or a stack of frames
SHORT_SEQUENCE = 8  # rows; fewer teach a memory little


def validate(job: Job) -> Job:
    """-> the job, with the settings that follow from the user's model."""
    is_new = job.earlier is None  # or else the earlier weights leave nothing in doubt
    if problems := [*_problems(job), *(_ambiguities(job) if is_new else ())]:
        raise SettingsError(*problems)
    processes = job.options.learners * (1 + job.config.env_workers) - 1
    require_memory(processes * PROCESS_BYTES, "the processes", "lower learners or env_workers")
    job = _try_own_module(job, is_new)
    for message in _warnings(job):
        warn(message)
    if job.resumed:
        announce(job.changes, has_steps_left=job.resumed["steps"] < job.options.steps)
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
    if not job.options.resume and any(x and x.is_atari_vector for x in (source, evaluated)):
        yield READY_MADE
    if evaluated:
        if not config.eval_every_steps:
            yield "eval_env and eval_env_kwargs have no effect without eval_every_steps: set it"
        if evaluated.is_instance:
            yield "eval_env must be an id or a function that builds the env, not a built one"
        if mismatches := evaluated.mismatches(source.spec):
            yield f"the evaluation's env does not fit {source.name}: {'; '.join(mismatches)}"
    if config.keep_checkpoints and job.options.out is None:
        yield "keep_checkpoints has no effect without out: set that too"
    if isinstance(job.model, Mapping):  # as in RLlib
        yield f"model is your own nn.Module, and no table of settings: {NETWORK}"
    elif job.model is not None:
        if job.encoder is not None:
            yield "model is the whole network, so encoder has no effect: give one of them"
        for field in dataclasses.fields(config):
            if field.name in BUILT_IN_NETWORK and getattr(config, field.name) != field.default:
                yield f"{field.name} shapes the built-in network, and has no effect on your model"


def _ambiguities(job: Job) -> Iterator[str]:
    config: Any = job.config
    for leaf in job.source.spec.leaves:
        if leaf.has_channels and not job.source.spec.channel_axis and not _is_plain_image(leaf):
            yield (
                f"{leaf.name} has shape {leaf.env_shape}, so its channels may come first or last: "
                "set channel_axis to first or last"
            )
    # A copy of ppo.py may take only lengths that divide the rollout.
    if config.recurrent and hasattr(config, "unroll_length") and not config.sequence_length:
        fitting = min(config.rollout_length, config.minibatch_size)
        if config.unroll_length < min(fitting / 2, SHORT_SEQUENCE):
            yield (
                f"the memory would learn from sequences of only {config.unroll_length} row(s): set "
                f"rollout_length to a multiple of {fitting}, or set sequence_length"
            )


def _try_own_module(job: Job, is_new: bool) -> Job:
    config, spec = job.config, job.source.spec
    with seeded(0):
        if job.model is not None:
            own: UserModel | UserEncoder = UserModel(spec, job.model, hasattr(config, "dueling"))
        elif job.encoder is not None:
            own = UserEncoder(spec, job.encoder)
        else:
            return job
        outputs = dry_run(own, partial(_first_observations, job.source))
    if own.switched_off:
        say(
            f"{' and '.join(own.switched_off)} will stay in eval mode, so that the loss sees the "
            "outputs that chose the actions: nothing is dropped, and no statistics are gathered"
        )
    if not isinstance(own, UserModel):
        return job
    if is_new and "mean" in outputs:
        reach = _action_reach(spec, outputs["mean"], outputs["log_std"])
        for source in filter(None, (job.source, job.eval_source)):
            source.spec = dataclasses.replace(source.spec, action_reach=reach)

    changes: dict[str, Any] = {}
    if config.recurrent and not own.state_size:
        raise SettingsError(
            "recurrent is set, but the model has no memory: give it initial_state(n), or leave "
            "recurrent out"
        )
    if own.state_size and not config.recurrent:
        say("the model has a memory, so recurrent is set")
        changes["recurrent"] = True
    if getattr(config, "dueling", False):
        say("the model gives the Q-values itself, so dueling is switched off")
        changes["dueling"] = False
    return dataclasses.replace(job, config=dataclasses.replace(config, **changes))


def _action_reach(spec: Spec, mean: torch.Tensor, log_std: torch.Tensor) -> int | None:
    """A model acts in the env's own units, unless it was plainly written for -1 to 1."""
    if not is_in_unit_range(mean, log_std, *dataclasses.replace(spec, action_reach=1).action_units):
        return None
    say(f"the model's Gaussian is far from {spec.action_space}: -1 and 1 will be its bounds")
    return 1


def _first_observations(source: EnvSource) -> list[torch.Tensor]:
    """Of a few episodes, as a module gets them: [N, ...] for each leaf."""
    with closing(source.open(1)) as envs:
        rows = np.zeros((16, envs.columns), row_dtype(source.spec))
        for seed, row in enumerate(rows):
            envs.reset(row, seed * envs.copies)
    inputs = Inputs.from_rows(rows[rows["valid"]][None], torch.device("cpu"))
    return Preprocessor(source.spec, normalize=False).forward(inputs.obs)


def _warnings(job: Job) -> Iterator[str]:
    config, options = job.config, job.options
    if (config.eval_every_steps or 0) > options.steps:
        yield f"eval_every_steps is more than the run's {options.steps:,} steps: lower it"
    if options.out is None and config.checkpoint_every_steps != type(config).checkpoint_every_steps:
        yield "checkpoint_every_steps has no effect without out: set that too"


def _is_plain_image(leaf: Leaf) -> bool:
    """Whether its shape leaves no doubt: a square picture, or one with a few channels."""
    channels, middle, side = leaf.env_shape[-3:][:: -1 if leaf.channels_last else 1]
    if middle in (channels, side):
        return middle != channels
    return channels == 1 or channels <= USUAL_CHANNELS < side

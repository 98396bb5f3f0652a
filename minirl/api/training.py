"""`minirl.train`: check the request, start the learners, and hand back the policy."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, cast

import torch

from minirl.api.policy import Policy
from minirl.appo import APPO
from minirl.core.config import Config
from minirl.core.encoders import Encoder, is_large_image
from minirl.core.learners import Learners
from minirl.core.networks import Network
from minirl.core.other_names import TRAIN_ARGUMENTS, unknown_setting
from minirl.core.spaces import Spec
from minirl.dqn import DQN
from minirl.errors import Interrupted, SettingsError, say
from minirl.models.whole import Model
from minirl.ppo import PPO
from minirl.runner.changes import require_agreement
from minirl.runner.devices import choose_devices, join_torchrun, torchrun_size
from minirl.runner.display import in_notebook
from minirl.runner.earlier import Earlier
from minirl.runner.job import Job, Options
from minirl.runner.launching import supervise
from minirl.runner.run import Run
from minirl.runner.seeding import PROBE_STREAM, env_seed, seeded
from minirl.runner.source import EnvLike, EnvSource
from minirl.runner.validation import validate
from minirl.store.checkpoint import pack_network, rebuild_network
from minirl.store.folder import RunFolder
from minirl.store.runfiles import bare_name, restore_kwargs, store_kwargs
from minirl.system.paths import require_writable, user_path
from minirl.system.signals import noting_signals
from minirl.system.usercode import import_module, reference_to
from minirl.system.watchdog import WATCHDOG

ALGORITHMS: dict[str, type[Config]] = {"ppo": PPO, "appo": APPO, "dqn": DQN}
Loop = Callable[[Any, Run], None]
P = ParamSpec("P")


def _explaining_unknown_arguments(train: Callable[P, Policy]) -> Callable[P, Policy]:
    """Python's own error would not say what the argument is called here, or where it belongs."""

    @wraps(train)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Policy:
        if unknown := [name for name in kwargs if name not in ("config", *TRAIN_ARGUMENTS)]:
            config = args[0] if args else kwargs.get("config")
            settings = [x.name for x in fields(config if isinstance(config, Config) else Config)]
            known = TRAIN_ARGUMENTS, settings, "the config"
            raise SettingsError(*(unknown_setting(name, "train", *known) for name in unknown))
        return train(*args, **kwargs)

    return checked


@_explaining_unknown_arguments
def train(
    config: Config,
    env: EnvLike,
    steps: int,
    *,
    seed: int = 0,
    learners: int = 1,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    encoder: Encoder | None = None,
    callback: Callable[[Run], object] | None = None,
    progress: bool = True,
    model: Model | None = None,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    checkpoint: int | str | None = None,
    start_from: str | os.PathLike[str] | Policy | None = None,
    auto_resume: bool = False,
) -> Policy:
    """Train until `steps` env steps have been taken, and return the policy, on the CPU.

    `config` is a `PPO`, `APPO` or `DQN`, or the config class of your own copy of their files.
    `env` is an id, "module:factory", "file.py:factory", a factory or a vector env, and
    `env_kwargs` are passed to it. `callback(run)` is called on every learner after each iteration.
    Ctrl-C and SIGTERM finish the iteration, save, and raise `Interrupted`.

    `model` is your whole network, and `encoder` only its first part. Evaluations play `eval_env`
    with `eval_env_kwargs`; given alone, those go on top of `env_kwargs`. `start_from` is a policy,
    or the path of one, whose weights a new run starts with. `resume` continues from the last
    `checkpoint` or the one named, with the saved value of each setting that `config` leaves out.
    `auto_resume` resumes if `out` holds a run, and otherwise starts one.
    """
    loop = find_loop(config)
    options = Options(
        steps=steps,
        seed=seed,
        learners=learners,
        device=device,
        out=None if out is None else os.fspath(out and user_path(out)),
        resume=resume,
        auto_resume=auto_resume,
        overwrite=overwrite,
        progress=progress,
        checkpoint=None if checkpoint is None else str(checkpoint),
    )
    with ExitStack() as cleanup:
        group, options = _join_group(options, config.timeout_seconds, cleanup)
        cleanup.enter_context(WATCHDOG.watching(config.timeout_seconds))
        start_name, earlier = _read_start(start_from, options.resume)
        if options.resume:
            earlier = _read_resumed(config, options, group, cleanup)
            config, saved = earlier.fill_in(config), earlier.training["settings"]
            if env_kwargs is None and bare_name(reference_to(env)) == bare_name(saved["env"]):
                env_kwargs = restore_kwargs(saved["env_kwargs"], {})
        env_kwargs, trained = env_kwargs or {}, earlier.spec if earlier else None
        source = _open_source(env, env_kwargs, options.seed, trained if options.resume else None)
        source.read_with(config.channel_axis, config.info_keys, trained)
        given = config, options, source, env_kwargs, encoder, callback, model, earlier, start_name
        job = Job(_algorithm_name(type(config).__module__), *given, in_notebook())
        if eval_env is not None or eval_env_kwargs:
            job = _with_eval_env(job, env, eval_env, eval_env_kwargs or {})
        job = validate(job)
        if not options.resume:  # only now, so that a run that is refused leaves no folder
            _lock(options, group, cleanup)

        caught = cleanup.enter_context(noting_signals())
        if group is None:
            kind, packed, is_saved = supervise(partial(_learn, loop), job, caught)
        else:
            require_agreement(job.settings() | {"has_out": bool(out)}, group)
            kind, packed, is_saved = _learn(loop, job, group, caught)
    policy = Policy(rebuild_network(kind, packed, job.own_module, Path("the trained policy")))
    if caught.value:
        raise Interrupted(caught.value, policy, options.out, is_saved)
    return policy


def _join_group(
    options: Options, timeout: float, cleanup: ExitStack
) -> tuple[Learners | None, Options]:
    """-> this process's group, unless it has to start the learners, and whether to resume."""
    folder = None if options.out is None else RunFolder(Path(options.out))
    resume = options.resume or bool(options.auto_resume and folder and folder.checkpoint.exists())
    if (size := torchrun_size()) is not None:
        if options.learners not in (1, size):
            raise SettingsError(
                f"learners is {options.learners}, but torchrun started {size} processes"
            )
        group = cleanup.enter_context(join_torchrun(options.device, timeout))
        return group, replace(options, resume=group.broadcast(resume))
    device = choose_devices(options.device, options.learners)[0]
    if folder:
        folder.check(resume, options.overwrite)
        require_writable(folder.path, is_folder=True)
    return Learners(device) if options.learners == 1 else None, replace(options, resume=resume)


def _lock(options: Options, group: Learners | None, cleanup: ExitStack) -> RunFolder | None:
    """-> the run's folder, on the one machine that needs to have it."""
    if options.out is None or (group and group.rank):
        return None
    folder = RunFolder(Path(options.out))
    cleanup.enter_context(folder.locked(options.resume, options.overwrite))
    return folder


def _read_resumed(
    config: Config, options: Options, group: Learners | None, cleanup: ExitStack
) -> Earlier:
    folder = _lock(options, group, cleanup)  # first, or another trainer could outdate the file
    earlier = folder and Earlier.to_resume(folder, options.checkpoint, config)
    return cast(Earlier, group.broadcast(earlier) if group else earlier)


def _open_source(
    env: EnvLike, kwargs: Mapping[str, Any], seed: int, like: Spec | None
) -> EnvSource:
    """An Atari game is played as in the run that it is `like`."""
    seed = env_seed(seed, 0, PROBE_STREAM)
    with seeded(seed):
        if like is None or like.atari is None:
            return EnvSource(env, kwargs, seed)
        return EnvSource(env, kwargs, seed, like.atari, plays_the_id=like.plays_the_id)


def find_loop(config: Config) -> Loop:
    """The function `learn` in the file that defines the config's class, or a class above it."""
    for kind in type(config).__mro__ if isinstance(config, Config) else ():
        loop: Loop | None = getattr(sys.modules.get(kind.__module__), "learn", None)
        if loop is not None and loop.__module__ == kind.__module__:
            return loop
    raise SettingsError(
        "config must be minirl.PPO(), minirl.APPO(), minirl.DQN(), or a config from a file of "
        f"your own that defines learn(config, run), not {config!r}"
    )


def find_config_class(algorithm: str) -> type[Config]:
    """From "ppo", "appo", "dqn" or the path of a copy of one of their files."""
    if algorithm.lower() in ALGORITHMS:
        return ALGORITHMS[algorithm.lower()]
    if not algorithm.endswith(".py"):
        raise SettingsError(
            f"the algorithm must be ppo, appo, dqn or a .py file, not {algorithm!r}"
        )
    return config_class_in(import_module(algorithm))


def config_class_in(module: ModuleType) -> type[Config]:
    """The config class that an algorithm file defines."""
    classes = [item for item in vars(module).values() if isinstance(item, type)]
    own = {c for c in classes if issubclass(c, Config) and c.__module__ == module.__name__}
    if len(own) != 1:
        raise SettingsError(
            f"{module.__file__} must define one config class, as minirl/ppo.py does with PPO, "
            f"and it defines {len(own)}. If it is a script from `minirl copy`, run it with python"
        )
    return own.pop()


def _algorithm_name(module_name: str) -> str:
    """What `minirl train` would be given for the algorithm in this module."""
    if module_name in (f"minirl.{name}" for name in ALGORITHMS):
        return module_name.removeprefix("minirl.")
    return getattr(sys.modules[module_name], "__file__", None) or f"{module_name}.py"


def _with_eval_env(
    job: Job, trained: EnvLike, evaluated: EnvLike | None, kwargs: Mapping[str, Any]
) -> Job:
    settings: dict[str, Any] = {"eval_env_kwargs": store_kwargs(kwargs)} if kwargs else {}
    if evaluated is None:
        evaluated, kwargs = trained, {**job.env_kwargs, **kwargs}
    else:
        settings["eval_env"] = reference_to(evaluated)
    spec = job.source.spec
    source = _open_source(evaluated, kwargs, job.options.seed, spec)
    source.read_with(spec.channel_axis, spec.info_keys, spec)
    return replace(job, eval_source=source, eval_settings=settings)


def _read_start(policy: object, resumed: bool) -> tuple[str | None, Earlier | None]:
    """It is read now, since `overwrite` may replace it. A resumed run keeps only its name."""
    if policy is None:
        return None, None
    if isinstance(policy, Policy):
        return "a Policy", None if resumed else Earlier.to_start_from(policy.network)
    if not isinstance(policy, str | os.PathLike):
        raise SettingsError(f"start_from must be a Policy or the path of one, not {policy!r}")
    return os.fspath(policy), None if resumed else Earlier.to_start_from(policy)


def _learn(
    loop: Loop, job: Job, learners: Learners, caught: Any
) -> tuple[type[Network], Any, bool]:
    """One learner's whole run. -> its network's class and weights, and whether they are saved.

    The caller's thread count and generators are left as they were.
    """
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(job.config.threads or _choose_threads(job, learners))
        if learners.device.type == "cuda":
            cleanup.enter_context(torch.cuda.device(learners.device))
        cleanup.enter_context(seeded(job.options.seed))
        run = Run(job, learners, cleanup, interrupted=lambda: bool(caught.value))
        try:
            loop(job.config, run)
        except Exception as error:
            # A terminal's Ctrl-C reaches the env's simulator too. One learner can save regardless.
            if not (caught.value and learners.size == 1 and run.storage.has_begun):
                raise
            say(f"after the signal, the run failed with {error!r}")
            run.storage.save()
        return type(run.network), pack_network(run.storage.network), run.storage.has_begun


def _choose_threads(job: Job, learners: Learners) -> int:
    """Small networks only lose by threads, and badly so when another process takes a core."""
    if not any(map(is_large_image, job.source.spec.leaves)):
        return 1
    helpers = getattr(job.config, "actors", 0) + job.config.env_workers
    return max(1, torch.get_num_threads() // learners.local_size - helpers)

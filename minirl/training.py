"""`minirl.train`: check the request, start the learners, and hand back the policy."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from minirl.core.config import Config
from minirl.core.encoders import Encoder, is_large_image
from minirl.core.learners import Learners
from minirl.core.networks import Network
from minirl.errors import Interrupted, SettingsError
from minirl.policy import Policy
from minirl.runner.devices import choose_devices, join_torchrun, torchrun_size
from minirl.runner.job import Job, Options
from minirl.runner.launching import supervise
from minirl.runner.run import Run
from minirl.runner.seeding import PROBE_STREAM, env_seed, seeded
from minirl.runner.source import EnvLike, EnvSource
from minirl.store.checkpoint import pack_network, rebuild_network
from minirl.store.folder import RunFolder
from minirl.system.memory import PROCESS_BYTES, require_memory
from minirl.system.processes import CONTEXT, handling_stop_signals
from minirl.system.usercode import import_module

ALGORITHMS = ("ppo", "appo", "dqn")
Loop = Callable[[Any, Run], None]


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
) -> Policy:
    """Train until `steps` env steps have been taken, and return the policy, on the CPU.

    `config` is a `PPO`, `APPO` or `DQN`, or the config class of your own copy of their files.
    `env` is an id, "module:factory", "file.py:factory", a factory or a vector env, and
    `env_kwargs` are passed to it. `callback(run)` is called on every learner after each iteration.
    Ctrl-C and SIGTERM finish the iteration, save, and raise `Interrupted`.
    """
    loop = find_loop(config)
    options = Options(
        steps=steps,
        seed=seed,
        learners=learners,
        device=device,
        out=None if out is None else os.fspath(out),
        resume=resume,
        overwrite=overwrite,
        progress=progress,
    )
    group_size = torchrun_size()
    if group_size is None:
        local_device = choose_devices(device, options.learners)[0]
        if options.out is not None:
            RunFolder(Path(options.out)).check(resume, overwrite)
    elif options.learners not in (1, group_size):
        raise SettingsError(f"learners is {learners}, but torchrun started {group_size} processes")
    probe_seed = env_seed(options.seed, 0, PROBE_STREAM)
    with seeded(probe_seed):
        source = EnvSource(env, env_kwargs or {}, probe_seed)
    job = Job(
        _algorithm_name(type(config).__module__),
        config,
        options,
        source,
        env_kwargs or {},
        encoder,
        callback,
    )
    _check_together(job)

    with _noting_signals() as caught:
        if group_size is not None:
            with join_torchrun(device, config.timeout_seconds) as group:
                kind, packed = _learn(loop, job, group, caught)
        elif options.learners > 1:
            kind, packed = supervise(partial(_learn, loop), job, caught)
        else:
            kind, packed = _learn(loop, job, Learners(local_device), caught)
    policy = Policy(rebuild_network(kind, packed, encoder, Path("the trained policy")))
    if caught.value:
        raise Interrupted(caught.value, policy, options.out)
    return policy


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
        return config_class_in(import_module(f"minirl.{algorithm.lower()}"))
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
            f"and it defines {len(own)}"
        )
    return own.pop()


def _algorithm_name(module_name: str) -> str:
    """What `minirl train` would be given for the algorithm in this module."""
    if module_name in (f"minirl.{name}" for name in ALGORITHMS):
        return module_name.removeprefix("minirl.")
    return getattr(sys.modules[module_name], "__file__", None) or f"{module_name}.py"


def _check_together(job: Job) -> None:
    """What can be judged only once the env is known."""
    config, source, learners, problems = job.config, job.source, job.options.learners, []
    if config.env_workers and (source.vector_size or source.spec.atari):
        problems.append(
            f"env_workers has no effect on {source.name}, which is a vector env already"
        )
    if source.vector_size and config.num_envs not in (source.vector_size, type(config).num_envs):
        problems.append(
            f"num_envs is {config.num_envs}, but {source.name} has {source.vector_size}"
        )
    if source.is_instance and (learners > 1 or config.eval_every_steps):
        problems.append(str(source.shared_instance_error("learners or eval_every_steps")))
    if problems:
        raise SettingsError(*problems)
    processes = learners * (1 + config.env_workers) - 1
    require_memory(processes * PROCESS_BYTES, "the processes", "lower learners or env_workers")


@contextmanager
def _noting_signals() -> Iterator[Any]:
    """Yields a shared number that Ctrl-C or SIGTERM sets. A second Ctrl-C stops at once."""
    caught = CONTEXT.RawValue(ctypes.c_int, 0)

    def note(number: int, frame: object) -> None:
        if caught.value and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.value = number

    with handling_stop_signals(note):
        yield caught


def _learn(loop: Loop, job: Job, learners: Learners, caught: Any) -> tuple[type[Network], Any]:
    """One learner's whole run. The caller's thread count and generators are left as they were."""
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(job.config.threads or _choose_threads(job, learners))
        if learners.device.type == "cuda":
            cleanup.enter_context(torch.cuda.device(learners.device))
        cleanup.enter_context(seeded(job.options.seed))
        run = Run(job, learners, cleanup, interrupted=lambda: bool(caught.value))
        loop(job.config, run)
        return type(run.network), pack_network(run.network)


def _choose_threads(job: Job, learners: Learners) -> int:
    """Small networks only lose by threads, and badly so when another process takes a core."""
    if not any(map(is_large_image, job.source.spec.leaves)):
        return 1
    helpers = getattr(job.config, "actors", 0) + job.config.env_workers
    return max(1, torch.get_num_threads() // learners.local_size - helpers)

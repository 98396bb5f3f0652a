"""`minirl.train`: check the request, start the learners, and hand back the policy."""

import ctypes
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from minirl.core.checkpoint import pack_network, unpack_network
from minirl.core.config import Config
from minirl.core.encoders import Encoder, is_large_image
from minirl.core.folder import RunFolder
from minirl.core.job import Job, Options
from minirl.core.learners import Learners, choose_devices, join_local, join_torchrun, torchrun_size
from minirl.core.memory import PROCESS_BYTES, require_memory
from minirl.core.processes import CONTEXT, Child, Parent, close_all, handling_stop_signals
from minirl.core.run import Run
from minirl.core.seeding import PROBE_STREAM, env_seed, seeded
from minirl.envs.source import EnvLike, EnvSource
from minirl.errors import Interrupted, LearnerLostError, SettingsError
from minirl.policy import Policy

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
    job = Job(config, options, source, env_kwargs or {}, encoder, callback)
    _check_together(job)

    with _noting_signals() as caught:
        if group_size is not None:
            with join_torchrun(device, config.timeout_seconds) as group:
                packed = _learn(loop, job, group, caught)
        elif options.learners > 1:
            packed = _supervise(loop, job, caught)
        else:
            packed = _learn(loop, job, Learners(local_device), caught)
    policy = Policy(unpack_network(packed, encoder, Path("the trained policy")))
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
        f"config must be minirl.PPO(), minirl.APPO(), minirl.DQN(), or a config from a file of your "
        f"own that defines learn(config, run), not {config!r}"
    )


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


def _learn(loop: Loop, job: Job, learners: Learners, caught: Any) -> dict[str, Any]:
    """One learner's whole run. The caller's thread count and generators are left as they were."""
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(job.config.threads or _choose_threads(job, learners))
        if learners.device.type == "cuda":
            cleanup.enter_context(torch.cuda.device(learners.device))
        cleanup.enter_context(seeded(job.options.seed))
        run = Run(job, learners, cleanup, interrupted=lambda: bool(caught.value))
        loop(job.config, run)
        return pack_network(run.network)


def _choose_threads(job: Job, learners: Learners) -> int:
    """Small networks only lose by threads, and badly so when another process takes a core."""
    if not any(map(is_large_image, job.source.spec.leaves)):
        return 1
    helpers = getattr(job.config, "actors", 0) + job.config.env_workers
    return max(1, torch.get_num_threads() // learners.local_size - helpers)


def _supervise(loop: Loop, job: Job, caught: Any) -> dict[str, Any]:
    """Run each learner in a process of its own, and end them all as soon as one fails."""
    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="minirl-") as folder:
        try:
            for rank in range(job.options.learners):
                work = partial(_learn_in_child, loop, job, os.path.join(folder, "store"), rank)
                children.append(Child(f"learner {rank}", work, caught))
            return _await_results(children)
        finally:
            close_all(children)


def _learn_in_child(
    loop: Loop, job: Job, store: str, rank: int, parent: Parent, caught: Any
) -> None:
    options, timeout = job.options, job.config.timeout_seconds
    with join_local(store, rank, options.learners, options.device, timeout) as learners:
        packed = _learn(loop, job, learners, caught)
    parent.send(packed if rank == 0 else None)


def _await_results(children: list[Child]) -> dict[str, Any]:
    results: dict[Child, Any] = {}
    lost: list[LearnerLostError] = []
    deadline = None
    while waiting := [child for child in children if child not in results]:
        handles = [h for child in waiting for h in (child.connection, child.process.sentinel)]
        ready = wait(handles, None if deadline is None else max(0, deadline - time.monotonic()))
        if not ready:
            silent = ", ".join(child.name for child in waiting)
            raise LearnerLostError(f"{silent} stalled for longer than timeout_seconds")
        for child in waiting:
            if child.connection in ready or child.process.sentinel in ready:
                try:
                    results[child] = child.receive()
                except LearnerLostError as error:  # a consequence: wait a little for the cause
                    results[child] = None
                    lost.append(error)
                    deadline = deadline or time.monotonic() + 4
    if lost:
        raise lost[0]
    packed: dict[str, Any] = results[children[0]]
    return packed

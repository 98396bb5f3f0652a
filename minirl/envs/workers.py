"""Env copies spread over worker processes, for envs that are slow to step."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minirl.core.batch import Rows, row_dtype
from minirl.core.spaces import Spec
from minirl.envs.base import Envs
from minirl.system.processes import STARTUP_SECONDS, Child, Parent, close_all
from minirl.system.watchdog import WATCHDOG

OUTCOME = ["reward", "terminated", "truncated"]


class WorkerEnvs(Envs):
    """Gives the same rows as `open_envs(copies)` would in this process."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        open_envs: Callable[[int], Envs],
        shape: tuple[int, int],
        workers: int,
        timeout: float,
    ) -> None:
        copies, agents = shape
        super().__init__(name, spec, copies, agents)
        self.timeout = timeout
        self.bounds = list(pairwise(copies * i // workers for i in range(workers + 1)))
        self.shares = [slice(start * agents, stop * agents) for start, stop in self.bounds]
        self.observed = [leaf.name for leaf in spec.leaves] + ["mask"] * spec.masked
        self.observed += ["first", "valid"]
        self.children = [
            Child(f"env worker {i}", partial(_serve, open_envs, start, stop, timeout))
            for i, (start, stop) in enumerate(self.bounds)
        ]

    def _reset(self, row: Rows, seed: int) -> None:
        for child, (start, _) in zip(self.children, self.bounds, strict=True):
            child.send((seed + start, self.needs_final_mask))
        for child, share in zip(self.children, self.shares, strict=True):
            row[self.observed][share] = child.receive(STARTUP_SECONDS)[self.observed]

    def step(self, row: Rows, next_row: Rows) -> None:
        self._step(row["action"], row, next_row)  # the workers translate and check

    def _step(self, actions: NDArray[Any], row: Rows, next_row: Rows) -> None:
        for child, share in zip(self.children, self.shares, strict=True):
            child.send(actions[share])
        for child, share in zip(self.children, self.shares, strict=True):
            outcome, observed = child.receive(self.timeout + 2)  # its own watchdog says more
            for name in outcome:
                row[name][share] = outcome[name]
            next_row[self.observed][share] = observed[self.observed]

    def close(self) -> None:
        close_all(self.children)


def _serve(
    open_envs: Callable[[int], Envs], start: int, stop: int, timeout: float, parent: Parent
) -> None:
    with WATCHDOG.watching(timeout), closing(open_envs(stop - start)) as envs:
        envs.first_copy = start
        row = np.zeros(envs.columns, row_dtype(envs.spec))
        outcome = OUTCOME + ["info"] * bool(envs.spec.info_keys)
        for request in parent.requests():
            next_row = np.zeros(envs.columns, row.dtype)
            if isinstance(request, tuple):
                seed, envs.needs_final_mask = request
                envs.reset(next_row, seed)
                parent.send(next_row)
            else:
                row["action"] = request
                envs.step(row, next_row)
                parent.send(({name: row[name] for name in outcome}, next_row))
            row = next_row

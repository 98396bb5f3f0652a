"""Stand-ins for the adapter's objects, which live in the host process. They vet every answer."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minirl.testing.host.messages import ADAPTER, Call, Reply
from minirl.testing.host.worker import Worker
from minirl.testing.mdp import MdpEnv
from minirl.testing.protocol import History, Task, Unsupported
from minirl.testing.verdicts import Crash
from minirl.testing.views import Floats, Snapshot
from minirl.testing.witness import Journal, Witnessed

REQUIRED = {
    "unsupported": "unsupported(case), returning a reason or None",
    "train": "train(task), returning an agent",
    "act": "an agent with act(history, greedy)",
    "value": "an agent with value(history)",
    "probabilities": "an agent with probabilities(history)",
    "q_values": "an agent with q_values(history)",
}

NEEDS_DISCRETE = "the trainer takes only Box actions"
START = "start"  # stands for the state of an episode's first observation, in any probe

_numbers = itertools.count(ADAPTER + 1)


class Remote:
    """An object in the host."""

    def __init__(self, worker: Worker, number: int = ADAPTER) -> None:
        self.worker, self.number = worker, number

    def call(self, name: str, *args: Any) -> Any:
        return self._ask(Call(self.number, name, args)).value

    def make(self, name: str, *args: Any) -> "Remote":
        """Call a method whose result stays in the host."""
        number = next(_numbers)
        self._ask(Call(self.number, name, args, keep_as=number))
        return Remote(self.worker, number)

    def read(self, name: str) -> Any:
        """An attribute, or None for a method. Unsupported if there is neither."""
        return self._ask(Call(self.number, name, None)).value

    def numbers(self, name: str, *args: Any, shape: Sequence[int] | None) -> Floats:
        """Call a method that must return finite numbers."""
        return finite(as_array(self.call(name, *args), shape, name), name)

    def changes_arguments(self, name: str, *args: Any) -> bool:
        return self._ask(Call(self.number, name, args)).changed_args

    def close(self) -> None:
        if self.worker.alive:
            self.worker.ask(Call(self.number, "close", ()))

    def _ask(self, call: Call) -> Reply:
        reply = self.worker.ask(call)
        match reply.outcome:
            case "missing" if call.name in REQUIRED:
                raise Crash(f"The adapter is at fault: it must provide {REQUIRED[call.name]}.")
            case "missing":
                raise Unsupported(f"the adapter offers no {call.name}()")
            case "unsupported":
                raise Unsupported(reply.value)
            case "raised":
                kinds, message, trace = reply.value
                raise Crash(f"{call.name}() raised {kinds[0]}: {message}", trace, kinds)
        return reply


class Trained(Remote):
    """A trained agent, with its task and the env's journal. It is asked about a probe's states."""

    def __init__(self, agent: Remote, task: Task) -> None:
        super().__init__(agent.worker, agent.number)
        assert isinstance(task.make_env, Witnessed)
        self.task, self.witnessed = task, task.make_env
        self.journal = Journal.read(self.witnessed.folder)

    @cached_property
    def action_space(self) -> Any:
        return self.witnessed().action_space

    def history(self, *states: str) -> History:
        return history(self.witnessed, *states)

    def act(self, *states: str, greedy: bool = True) -> Any:
        if self.witnessed.boxed:
            return int(self._box_action(states, greedy).argmax())
        return self.call("act", self.history(*states), greedy)

    def _box_action(self, states: Sequence[str], greedy: bool) -> Floats:
        return self.numbers("act", self.history(*states), greedy, shape=self.action_space.shape)

    def probabilities(self, *states: str) -> Floats:
        if self.witnessed.boxed:
            raise Unsupported(NEEDS_DISCRETE)
        return self.numbers("probabilities", self.history(*states), shape=[self.action_space.n])

    def q_values(self, *states: str) -> Floats:
        """[actions], with NaN for the illegal ones."""
        seen = self.history(*states)
        q_values = as_array(self.call("q_values", seen), [self.action_space.n], "q_values")
        legal = seen[-1]["action_mask"] if self.task.case.masked else np.ones(len(q_values))
        finite(q_values[legal == 1], "q_values")
        return np.where(legal, q_values, np.nan)

    def value(self, *states: str) -> float:
        """V, or for DQN the mean legal Q-value, which is V wherever actions make no difference."""
        if self.task.case.algorithm == "dqn":
            return float(np.nanmean(self.q_values(*states)))
        return float(self.numbers("value", self.history(*states), shape=[]))

    def outputs(self, *states: str) -> Floats:
        """Every number that the agent gives for one history."""
        if self.task.case.algorithm == "dqn":
            return np.nan_to_num(self.q_values(*states))
        if self.witnessed.boxed:
            return np.append(self._box_action(states, greedy=True), self.value(*states))
        return np.append(self.probabilities(*states), self.value(*states))

    def snapshots(self) -> list[list[Snapshot]]:
        """[learner][round], with the outputs as arrays."""
        learners = self.call("snapshots")
        if not learners or not all(learners):
            raise Crash("The adapter is at fault: snapshots() must list some for each learner.")
        return [[_vetted(snapshot) for snapshot in learner] for learner in learners]

    def save(self, folder: Path) -> Path:
        self.call("save", folder)
        return folder


def history(witnessed: Witnessed, *states: str) -> History:
    """The observations along these states.

    One state stands for the shortest way to it, and none for `START`.
    """
    witness = witnessed()
    if states in [(), (START,)]:
        return [witness.reset(seed=0)[0]]
    env = witness.env
    assert isinstance(env, MdpEnv)
    mdp = env.mdp
    path = mdp.path_to(states[0]) if len(states) == 1 else states
    return [witness.present(env.observe(s), {"legal": mdp.legal(s)})[0] for s in path]


def as_array(answer: Any, shape: Sequence[int] | None, source: str) -> Floats:
    try:
        array = np.asarray(answer)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise Crash(f"The adapter is at fault: {source}() returned {answer!r:.80}, not numbers.")
    if shape is not None and array.shape != tuple(shape):
        wanted = f"shape {tuple(map(int, shape))}" if shape else "one number"
        raise Crash(
            f"The adapter is at fault: {source}() returned shape {array.shape}, not {wanted}."
        )
    return array.astype(np.float64)


def finite(array: Floats, source: str) -> Floats:
    if not np.isfinite(array).all():
        raise Crash(
            f"{source}() returned {array!s:.80}, not finite numbers. Either the adapter is at "
            "fault or training diverged."
        )
    return array


def _vetted(snapshot: Snapshot) -> Snapshot:
    if not all(hasattr(snapshot, name) for name in ("updates", "online", "target")):
        raise Crash(f"The adapter is at fault: snapshots() gave {snapshot!r:.80}, not a Snapshot.")
    online = as_array(snapshot.online, None, "snapshots")
    if snapshot.target is None:
        return Snapshot(snapshot.updates, online, None)
    return Snapshot(snapshot.updates, online, as_array(snapshot.target, online.shape, "snapshots"))

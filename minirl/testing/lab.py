"""What a check is given: a way to train the adapter's library, and ways to judge the outcome."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from minirl.testing.faults import (
    MODELS,
    Fault,
    Readings,
    distance,
    labels,
    right_values,
    signatures,
)
from minirl.testing.host.bench import Bench
from minirl.testing.host.remote import Remote, Trained, history
from minirl.testing.mdp import Mdp
from minirl.testing.protocol import EXTRAS, Case, Task, Unsupported
from minirl.testing.verdicts import Crash, Finding, Miss
from minirl.testing.witness import Journal, Probe, Witnessed

STEPS = 2048  # in one unit of effort, on the first attempt
TOLERANCE = 0.08  # of a learned value
REFUSALS = {"ValueError", "TypeError", "NotImplementedError", "AssertionError"}


@dataclass
class Lab:
    """One attempt at one check, for one case."""

    bench: Bench
    case: Case
    seed: int
    attempt: int  # from 0; each has another seed and twice the steps of the last
    faults: tuple[Fault, ...]  # those that the check may name
    findings: list[Finding] = field(default_factory=list)
    device: str = "cpu"  # that it has trained on

    @property
    def adapter(self) -> Remote:
        return self.bench.adapter

    @property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def train(self, probe: Probe, *, effort: float = 1, take: int = 0, **settings: Any) -> Trained:
        """Train on the probe, with `settings` as the task's fields.

        `effort` scales the steps, unless `steps` fixes them. `watch` names states. Checks that ask
        for the same training share one agent; another `take` is a separate run of the same task.
        """
        self.device = self.bench.device
        steps = round(STEPS * effort) * 2**self.attempt
        settings = {"case": self.case, "seed": self.seed, "steps": steps} | settings

        def train() -> Trained:
            task = self._task(probe, settings)
            try:
                return Trained(self.adapter.make("train", task), task)
            except Crash as crash:
                assert isinstance(task.make_env, Witnessed)
                crash.before_first_step = not Journal.read(task.make_env.folder).copies
                raise

        return self.bench.shared((probe, take, *sorted(settings.items())), train)

    def train_unless_refused(self, probe: Probe, **settings: Any) -> Trained:
        """As `train`, for a space that a library may turn down, with a message, at set-up."""
        try:
            return self.train(probe, **settings)
        except Crash as crash:
            if crash.before_first_step and REFUSALS.intersection(crash.kinds):
                raise Unsupported(f"refused at set-up ({crash})") from None
            raise

    def reload(self, agent: Trained) -> Trained:
        """Save the agent and load it again."""
        folder = agent.save(self.bench.new_folder())
        return Trained(self.adapter.make("load", agent.task, folder), agent.task)

    def resume(self, agent: Trained, steps: int, probe: Probe | None = None) -> Trained:
        """Save the agent and continue from the save to `steps` in all, with a new journal."""
        folder = agent.save(self.bench.new_folder())
        make_env = self.witnessed(probe or agent.witnessed.probe)
        task = replace(agent.task, steps=steps, make_env=make_env)
        return Trained(self.adapter.make("resume", task, folder), task)

    def needs(self, *names: str) -> None:
        """Stop before any training if the adapter lacks one of these functions."""
        for name in names:
            self.adapter.read(name)

    def needs_extras(self, *names: str) -> None:
        if missing := set(names) - self.bench.extras():
            raise Unsupported(f"the adapter's `extras` lacks {', '.join(sorted(missing))}")

    def witnessed(self, probe: Probe) -> Witnessed:
        """A factory of the probe's envs, with a journal of its own."""
        return Witnessed(probe, self.bench.new_folder(), self.case.masked)

    def expect_values(self, agent: Trained, within: float = TOLERANCE) -> None:
        """The agent's values must be the solver's, for the probe and task that it trained on."""
        mdp, task = agent.witnessed.probe, agent.task
        assert isinstance(mdp, Mdp)
        observed = {}
        for name, (state, actions) in labels(mdp, task).items():
            if task.case.algorithm == "dqn":
                observed[name] = float(agent.q_values(state)[actions].mean())
            else:
                observed[name] = agent.value(state)
        try:
            self.expect(observed, right_values(mdp, task), within)
        except Miss:
            others = signatures(mdp, task, tuple(f for f in MODELS if f not in self.faults))
            own = signatures(mdp, task, self.faults)
            finding = replace(
                self.findings[-1],
                signatures=own,
                faults=_matching(observed, own, within),
                lookalikes=_matching(observed, others, within),
            )
            raise Miss(finding, final=False) from None

    def expect_values_or_blame(self, agent: Trained, control: Mdp, fault: Fault) -> None:
        """As `expect_values`. A miss gets this fault if the plainer `control` probe is learned."""
        try:
            self.expect_values(agent)
        except Miss as miss:
            self.expect_values(self.train(control))
            raise Miss(replace(miss.finding, faults=[fault], lookalikes=[]), final=False) from None

    def expect(
        self,
        observed: Readings,
        expected: Readings,
        within: float,
        wrong: dict[Fault, Readings] | None = None,
        *,
        final: bool = False,
    ) -> None:
        """Each reading must be within a tolerance. `wrong` has the readings of known faults.

        A miss earns another attempt, unless it is `final`: no luck and no training could mend it.
        """
        observed, expected = _plain(observed), _plain(expected)
        known = {fault: _plain(readings) for fault, readings in (wrong or {}).items()}
        finding = Finding(expected, observed, within, known)
        self.findings.append(finding)
        if not distance(observed, expected) <= within:
            raise Miss(replace(finding, faults=_matching(observed, known, within)), final)

    def require(
        self, holds: bool, expected: str, observed: str, fault: Fault | None, *, final: bool = True
    ) -> None:
        """A condition whose breach is a fault by itself."""
        self.findings.append(Finding(expected, observed))
        if not holds:
            raise Miss(Finding(expected, observed, faults=[fault] if fault else []), final)

    def _task(self, probe: Probe, settings: dict[str, Any]) -> Task:
        self.needs_extras(*(name for name in EXTRAS if settings.get(name)))
        make_env = self.witnessed(probe)
        watch = tuple(history(make_env, state) for state in settings.get("watch", ()))
        settings = settings | {"watch": watch}
        return Task(make_env=make_env, device=self.bench.device, model=self.bench.model, **settings)


def planned_task(case: Case, probe: Probe, **settings: Any) -> Task:
    """A task for the solver alone."""
    make_env = Witnessed(probe, Path(), case.masked)
    return Task(case=case, make_env=make_env, steps=STEPS, seed=0, **settings)


def _plain(readings: Readings) -> Readings:
    return {name: float(number) for name, number in readings.items()}


def _matching(observed: Readings, known: dict[Fault, Readings], within: float) -> list[Fault]:
    """A faulty learner's targets are often noisier than a right one's, so it gets more room."""
    return [fault for fault, wrong in known.items() if distance(observed, wrong) <= 1.5 * within]

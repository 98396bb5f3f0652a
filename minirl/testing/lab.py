"""What a check is given: a way to train the adapter's library, and ways to judge the outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from minirl.rules import Fault, Readings, faults
from minirl.testing import fidelity
from minirl.testing.host.bench import Bench
from minirl.testing.host.messages import ACCIDENT
from minirl.testing.host.remote import NEEDS_DISCRETE, Remote, Trained, as_array, finite, history
from minirl.testing.judge import Judge, matching
from minirl.testing.mdp import Mdp, finish
from minirl.testing.protocol import EXTRAS, MORE_EXTRAS, Case, Task, Unsupported
from minirl.testing.signatures import MODELS, Model, distance, labels, right_values, signatures
from minirl.testing.verdicts import Crash, Finding, Miss
from minirl.testing.witness import Journal, Probe, Witnessed

STEPS = 2048  # in one unit of effort, on the first attempt
TOLERANCE = 0.08  # of a learned value
MAX_SLOWNESS = 8  # a trainer whose rate is fixed and low gets up to this many times the steps
PLAINEST = Mdp({"A": [finish(0)]}, starts=["A"])
REFUSALS = {"ValueError", "TypeError", "NotImplementedError", "AssertionError"}


@dataclass
class Lab(Judge):
    """One attempt at one check, for one case."""

    bench: Bench
    case: Case
    seed: int
    attempt: int  # from 0; each has another seed and twice the steps of the last
    findings: list[Finding] = field(default_factory=list)
    device: str = "cpu"  # that it has trained on
    replaced: set[str] = field(default_factory=set)  # settings that have the trainer's own value
    has_trained: bool = False
    has_seen_learning: bool = False  # in readings that luck cannot give, so it needs no control
    # How its trainings have differed from their tasks:
    has_other_steps: bool = False
    was_cut_short: bool = False  # a training or an evaluation, to less than half
    has_other_envs: bool = False  # where the check itself has chosen their number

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
        self.device, fixed = self.bench.device, self.fixed(settings)
        slowness = min(max(1, Task.lr / (fixed.get("lr") or Task.lr)), MAX_SLOWNESS)
        # DQN learns from no more steps than its buffer holds, and its max makes their noise a bias.
        sizes = {"steps": round(STEPS * effort * slowness), "replay_capacity": Task.replay_capacity}
        grown = {} if "steps" in settings else {k: n * 2**self.attempt for k, n in sizes.items()}
        chosen = {"case": self.case, "seed": self.seed} | grown | settings | fixed
        has_choices = _has_plain_choices(probe)
        boxed = has_choices and self.bench.only_box.get(self.case, False)
        try:
            agent = self._train(probe, take, chosen, boxed)
        except (Unsupported, Crash) as error:
            if boxed or not (has_choices and _is_refusal(error) and self.takes_only_box()):
                raise
            agent = self._train(probe, take, chosen, boxed=True)
        self.has_trained = True
        self._note_deviations(agent, needs_its_envs="num_envs" in settings)
        return agent

    def train_unless_refused(self, probe: Probe, **settings: Any) -> Trained:
        """As `train`, for a space that a library may turn down, with a message, at set-up."""
        try:
            return self.train(probe, **settings)
        except Crash as crash:
            if _is_refusal(crash):
                raise Unsupported(f"refused at set-up ({crash})") from None
            raise

    def rule_out_accident(self, probe: Probe, plainer: Probe) -> None:
        """A library that takes the plainer space may refuse this one, but not stumble over it."""
        self.train_unless_refused(plainer, steps=64)
        try:
            self.train(probe, steps=64)
        except Crash as crash:
            if ACCIDENT in crash.kinds:
                raise

    def fixed(self, needed: Mapping[str, Any]) -> dict[str, Any]:
        """The trainer's own values. A check that needs another one is unsupported."""
        fixed = self.bench.fixed()
        for name in sorted(fixed.keys() & needed.keys()):
            if needed[name] != fixed[name]:
                raise Unsupported(f"the trainer's {name} is fixed")
        self.replaced |= {name for name in fixed if fixed[name] != getattr(Task, name)}
        return fixed

    def if_possible(self, **settings: Any) -> dict[str, Any]:
        """Settings that only save time, without those that the trainer cannot take."""
        return {name: x for name, x in settings.items() if name not in self.bench.fixed()}

    def takes_only_box(self) -> bool:
        """Whether the trainer refuses the plainest Discrete probe, and takes it with a Box."""

        def accepts(boxed: bool) -> bool:
            settings = {"case": self.case, "seed": 0, "steps": 64} | self.bench.fixed()
            try:
                self._train(PLAINEST, 0, settings, boxed)
            except (Unsupported, Crash) as error:
                return not _is_refusal(error)
            return True

        if self.case not in self.bench.only_box:
            can_be = self.case.algorithm != "dqn" and not self.case.masked
            self.bench.only_box[self.case] = can_be and not accepts(False) and accepts(True)
        return self.bench.only_box[self.case]

    def needs_discrete(self) -> None:
        if self.takes_only_box():
            raise Unsupported(NEEDS_DISCRETE)

    def needs_envs(self, agent: Trained, least: int) -> None:
        """A rule about several envs has no evidence in fewer."""
        if fidelity.envs_used(agent.journal) < least:
            raise Unsupported(f"the trainer stepped fewer than {least} envs")

    def evaluate(self, agent: Trained, probe: Probe, episodes: int) -> tuple[Any, Journal]:
        """What the library's own evaluation loop returns, and what the env saw of it."""
        make_env = self.witnessed(probe, agent.witnessed.boxed)
        score = agent.call("evaluate", make_env, episodes)
        journal = _journal_with_steps(make_env, "evaluate")
        self.was_cut_short |= sum(step.ends for step in journal.steps) < episodes / 2
        return score, journal

    def score(self, agent: Trained, probe: Probe, episodes: int) -> float:
        """The same loop's mean return."""
        answer, _ = self.evaluate(agent, probe, episodes)
        return float(finite(as_array(answer, [], "evaluate"), "evaluate"))

    def reload(self, agent: Trained) -> Trained:
        """Save the agent and load it again."""
        folder = agent.save(self.bench.new_folder())
        return Trained(self.adapter.make("load", agent.task, folder), agent.task)

    def resume(
        self, agent: Trained, steps: int, probe: Probe | None = None, **extras: Any
    ) -> Trained:
        """Save the agent and continue from the save to `steps` in all, with a new journal."""
        self.needs_extras(*extras)
        folder = agent.save(self.bench.new_folder())
        make_env = self.witnessed(probe or agent.witnessed.probe, agent.witnessed.boxed)
        task = replace(agent.task, steps=steps, make_env=make_env, **extras)
        resumed = self.adapter.make("resume", task, folder)
        _journal_with_steps(make_env, "resume")
        return Trained(resumed, task)

    def needs(self, *names: str) -> None:
        """Stop before any training if the adapter lacks one of these functions."""
        for name in names:
            self.adapter.read(name)

    def needs_extras(self, *names: str) -> None:
        if missing := set(names) - self.bench.extras():
            raise Unsupported(f"the adapter's `extras` lacks {', '.join(sorted(missing))}")

    def witnessed(self, probe: Probe, boxed: bool = False) -> Witnessed:
        """A factory of the probe's envs, with a journal of its own."""
        return Witnessed(probe, self.bench.new_folder(), self.case.masked, boxed)

    def expect_values(
        self, agent: Trained, within: float = TOLERANCE, models: Sequence[Model] = ()
    ) -> None:
        """The agent's values must be the solver's, for the probe and task that it trained on.

        A miss is named only after one of the `models`, which the probe was made to tell apart.
        """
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
            own = _nearest(observed, signatures(mdp, task, models))
            others = signatures(mdp, task, (model for model in MODELS if model.fault not in own))
            finding = replace(
                self.findings[-1],
                signatures=own,
                faults=matching(observed, own, within),
                lookalikes=matching(observed, _nearest(observed, others), within),
            )
            raise Miss(finding, final=False) from None

    def expect_values_or_blame(self, agent: Trained, control: Mdp, fault: Fault) -> None:
        """As `expect_values`. A miss gets this fault if the plainer `control` probe is learned."""
        with self.blaming(fault, lambda: self.expect_values(self.train(control))):
            self.expect_values(agent)

    def _train(self, probe: Probe, take: int, settings: dict[str, Any], boxed: bool) -> Trained:
        def train() -> Trained:
            self.needs_extras(*(name for name in EXTRAS + MORE_EXTRAS if settings.get(name)))
            make_env = self.witnessed(probe, boxed)
            watch = tuple(history(make_env, state) for state in settings.get("watch", ()))
            given: dict[str, Any] = settings | {"watch": watch, "device": self.bench.device}
            task = Task(make_env=make_env, model=self.bench.model, **given)
            try:
                agent = self.adapter.make("train", task)
            except Crash as crash:
                crash.before_first_step = not Journal.read(make_env.folder).copies
                raise
            _journal_with_steps(make_env, "train")
            return Trained(agent, task)

        return self.bench.shared((probe, take, boxed, *sorted(settings.items())), train)

    def _note_deviations(self, agent: Trained, needs_its_envs: bool) -> None:
        journal, task = agent.journal, agent.task
        self.has_other_steps |= fidelity.is_far_off(journal, task)
        self.was_cut_short |= fidelity.is_cut_short(journal, task)
        if needs_its_envs:
            self.has_other_envs |= fidelity.envs_used(journal) != fidelity.envs_asked(task)

    def step_fault(self) -> Fault:
        """Why trainings have the wrong length. A miscount still answers to what is asked."""
        short, long = (len(self.train(PLAINEST, steps=n).journal.steps) for n in (256, 4096))
        return faults.STEPS_DROPPED if short == long else faults.STEPS_MISCOUNTED


def _nearest(observed: Readings, found: dict[Model, Readings]) -> dict[Fault, Readings]:
    """Of each fault's signatures."""
    farthest_first = sorted(found, key=lambda model: -distance(observed, found[model]))
    return {model.fault: found[model] for model in farthest_first}


def _has_plain_choices(probe: Probe) -> bool:
    space = probe().action_space
    return isinstance(space, Discrete) and not space.start


def _is_refusal(error: Unsupported | Crash) -> bool:
    if isinstance(error, Unsupported):
        return True
    return error.before_first_step and not REFUSALS.isdisjoint(error.kinds)


def _journal_with_steps(make_env: Witnessed, call: str) -> Journal:
    journal = Journal.read(make_env.folder)
    if not journal.steps:
        raise Crash(
            f"The adapter is at fault: {call}() took no step in an env from the make_env that it "
            "was given, so there is nothing to judge."
        )
    return journal


def planned_task(case: Case, probe: Probe, **settings: Any) -> Task:
    """A task for the solver alone."""
    make_env = Witnessed(probe, Path(), case.masked)
    return Task(case=case, make_env=make_env, steps=STEPS, seed=0, **settings)

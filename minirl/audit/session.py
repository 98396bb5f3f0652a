"""Listens to a script until its rules can be judged, and no longer."""

import math
import re
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from minirl.audit.deadline import DEADLINE, OutOfTime
from minirl.audit.findings import UNKNOWN, Judgement, Result
from minirl.audit.recorder import records
from minirl.audit.script import Message, Request, Script, tail
from minirl.audit.table.world import World
from minirl.audit.troubles import Run, never_trains, trouble_of
from minirl.errors import SettingsError
from minirl.rules import RULES, faults

# The first judgement waits for two rounds, and for this many trained rows or else rounds.
FIRST_ROWS, FIRST_ROUNDS = 8000, 150
MAX_DOUBLINGS = 4
MANY_ROWS, MANY_UPDATES = 100_000, 500
ONLY_WEIGHTS = {"target_refresh", "target_period", "exploration_falls"}  # worth more waiting
PYTHON_START_SECONDS = 5
UPDATES_WITHOUT_ENV, STEPS_WITHOUT_TORCH = 100, 5000
LISTENING_SHARE = 0.85  # of --max-seconds. The rest is for the last judgement.
GPU_WORDS = re.compile(r"cuda|gpu|nccl|nvidia", re.IGNORECASE)
IGNORES_ENDS = faults.NO_RESET, faults.PAST_TERMINATION  # as a script may whose env has none
JUDGES = "minirl.audit.judges"  # they import torch, and so are imported late
NOTHING = Judgement(UNKNOWN, [])


class Progress(NamedTuple):
    steps: int
    updates: int
    waiting_for: str


class Outcome(NamedTuple):
    judgement: Judgement
    steps: int
    updates: int
    trouble: str | None = None  # why the script could not be audited to the end
    output: str = ""  # the end of its own output, if there was trouble
    exit_code: int | None = None  # its own, if there was trouble and it had ended
    devices: tuple[str, ...] = ()  # where its networks were
    guard: str | None = None  # of the user's files
    switched_off: tuple[str, ...] = ()  # such as autocast
    notes: tuple[str, ...] = ()  # on how the run went


def listen(
    request: Request,
    algorithm: str | None,
    max_seconds: float,
    warm_up: float = math.inf,
    show: Callable[[Progress], None] = lambda _: None,
    paper: Any = None,
) -> Outcome:
    """Runs a script, and runs it again if the audit itself may have been in its way."""
    began = time.monotonic()
    while True:
        with Script(request) as script:
            session = Session(script, algorithm, max_seconds, began, warm_up, paper)
            outcome = session.run(show)
            again = _adapted(request, session.heard, outcome, script.output())
        if again is None or not session.has_time:
            break
        request = again
    played = [f"To show its form, {text}." for text in session.heard.said("played")]
    switched_off = tuple(sorted(session.heard.said("precision")))
    notes = *played, *outcome.notes
    return outcome._replace(guard=script.guard, switched_off=switched_off, notes=notes)


def _adapted(request: Request, run: Run, outcome: Outcome, output: str) -> Request | None:
    if request.terminates and run.said("only limits") and outcome.judgement.names(*IGNORES_ENDS):
        return request._replace(terminates=False)
    if not outcome.trouble:
        return None
    gave_up = run.exit_code is not None and not run.updates
    if gave_up and not request.gpu and GPU_WORDS.search(output):
        return request._replace(gpu=True)
    if not (run.has_env and run.said("real env")):
        return None
    if run.exit_code and not (request.plays or run.said("played")):
        return request._replace(plays=True)  # it may read what only the real env has
    if gave_up and not run.exit_code and run.said("optimizer") and not request.whole_episodes:
        return request._replace(whole_episodes=True)  # it may count episodes
    return None


def as_paper(given: Any) -> Any:
    """A user's paper, from its class or from the path of its file."""
    return None if given is None else import_module(f"{JUDGES}.own_paper").load_paper(given)


def judge(world: World, algorithm: str | None, paper: Any = None) -> Judgement:
    """The judges need torch, which the commands do not import before they must."""
    import torch

    from minirl.audit.judges import algorithms

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the tensors are small, and the script is running too
    try:
        with torch.enable_grad():
            return algorithms.judge(world, algorithm, paper)
    finally:
        torch.set_num_threads(threads)


class Session:
    def __init__(
        self,
        script: Script,
        algorithm: str | None,
        max_seconds: float,
        began: float,
        warm_up: float = math.inf,
        paper: Any = None,
    ) -> None:
        """A script that has not trained after `warm_up` env steps is given up."""
        self.script, self.algorithm, self.max_seconds = script, algorithm, max_seconds
        self.began, self.warm_up, self.paper = began, warm_up, paper
        self.messages: list[Message] = []
        self.steps = self.updates = self.rounds = self.rows = 0
        self.has_env = self.learning = self.obstructed = False
        self.players: set[int] = set()  # the processes that step an env
        self.learner: int | None = None  # the first to update, whose rounds are counted
        self.due_round, self.judgements = 2, 0
        self.wanted: set[str] = set()
        self.remarks: list[records.Remark] = []
        self.latest = Outcome(NOTHING, 0, 0)
        self.failures: dict[str, Result] = {}

    @property
    def heard(self) -> Run:
        counts = self.steps, self.updates, self.script.exit_code
        return Run(bool(self.messages), self.has_env, *counts, self.remarks)

    @property
    def has_time(self) -> bool:
        return time.monotonic() - self.began < LISTENING_SHARE * self.max_seconds

    def run(self, show: Callable[[Progress], None]) -> Outcome:
        began = time.monotonic()
        import_module(f"{JUDGES}.algorithms")  # and so torch, while the script starts
        while not self.obstructed:
            has_ended = self.script.exit_code is not None
            messages = list(self.script.receive(0.1))
            self._count(messages)
            waiting_for = "more updates" if self.updates else "its first update"
            show(Progress(self.steps, self.updates, ", ".join(sorted(self.wanted)) or waiting_for))
            if (has_ended and not messages) or self._is_hopeless(time.monotonic() - began):
                return self._conclude()
            if self._is_due():
                outcome = self._judge()
                if outcome.trouble or not self._wait_for_more(outcome.judgement):
                    return outcome
        return self._judge()

    def _count(self, messages: list[Message]) -> None:
        self.messages += messages
        for process, _, record in messages:
            if isinstance(record, records.Step):
                self.steps += record.action is not None
                self.players.update([process] if record.action is not None else [])
                self.has_env = True
                if process == self.learner or self.learner not in self.players:
                    self.rounds += self.learning
                    self.learning = False
            elif isinstance(record, records.Backward) and self.learner in (None, process):
                if self.learner is None:
                    self.script.tell(records.TRAINING_FILE)
                    self.script.tell(records.WHOLE_EPISODES_FILE, False)
                self.learner, self.learning = process, True
                self.updates += 1
                self.rows += max(
                    (len(derivative.gradient) for derivative in record.derivatives), default=0
                )
            elif isinstance(record, records.Remark):
                self.obstructed |= record.topic == "obstacle"
                self.remarks.append(record)

    def _is_hopeless(self, seconds: float) -> bool:
        if not self.messages and seconds > PYTHON_START_SECONDS and self.script.runs_python():
            return True  # it has not loaded the recorder
        if not self.updates and self.steps > self.warm_up:
            return True
        if not self.updates and self.steps > STEPS_WITHOUT_TORCH and self.heard.lacks_torch:
            return True
        return not self.has_time or (self.updates > UPDATES_WITHOUT_ENV and not self.has_env)

    def _is_due(self) -> bool:
        has_enough = self.rows >= FIRST_ROWS or self.rounds >= FIRST_ROUNDS
        return has_enough and self.rounds >= self.due_round and not self.learning

    def _wait_for_more(self, judgement: Judgement) -> bool:
        self.wanted = {finding.name for finding in judgement.findings if finding.wants_more}
        if any(getattr(finding, "wants_whole_episodes", False) for finding in judgement.findings):
            self.script.tell(records.WHOLE_EPISODES_FILE)
        self.judgements += 1
        self.due_round = 2 * self.rounds
        rules = [RULES[name] for name in self.wanted - ONLY_WEIGHTS if name in RULES]
        patience = MAX_DOUBLINGS // (1 + bool(self.failures)) if rules else 1
        if self.rows > MANY_ROWS or self.updates > MANY_UPDATES:  # then only for a core rule
            patience *= any(rule.audit == "core" for rule in rules)
        if self.wanted <= ONLY_WEIGHTS or self.judgements > patience:
            self.wanted &= ONLY_WEIGHTS
            self.due_round = (
                self.rounds * (8 if self.wanted == {"exploration_falls"} else 5) // 4 + 1
            )
            self.script.tell(records.ONLY_WEIGHTS_FILE)
        return bool(self.wanted)

    def _judge(self) -> Outcome:
        until = max(message.nanoseconds for message in self.messages)
        self._count(list(self.script.catch_up(until)))
        in_order = sorted(self.messages, key=lambda message: message.nanoseconds)
        devices = {m.record.device for m in in_order if isinstance(m.record, records.Parameter)}
        outcome = Outcome(NOTHING, self.steps, self.updates, devices=tuple(sorted(devices)))
        limit = DEADLINE.set(self.began + self.max_seconds)
        try:
            heard = [(process, record) for process, time, record in in_order if time <= until]
            world = World(heard, self.script.exit_code == 0)
            judgement = self._kept(judge(world, self.algorithm, self.paper))
            self.latest = outcome._replace(judgement=judgement)
            return self.latest
        except OutOfTime:
            trouble = f"--max-seconds {self.max_seconds:g} ended the judging. Raise it."
            return outcome._replace(judgement=self.latest.judgement, trouble=trouble)
        except SettingsError:  # in the user's paper
            raise
        except Exception:  # a plain crash would exit with 1, which says that a rule failed
            trouble = "The audit itself failed on this script. Please report that to minirl."
            return outcome._replace(trouble=f"{trouble}\n{traceback.format_exc()}")
        finally:
            DEADLINE.reset(limit)

    def _kept(self, judgement: Judgement) -> Judgement:
        """A failure stands if its rule turns unread, as early rows do once a normaliser drifts."""
        results = [finding for finding in judgement.findings if isinstance(finding, Result)]
        self.failures |= {r.rule: r for r in results if r.verdict == "fail" and not r.wants_more}
        lost = {r.rule for r in results if r.verdict == "unread"} & self.failures.keys()
        findings = [self.failures[f.name] if f.name in lost else f for f in judgement.findings]
        return judgement._replace(findings=findings)

    def _conclude(self) -> Outcome:
        """For a script that ended, or was ended, before the audit had all that it wanted."""
        run, request = self.heard, self.script.request
        outcome = self._judge() if run.steps and run.updates else self.latest
        if run.exit_code is None and run.updates and not self.has_time:
            note = f"--max-seconds {self.max_seconds:g} ended the run before all had been read."
            outcome = outcome._replace(notes=(note,))
        trouble = trouble_of(run, request.env, self.max_seconds)
        if trouble is None:
            return outcome
        if run.exit_code == 0 and request.whole_episodes and not run.updates:
            return Outcome(Judgement(UNKNOWN, [never_trains(run)]), run.steps, 0)
        output = tail(self.script.output())
        return outcome._replace(
            steps=run.steps, trouble=trouble, output=output, exit_code=run.exit_code
        )

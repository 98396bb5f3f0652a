"""Listens to a script until its rules can be judged, and no longer."""

import time
from collections.abc import Callable
from typing import NamedTuple

from minirl.audit.judges import obstacles
from minirl.audit.judges.algorithms import UNKNOWN, Judgement, judge, unknown
from minirl.audit.recorder import records
from minirl.audit.script import Message, Script
from minirl.audit.table.recording import Recording

# The first judgement waits for two rounds and for this many trained rows, or else rounds.
FIRST_ROWS, FIRST_ROUNDS = 8000, 150
MAX_DOUBLINGS = 4
ONLY_WEIGHTS = {"target_refresh", "target_period"}  # what is worth waiting for beyond that
PYTHON_START_SECONDS = 5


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


class Session:
    def __init__(self, script: Script, algorithm: str | None, max_seconds: float) -> None:
        self.script, self.algorithm, self.max_seconds = script, algorithm, max_seconds
        self.messages: list[Message] = []
        self.steps = self.updates = self.rounds = self.rows = 0
        self.learning = self.obstructed = False
        self.waiting_for = "its first update"

    def run(self, show: Callable[[Progress], None]) -> Outcome:
        began, due, doublings = time.monotonic(), 2, 0
        while (seconds := time.monotonic() - began) < self.max_seconds:
            has_ended = self.script.exit_code is not None
            messages = list(self.script.receive(0.1))
            self._count(messages)
            show(Progress(self.steps, self.updates, self.waiting_for))
            if has_ended and not messages:
                return self._conclude()
            if not self.messages and seconds > PYTHON_START_SECONDS and self.script.runs_python():
                return self._conclude()  # without the recorder, nothing guards the user's files
            if self.obstructed:
                return self._conclude()
            if (
                self.learning
                or self.rounds < due
                or (self.rows < FIRST_ROWS and self.rounds < FIRST_ROUNDS)
            ):
                continue
            judgement = self._judge()
            wanted = {finding.name for finding in judgement.findings if finding.wants_more}
            doublings += 1
            if wanted <= ONLY_WEIGHTS or doublings > MAX_DOUBLINGS:
                wanted &= ONLY_WEIGHTS
                self.script.skim()
            if not wanted:
                return Outcome(judgement, self.steps, self.updates)
            self.waiting_for = ", ".join(sorted(wanted))
            due = self.rounds * 2 if wanted - ONLY_WEIGHTS else self.rounds * 5 // 4 + 1
        return self._conclude()

    def _count(self, messages: list[Message]) -> None:
        self.messages += messages
        for _, _, record in messages:
            if isinstance(record, records.Step):
                self.steps += record.action is not None
                self.rounds += self.learning
                self.learning = False
            elif isinstance(record, records.Backward):
                self.updates += 1
                self.rows += max((len(slope.gradient) for slope in record.slopes), default=0)
                self.learning = True
                self.waiting_for = self.waiting_for.replace("its first update", "more updates")
            elif isinstance(record, records.Remark):
                self.obstructed |= record.topic == "obstacle"

    def _judge(self) -> Judgement:
        self._count(list(self.script.catch_up()))
        with_networks = {m.pid for m in self.messages if isinstance(m.record, records.Output)}
        if len(with_networks) > 1:
            return unknown(obstacles.SEVERAL_PROCESSES)
        in_order = [
            message.record for message in sorted(self.messages, key=lambda m: m.nanoseconds)
        ]
        return judge(Recording(in_order, finished=self.script.exit_code == 0), self.algorithm)

    def _conclude(self) -> Outcome:
        """For a script that ended, or was ended, before the audit had all that it wanted."""
        code = self.script.exit_code
        if self.obstructed:
            return Outcome(self._judge(), self.steps, self.updates)
        ending = "ended" if code == 0 else f"crashed with exit code {code}"
        ending = f"ran for {self.max_seconds:g} seconds" if code is None else ending
        trouble = self._trouble(ending) or (f"The script {ending}." if code else None)
        can_judge = self.steps and self.updates
        judgement = self._judge() if can_judge else Judgement(UNKNOWN, [])
        return Outcome(
            judgement, self.steps, self.updates, trouble, self.script.tail() if trouble else ""
        )

    def _trouble(self, ending: str) -> str | None:
        crashed = bool(self.script.exit_code)
        if not self.messages:
            return (
                "The command started no Python that loaded the audit's recorder. It must run a "
                "Python script, and must pass PYTHONPATH on to it."
            )
        if not any(isinstance(message.record, records.Step) for message in self.messages):
            if crashed:
                return f"The script {ending} before it played in an env."
            if self.script.env:
                return (
                    f"The script {ending}, and never played in an env made by `{self.script.env}`."
                )
            return (
                f"The script {ending}, and never played in an env made by `gym.make`. If it has an "
                "env of its own, name that class or function with --env."
            )
        if not self.updates:
            hint = "" if crashed else " Shorten its warm-up, or let it run for longer."
            return f"The script {ending} after {self.steps} env steps, and never trained.{hint}"
        return None

"""What all of a script's processes recorded, in order, with each row named."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from minirl.audit.recorder import records
from minirl.audit.table.answers import Answer
from minirl.audit.table.histories import Histories
from minirl.audit.table.naming import Names
from minirl.audit.table.steps import Steps

Record = TypeVar("Record")


class World:
    """A *learner* is a process, or a thread, that calls `backward`."""

    def __init__(self, in_order: Sequence[tuple[int, Any]], finished: bool = False) -> None:
        """Each record comes after its process's id."""
        self.in_order = in_order
        self.finished = finished  # whether the script came to its own end
        self._by_type: dict[type, list[tuple[int, int, Any]]] = defaultdict(list)
        for time, (process, record) in enumerate(in_order):
            self._by_type[type(record)].append((time, process, record))
        self.steps = Steps([(time, step) for time, _, step in self.entries(records.Step)])
        self.names = Names(self.entries(records.LayerInput), self.steps)
        self.ranks = {process: step.rank for _, process, step in self.entries(records.Applied)}
        learners = {process for _, process, _ in self.entries(records.Backward)}
        self.learners = sorted(learners, key=lambda process: self.ranks.get(process) or 0)
        self.lost_memories = [r for *_, r in self.entries(records.Remark) if r.topic == "memory"]
        self.has_memory = bool(self.entries(records.Recurrence) or self.lost_memories)
        self.answers = [self._answer(*entry) for entry in self.entries(records.Output)]
        by_number = {answer.output.number: answer for answer in self.answers}
        self.answers = [
            self._unless_played(a, by_number.get(a.output.source)) for a in self.answers
        ]

    def entries(self, kind: type[Record]) -> list[tuple[int, int, Record]]:
        """(time, process, record)."""
        return self._by_type[kind]

    @cached_property
    def histories(self) -> Histories:
        calls = [(time, call) for time, _, call in self.entries(records.Recurrence)]
        return Histories(calls, self.names, self.steps)

    def _unless_played(self, critique: Answer, source: Answer | None) -> Answer:
        """A tensor that was played and then stored still looks like the policy's own action."""
        if source is None:
            return critique
        played_at = self.steps.stepped_at[source.observations]
        if ((source.time < played_at) & (played_at < critique.time)).mean() > 0.5:
            return critique._replace(output=critique.output._replace(source=0))
        return critique

    def _answer(self, time: int, process: int, output: records.Output) -> Answer:
        observations, padding = self.names(output.rows), np.zeros(len(output.rows), bool)
        if self.has_memory and (observations < 0).any():
            # Behind a normaliser, padding is no longer zero. It is still the same row many times.
            counts = Counter(output.rows[observations < 0].tolist())
            pads = [row for row, n in counts.items() if n > 3 or row in self.names.blanks]
            padding = np.isin(output.rows, np.array(pads, np.uint64))
        return Answer(time, output, observations, padding, process, process not in self.learners)

"""What all of a script's processes recorded, in order, with each row named."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from minirl.audit.recorder import records
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.histories import Histories
from minirl.audit.table.looks import Looks
from minirl.audit.table.naming import Names
from minirl.audit.table.steps import Steps

Record = TypeVar("Record")


class World:
    """A *learner* is a process, or a thread, that calls `backward`."""

    def __init__(
        self, in_order: Sequence[tuple[int, Any]], finished: bool = False, limit: float = 0
    ) -> None:
        """Each record comes after its process's id. `limit` is for `Steps`."""
        self.in_order = in_order
        self.finished = finished  # whether the script came to its own end
        self._by_type: dict[type, list[tuple[int, int, Any]]] = defaultdict(list)
        for time, (process, record) in enumerate(in_order):
            self._by_type[type(record)].append((time, process, record))
        self.steps = Steps([(time, step) for time, _, step in self.entries(records.Step)], limit)
        self.remarks = {remark.topic: remark for *_, remark in self.entries(records.Remark)[::-1]}
        self.recurs = "recurs" in self.remarks
        self.names = Names([] if self.recurs else self.entries(records.LayerInput), self.steps)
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

    @property
    def step_site(self) -> records.Site | None:
        return self.remarks["step"].site if "step" in self.remarks else None

    @cached_property
    def variables(self) -> dict[str, Array]:
        """[observations + 1] for each of the script's own rewards, as it stood after that step."""
        steps, found, latest = self.steps, dict[str, Array](), dict[int, int]()
        paid, shown = np.where(steps.next[steps.following] < 0, np.nan, steps.reward), -1
        for _, record in self.in_order:
            if isinstance(record, records.Step):
                shown += 1
                latest |= {} if record.action is None else {record.env: steps.previous[shown]}
            elif isinstance(record, records.Rewards):
                for name, value in record.variables.items():
                    found[name] = found[name] if name in found else paid.copy()
                    found[name][latest[record.env]] = value
        return found

    @cached_property
    def looks(self) -> Looks:
        return Looks([(time, one) for time, _, one in self.entries(records.Output)], self.steps)

    @cached_property
    def _trained_actions(self) -> dict[int, Array]:
        """By output, where each row has a gradient in one column, as Q-values do."""
        derivatives = (d for *_, one in self.entries(records.Backward) for d in one.derivatives)
        low = self.entries(records.Actions)[0][2].low[0]
        return {
            output: np.abs(gradient).argmax(1) + low
            for output, gradient, *_ in derivatives
            if gradient.shape[1] > 1 >= np.count_nonzero(gradient, axis=1).max()
        }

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
        if self.recurs:
            actions, is_remote = (
                self._trained_actions.get(output.number),
                process not in self.learners,
            )
            found, is_certain = self.looks.name(time, output.rows, actions)
            return Answer(
                time, output, found, padding, process, is_remote, self.looks.of_step, is_certain
            )
        if self.has_memory and (observations < 0).any():
            # Behind a normaliser, padding is no longer zero. It is still the same row many times.
            counts = Counter(output.rows[observations < 0].tolist())
            pads = [row for row, n in counts.items() if n > 3 or row in self.names.blanks]
            padding = np.isin(output.rows, np.array(pads, np.uint64))
        return Answer(time, output, observations, padding, process, process not in self.learners)

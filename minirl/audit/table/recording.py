"""Everything that was recorded, in order, with each row named."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minirl.audit.recorder import records
from minirl.audit.recorder.records import Site, Slope
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.naming import Names
from minirl.audit.table.steps import Steps

Record = TypeVar("Record")


class Update(NamedTuple):
    """One call of `backward`. A *round* is a run of updates with no env step between them."""

    time: int
    round: int
    round_began: int
    backward: records.Backward
    slopes: list[tuple[Answer, Slope]]


class Recording:
    def __init__(self, in_order: Sequence[Any], finished: bool = False) -> None:
        self.finished = finished  # whether the script came to its own end
        self._by_type: dict[type, list[tuple[int, Any]]] = defaultdict(list)
        for time, record in enumerate(in_order):
            self._by_type[type(record)].append((time, record))
        self.steps = Steps(self.timed(records.Step))
        self.names = Names(self.timed(records.Sight), self.steps)
        self.parameters = {parameter.number: parameter for parameter in self.all(records.Parameter)}
        # In its first pass, a hidden layer is recorded as a head.
        hidden = {number for number, layer in self.parameters.items() if len(layer.feeds) > 1}
        self.answers = {
            output.number: Answer(time, output, self.names(output.rows))
            for time, output in self.timed(records.Output)
            if hidden.isdisjoint(output.layers)
        }
        self.applied = {n for applied in self.all(records.Applied) for n in applied.norms}
        self.updates = list(self._updates())

    def timed(self, kind: type[Record]) -> list[tuple[int, Record]]:
        return self._by_type[kind]

    def all(self, kind: type[Record]) -> list[Record]:
        return [record for _, record in self._by_type[kind]]

    def merged(self, *kinds: type) -> list[tuple[int, Any]]:
        return sorted(entry for kind in kinds for entry in self._by_type[kind])

    @property
    def actions(self) -> records.Actions:
        return self.all(records.Actions)[0]

    def ancestors(self, answer: Answer) -> Iterator[Answer]:
        for parent in filter(None, map(self.answers.get, answer.output.parents)):
            yield parent
            yield from self.ancestors(parent)

    def feeding(self, heads: Collection[int]) -> list[records.Parameter]:
        """The parameters of the network that ends in those heads, in the order of first use."""
        return [p for _, p in sorted(self.parameters.items()) if not p.feeds.isdisjoint(heads)]

    def sketches(self, parameters: Sequence[records.Parameter]) -> tuple[Array, Array]:
        """The times [T] by which all of them were in use, and their sketches [T, parameters]."""
        numbers = [parameter.number for parameter in parameters]
        whole = [(t, w) for t, w in self.timed(records.Weights) if set(numbers) <= set(w.sketches)]
        table = [[weights.sketches[number] for number in numbers] for _, weights in whole]
        return np.array([time for time, _ in whole]), np.array(table)

    def is_optimized(self, answer: Answer) -> bool:
        """Not so a target network that is merely left attached to the graph."""
        return not self.applied or bool(self.applied & answer.output.layers)

    def site(self, layers: Collection[int], *operations: str) -> Site:
        """The line that first applies one of the operations to those heads, or else `backward`."""
        for operation in operations:
            for use in self.all(records.Use):
                if use.operation == operation and not use.layers.isdisjoint(layers):
                    return use.site
        return self.updates[0].backward.site

    def _updates(self) -> Iterator[Update]:
        rounds, began, shown, discarded = -1, 0, -1, self._discarded()
        for time, backward in self.timed(records.Backward):
            before, shown = shown, int(np.searchsorted(self.steps.shown_at, time))
            if shown != before:
                rounds, began = rounds + 1, time
            slopes = [
                (answer, slope)
                for answer, slope in self._added_up(backward.slopes)
                if not all((time, layer) in discarded for layer in answer.output.layers)
            ]
            yield Update(time, rounds, began, backward, slopes)

    def _discarded(self) -> set[tuple[int, int]]:
        """(time, parameter) of each gradient that was cleared before an optimizer saw it."""
        discarded, waiting = set(), defaultdict[int, list[int]](list)
        for time, event in self.merged(records.Backward, records.Applied):
            if isinstance(event, records.Applied):
                for number in event.norms:
                    waiting[number].clear()
                continue
            for number, carried in event.carried.items():
                if not carried and number in self.applied:
                    discarded |= {(earlier, number) for earlier in waiting.pop(number, ())}
                waiting[number].append(time)
        return discarded

    def _added_up(self, slopes: list[Slope]) -> list[tuple[Answer, Slope]]:
        """A batch that went through a network twice counts once, with its derivatives added."""
        merged: dict[Any, tuple[Answer, Slope]] = {}
        for slope in (slope for slope in slopes if slope.output in self.answers):
            answer = self.answers[slope.output]
            sources = tuple(parent.kind for parent in self.ancestors(answer))
            key = answer.kind, sources, answer.output.rows.tobytes(), answer.output.values.tobytes()
            if key in merged:
                answer, other = merged[key]
                gradient, bends = slope.gradient + other.gradient, slope.bends + other.bends
                coupled = slope.coupled or other.coupled
                slope = Slope(other.output, gradient, slope.probes, bends, coupled)
            merged[key] = answer, slope
        return list(merged.values())

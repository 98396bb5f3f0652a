"""What one learner did, with the answers of the actors that play for it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minirl.audit.recorder import records
from minirl.audit.recorder.records import Derivative, Site
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.world import World

Record = TypeVar("Record")


class Update(NamedTuple):
    """One call of `backward`. A *round* is a run of them with no env step in between."""

    time: int
    round: int
    round_began: int
    backward: records.Backward
    derivatives: list[tuple[Answer, Derivative]]
    applied: set[int]  # the parameters whose optimizer got this gradient


class Recording:
    def __init__(self, world: World, learner: int) -> None:
        self.world, self.learner, self.finished = world, learner, world.finished
        self.steps, self.names = world.steps, world.names
        self._by_type: dict[type, list[tuple[int, Any]]] = {}
        self.parameters = {parameter.number: parameter for parameter in self.all(records.Parameter)}
        # In its first pass, a hidden layer is recorded as a head.
        hidden = {number for number, layer in self.parameters.items() if len(layer.feeds) > 1}
        self.answers = {
            answer.output.number: answer
            for answer in world.answers
            if (answer.process == learner or answer.remote)
            and hidden.isdisjoint(answer.output.layers)
        }
        self.seen = self._seen(lambda process: process == learner)
        self.seen_elsewhere = self._seen(lambda process: process != learner)  # by other learners
        self.playing = self.steps.played_beside(np.flatnonzero(self.seen))
        self.applied = {n for applied in self.all(records.Applied) for n in applied.norms}
        self.updates = list(self._updates())

    def timed(self, kind: type[Record]) -> list[tuple[int, Record]]:
        if kind not in self._by_type:
            entries = self.world.entries(kind)
            self._by_type[kind] = [(t, r) for t, process, r in entries if process == self.learner]
        return self._by_type[kind]

    def all(self, kind: type[Record]) -> list[Record]:
        return [record for _, record in self.timed(kind)]

    def merged(self, *kinds: type) -> list[tuple[int, Any]]:
        return sorted(chain.from_iterable(map(self.timed, kinds)))

    @cached_property
    def actions(self) -> records.Actions:
        given = self.world.entries(records.Actions)[0][2]
        highest = self.steps.action.max(0)  # of a game that declares no space
        return (
            given._replace(sizes=(int(highest[0]) + 1,), high=highest)
            if 0 in given.sizes
            else given
        )

    @cached_property
    def operations(self) -> list[records.Operation]:
        """Those by which a loss's gradient reaches an answer, in the order in which they ran."""
        return sorted(
            one for one in self.all(records.Operation) if one.in_loss and one.has_gradient
        )

    def operations_on(self, layers: Collection[int]) -> list[records.Operation]:
        return [one for one in self.operations if any(own & {*layers} for own, _ in one.sources)]

    @cached_property
    def update_times(self) -> Array:
        return np.array([update.time for update in self.updates])

    def acting(self, answers: list[Answer]) -> list[Answer]:
        """Those of actors elsewhere, if it is they who play. They may also only evaluate."""
        remote = [answer for answer in answers if answer.remote]
        shown = np.concatenate([np.zeros(0, int), *(answer.observations for answer in remote)])
        return remote if self.playing[shown].sum() > self.playing.sum() / 20 else answers

    def shown_for_acting(self, answers: list[Answer]) -> Array:
        """Whether each observation was, and did not only lie in an update's batch by chance."""
        shown = np.full(len(self.steps.env), self.world.has_memory)  # which may replay a history
        for answer in answers:
            if np.mean(self.steps.stepped_at[answer.observations] > answer.time) > 0.5:
                shown[answer.observations] = True
        return shown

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
        sites = (
            one.site
            for name in operations
            for one in self.operations_on(layers)
            if one.name == name
        )
        return next(sites, self.updates[0].backward.site)

    def _seen(self, by: Callable[[int], bool]) -> Array:
        """Whether each observation was in a loss of those learners."""
        backwards = [b for _, process, b in self.world.entries(records.Backward) if by(process)]
        in_a_loss = {
            derivative.output for backward in backwards for derivative in backward.derivatives
        }
        seen = np.zeros(len(self.steps.env), bool)
        for answer in self.world.answers:
            if answer.output.number in in_a_loss:
                seen[answer.observations[answer.observations >= 0]] = True
        return seen

    def _updates(self) -> Iterator[Update]:
        rounds, began, shown, discarded = -1, 0, -1, self._discarded()
        stepped_at = np.sort(self.steps.stepped_at[self.playing])
        for time, backward in self.timed(records.Backward):
            before, shown = shown, int(np.searchsorted(stepped_at, time))
            if shown != before:
                rounds, began = rounds + 1, time
            derivatives = [
                (answer, derivative)
                for answer, derivative in self._added_up(backward.derivatives)
                if not all((time, layer) in discarded for layer in answer.output.layers)
            ]
            applied = {n for n in self.applied & {*backward.carried} if (time, n) not in discarded}
            yield Update(time, rounds, began, backward, derivatives, applied)

    def _discarded(self) -> set[tuple[int, int]]:
        """(time, parameter) of each gradient that its optimizer has not seen, or never will."""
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
        return discarded | {(t, n) for n in self.applied for t in waiting[n]}

    def _added_up(self, derivatives: list[Derivative]) -> list[tuple[Answer, Derivative]]:
        """A batch that went through a network twice counts once, with its derivatives added."""
        merged: dict[Any, tuple[Answer, Derivative]] = {}
        for derivative in (
            derivative for derivative in derivatives if derivative.output in self.answers
        ):
            answer = self.answers[derivative.output]
            sources = tuple(parent.kind for parent in self.ancestors(answer))
            arrays = answer.output.rows, answer.observations, answer.output.values
            key = answer.kind, sources, *(array.tobytes() for array in arrays)
            if key in merged:
                answer, other = merged[key]
                gradient, curvatures = (
                    derivative.gradient + other.gradient,
                    derivative.curvatures + other.curvatures,
                )
                coupled = derivative.coupled or other.coupled
                derivative = Derivative(
                    other.output, gradient, derivative.perturbations, curvatures, coupled
                )
            merged[key] = answer, derivative
        return list(merged.values())

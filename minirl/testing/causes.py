"""From the cells that went wrong to their causes: one bug should give one, and two bugs two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minirl.testing.foundations import TABLE, beneath
from minirl.testing.verdicts import BAD, UNREADABLE, Result

SEVERITY = "crash", "timeout", "fail", "inconclusive"


@dataclass
class Cause:
    first: Result  # the cell that shows it best
    alike: list[Result]  # that went wrong in the same way
    consequences: list[Result]  # that rest on one of those

    @property
    def cells(self) -> list[str]:
        return [result.cell for result in (self.first, *self.alike, *self.consequences)]


def trace(results: Sequence[Result]) -> list[Result]:
    """The same cells, in suite order. One whose foundation failed too points there, and has lost
    its own name: its evidence was gathered from a trainer that is already known to be wrong."""
    tracer = _Tracer(results)
    return [tracer.traced(result) for result in results]


def causes(traced: Sequence[Result]) -> list[Cause]:
    """Worst first: what cannot run, then earned names, then what the most cells show."""
    followed = {result.follows_from for result in traced if result.verdict in BAD}
    groups: dict[object, Cause] = {}
    for result in traced:
        if not result.follows_from and (result.verdict in BAD or result.cell in followed):
            same_check = result.check if result.observed and not result.faults else None
            key = same_check, result.verdict, result.diagnosis
            if key in groups:
                groups[key].alike.append(result)
            groups.setdefault(key, Cause(result, [], []))
    for cause in groups.values():
        roots = set(cause.cells)
        cause.consequences = [r for r in traced if r.follows_from in roots and r.verdict in BAD]

    def rank(cause: Cause) -> tuple[int, bool, int]:
        severity = (*SEVERITY, "known").index(cause.first.verdict)
        return severity, not cause.first.faults, -len(cause.cells)

    return sorted(groups.values(), key=rank)


def _is_wrong(result: Result) -> bool:
    """A crash of the library speaks for itself, and explains nothing else."""
    if result.verdict == "crash":
        return str(result.diagnosis).startswith(UNREADABLE)
    return result.verdict in ("fail", "inconclusive", "known") and result.observed is not None


def _features(result: Result) -> set[str]:
    return set(result.case.split("-"))  # the algorithm among them


class _Tracer:
    def __init__(self, results: Sequence[Result]) -> None:
        self.by_check: dict[str, list[Result]] = {}
        for result in results:
            if result.verdict == "pass" or _is_wrong(result):
                self.by_check.setdefault(result.check, []).append(result)
        self.wrong = list(filter(_is_wrong, results))
        # A cell follows only from one of a lower rank, so no two can follow from each other.
        self.rank = {
            result.cell: (len(beneath(result.check)), not result.faults, position)
            for position, result in enumerate(self.wrong)
        }

    def traced(self, result: Result) -> Result:
        root = result
        while _is_wrong(root) and (parent := self._parent(root)):
            root = parent
        if root is result or (result.faults and result.faults == root.faults):
            return result
        diagnosis = f"follows from {root.cell}"
        unnamed = replace(result, faults=[], lookalikes=[], fix=None, diagnosis=diagnosis)
        return replace(unnamed, follows_from=root.cell)

    def _parent(self, result: Result) -> Result | None:
        def passed(check: str) -> bool:
            if check in TABLE["dqn_only"] and "dqn" not in _features(result):
                return True
            found = self._nearest(check, result)
            return found is not None and found.verdict == "pass"

        candidates = [self._nearest(check, result) for check in beneath(result.check, passed)]
        if not result.faults:  # a fault that has been named may give exactly these numbers
            candidates += [
                other
                for other in self.wrong
                if _features(other) <= _features(result)
                if other.check == result.check or set(other.faults) & set(result.lookalikes)
            ]
        if result.faults and result.check.startswith("audit_"):  # a formula outweighs a mere miss
            candidates = [other for other in candidates if other and other.faults]
        lower = [c for c in candidates if c and self.rank[c.cell] < self.rank[result.cell]]
        return min(lower, key=lambda other: self.rank[other.cell], default=None)

    def _nearest(self, check: str, result: Result) -> Result | None:
        """That check in the result's case, or else in the one with the most of its features."""
        simpler = [r for r in self.by_check.get(check, []) if _features(r) <= _features(result)]
        return max(simpler, key=lambda other: len(_features(other)), default=None)

"""From the cells that went wrong to their causes: one bug should give one, and two bugs two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from minirl.rules.catalogue import RULES, faults
from minirl.rules.result import BAD, Result, show


@dataclass
class Cause:
    first: Result  # the cell that shows it best
    alike: list[Result] = field(default_factory=list)  # that went wrong in the same way
    consequences: list[Result] = field(default_factory=list)  # that rest on one of those

    @property
    def results(self) -> list[Result]:
        return [self.first, *self.alike, *self.consequences]

    @property
    def title(self) -> str:
        return f"{self.first.verdict.upper()} {self.first.cell}: {self.first.diagnosis}"

    def lines(self) -> dict[str, str]:
        """What every kind of report says below the title, by label."""
        first = self.first
        tolerance = f"  (within {first.tolerance:.2g})" if first.tolerance else ""
        signature = first.signatures.get(first.faults[0], "") if first.faults else ""
        lines = {
            "rule": first.sentence,
            "method": first.method if first.observed else "",
            "found": show(first.observed),
            "right": show(first.expected) + tolerance,
            "the fault": f"gives {show(signature)}" if signature else "",
            "so would" if first.faults else "could be": "; ".join(first.lookalikes),
            "example": first.example,
            "fix": first.fix,
            "also in": " ".join(result.cell for result in self.alike),
            "explains": " ".join(result.cell for result in self.consequences),
            "where": first.where,
            "line": first.line,
            "trail": first.trail,
            "rerun": first.rerun,
            "details": first.details.rstrip(),
        }
        return {label: text for label, text in lines.items() if text}


def causes(traced: Sequence[Result]) -> list[Cause]:
    """Worst first: what cannot run, then earned names, then other failures, then what is unread."""
    wrong = {r.cell: r for r in traced if r.verdict in BAD or r.is_obstacle}
    groups: dict[object, Cause] = {}
    cause_of: dict[str, Cause] = {}
    for result in wrong.values():
        if result.follows_from not in wrong:  # it may follow from a known failure
            # Failures without a name are alike only within one rule.
            is_unnamed = result.observed and not (result.faults or result.follows_from)
            key = result.rule if is_unnamed else None, result.verdict, result.diagnosis
            cause = cause_of[result.cell] = groups.setdefault(key, Cause(result))
            if cause.first is not result:
                cause.alike.append(result)
    for result in traced:
        if result.follows_from in wrong and result.verdict != "known":
            root = str(result.follows_from)
            while root not in cause_of:
                root = str(wrong[root].follows_from)
            cause_of[root].consequences.append(result)

    def rank(cause: Cause) -> tuple[int, bool, bool]:
        first = cause.first
        return (*BAD, "unread").index(first.verdict), not first.faults, not first.core

    return sorted(groups.values(), key=rank)


def trace(results: Sequence[Result]) -> list[Result]:
    """The same cells. One whose foundation failed too points there. A probe then loses its own
    name: its evidence was gathered from a trainer that is already known to be wrong."""
    tracer = _Tracer(results)
    return [tracer.traced(result) for result in results]


def beneath(result: Result, stops_at: Callable[[str], bool] = lambda _: False) -> set[str]:
    """The result's rule, what it rests on, what those rest on, and so on."""
    found, frontier = {result.rule}, [result.rule]
    while frontier:
        if rule := RULES.get(frontier.pop()):
            below = rule.rests_on + (() if result.evidence == "audit" else rule.probes_rest_on)
            new = {name for name in set(below) - found if not stops_at(name)}
            found |= new
            frontier += new
    return found


def _is_wrong(result: Result) -> bool:
    """A crash has observed nothing: it speaks for itself, and explains nothing else."""
    is_miss = result.verdict in (*BAD, "known") or (result.is_obstacle and result.attempts > 0)
    return is_miss and bool(result.observed)


def _explained_by(result: Result) -> set[str]:
    """The names of the faults that its own bring along."""
    own = (fault for fault in vars(faults).values() if fault.name in result.faults)
    return {getattr(faults, key).name for fault in own for key in fault.explains}


def _features(result: Result) -> set[str]:
    return set(result.case.split("-"))  # the algorithm among them


class _Tracer:
    def __init__(self, results: Sequence[Result]) -> None:
        self.by_rule: dict[str, list[Result]] = {}
        for result in results:
            if result.verdict == "pass" or _is_wrong(result):
                self.by_rule.setdefault(result.rule, []).append(result)
        self.wrong = list(filter(_is_wrong, results))
        # A cell follows only from one of a lower rank, so no two can follow from each other.
        self.rank = {
            r.cell: (not _explained_by(r), len(beneath(r)), not r.faults, position)
            for position, r in enumerate(self.wrong)
        }

    def traced(self, result: Result) -> Result:
        root = result
        while _is_wrong(root) and (parent := self._parent(root)):
            root = parent
        if root is result or (result.faults and result.faults == root.faults):
            return result
        if result.evidence != "audit":
            diagnosis = f"follows from {root.cell}"
            result = replace(result, faults=(), lookalikes=(), fix="", diagnosis=diagnosis)
        return replace(result, follows_from=root.cell)

    def _parent(self, result: Result) -> Result | None:
        algorithm = result.case.partition("-")[0]

        def is_sound(rule: str) -> bool:
            if algorithm and algorithm not in RULES[rule].algorithms:
                return True
            found = self._nearest(rule, result)
            # A training may be spoilt by what no cell has looked at, and a formula may not.
            return found.verdict == "pass" if found else result.evidence == "audit"

        nearest = (self._nearest(rule, result) for rule in beneath(result, is_sound))
        candidates = [other for other in nearest if other and other.cell in self.rank]
        simpler = [other for other in self.wrong if _features(other) <= _features(result)]
        candidates += [other for other in simpler if _explained_by(other) & set(result.faults)]
        if not result.faults:  # a fault that has been named may give exactly these numbers
            candidates += [
                other
                for other in simpler
                if other.rule == result.rule or set(other.faults) & set(result.lookalikes)
            ]
        if result.faults and result.evidence == "audit":  # a formula outweighs a mere miss
            candidates = [other for other in candidates if other.faults]
        lower = [other for other in candidates if self.rank[other.cell] < self.rank[result.cell]]
        return min(lower, key=lambda other: self.rank[other.cell], default=None)

    def _nearest(self, rule: str, result: Result) -> Result | None:
        """That rule in the result's case, or else in the one with the most of its features."""
        simpler = [r for r in self.by_rule.get(rule, []) if _features(r) <= _features(result)]
        return max(simpler, key=lambda other: len(_features(other)), default=None)

"""What an audit or a check has found: its cells, their causes, and the exit code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, get_args

from minirl.rules.causes import Cause, causes
from minirl.rules.result import BAD, Result, Verdict
from minirl.rules.settings import Reading

Outcome = Literal["pass", "fail", "xfail", "skip"]  # of a test
LISTED_CELLS = 4  # a note counts any more than that


@dataclass(frozen=True)
class Report:
    title: str
    results: Sequence[Result] = ()  # traced, and in the catalogue's order
    settings: Sequence[Reading] = ()
    heading: Sequence[str] = ()  # what ran, and under what conditions
    trouble: str | None = None  # why the run did not come to its end
    output: str = ""  # the end of the trainer's own output, if there was trouble
    require: int = 0  # cells that must pass
    about: Mapping[str, Any] = field(default_factory=dict)  # further facts, for the JSON

    @cached_property
    def problems(self) -> list[Cause]:
        """The causes, and then what kept core rules from being read."""
        return causes(self.results)

    @cached_property
    def shown(self) -> set[str]:
        """The cells that are listed under a problem."""
        return {result.cell for cause in self.problems for result in cause.results}

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause in self.problems if cause.first.verdict in BAD]

    @property
    def shortfall(self) -> str | None:
        """Why the run is no success, whatever its cells say."""
        passed = sum(result.verdict == "pass" for result in self.results)
        if self.trouble:
            return self.trouble
        if passed < self.require:
            return f"{passed} passed, and --require asks for {self.require}."
        return None if passed or self.problems else "Nothing passed, so nothing is shown to work."

    @property
    def exit_code(self) -> int:
        if any(result.verdict == "fail" for result in self.results):
            return 1
        return 3 if self.problems or self.shortfall else 0

    @property
    def tally(self) -> str:
        counts = Counter(result.verdict for result in self.results)
        return ", ".join(f"{counts[word]} {word}" for word in get_args(Verdict) if counts[word])

    def notes(self) -> list[str]:
        """On the cells that were not judged, with the commonest reason first, and on known ones."""
        reasons: dict[tuple[str, str], list[str]] = {}
        for result in self.results:
            why = None
            if result.verdict == "known":
                why = "known", f"{result.diagnosis} ({result.known})"
            elif result.verdict == "pass" and result.known:
                why = "listed as known, but passes", result.known
            elif result.verdict in ("unread", "unsupported"):
                fix = f". {result.fix}" if result.fix else ""
                why = (
                    None if result.cell in self.shown else (result.verdict, result.diagnosis + fix)
                )
            if why:
                reasons.setdefault(why, []).append(result.cell)
        return [
            f"{word} ({' '.join(cells) if len(cells) <= LISTED_CELLS else len(cells)}): {reason}"
            for (word, reason), cells in sorted(reasons.items(), key=lambda item: -len(item[1]))
        ]

    def matrix(self) -> tuple[list[str], dict[str, dict[str, Result]]]:
        """The cases and {rule: {case: result}}, without the cases that are wholly unsupported."""
        cases = {result.case for result in self.results if result.verdict != "unsupported"}
        rows: dict[str, dict[str, Result]] = {}
        for result in self.results:
            if result.case in cases:
                rows.setdefault(result.rule, {})[result.case] = result

        def rank(case: str) -> tuple[bool, str, int, str]:
            return not case.startswith("ppo"), case.partition("-")[0], case.count("-"), case

        return sorted(cases, key=rank), rows

    def outcome(self, result: Result) -> tuple[Outcome, str]:
        """Of the cell's test, with its message. Only the first cell of each cause fails."""
        for cause in self.problems:
            if result.cell == cause.first.cell:
                lines = [f"{label}: {text}" for label, text in cause.lines().items()]
                return "fail", "\n".join([f"{result.verdict}: {result.diagnosis}", *lines])
            if result.cell in (other.cell for other in cause.results):
                return "xfail", f"it has the cause of {cause.first.cell}"
        if result.verdict == "known":
            return "xfail", str(result.known)
        if result.verdict == "pass":
            return "pass", ""
        return "skip", f"{result.verdict}: {result.diagnosis}"

    def as_json(self) -> dict[str, Any]:
        return {
            "causes": [_cause_as_json(cause) for cause in self.causes],
            "exit_code": self.exit_code,
            "trouble": self.shortfall,
            **self.about,
            "settings": {setting.name: setting.value for setting in self.settings},
            "results": [_as_json(result) for result in self.results],
        }


def _as_json(result: Result) -> dict[str, Any]:
    return {each.name: getattr(result, each.name) for each in fields(Result)}


def _cause_as_json(cause: Cause) -> dict[str, Any]:
    wrong = [result for result in cause.results if result.verdict in BAD]
    rules, cells = dict.fromkeys(r.rule for r in wrong), [result.cell for result in wrong]
    return _as_json(cause.first) | {"rules": list(rules), "cells": cells}

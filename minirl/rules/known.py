"""The user's file of accepted failures: lines of `RULE CASE  # reason`, with wildcards."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import NamedTuple

from minirl.errors import SettingsError
from minirl.rules.catalogue import ALGORITHMS, RULES
from minirl.rules.result import BAD, Result
from minirl.rules.settings import SETTINGS

FEATURES = "masked", "recurrent", "3step", "prioritized", "2learners", "2actors"
# What may follow the algorithm in a case's name.
ENDINGS = ["".join(words) for words in product(*(("", f"-{word}") for word in FEATURES))]


class Known(NamedTuple):
    rule: str
    case: str
    reason: str

    def covers(self, rule: str, case: str) -> bool:
        return fnmatchcase(rule, self.rule) and fnmatchcase(case, self.case)


def read_known(path: Path, own_settings: Collection[str] = ()) -> list[Known]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise SettingsError(f"cannot read the known failures in {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again as UTF-8") from None
    entries = []
    for number, line in enumerate(lines, start=1):
        patterns, _, reason = line.partition("#")
        match patterns.split():
            case []:
                continue
            case [rule, case]:
                entries.append(Known(rule, case, reason.strip() or f"listed in {path.name}"))
            case _:
                raise SettingsError(f"{path}:{number}: write `RULE CASE  # reason`, not {line!r}")
        if not _can_match(entries[-1], own_settings):
            raise SettingsError(
                f"{path}:{number}: `{rule} {case}` matches nothing. `minirl check --list` shows "
                "the rules, and the changelog those that were renamed"
            )
    return entries


def accepted(result: Result, known: Sequence[Known], *cases: str) -> Result:
    """The result with the user's reason, if its rule is listed for one of these cases."""
    entry = next((each for each in known for case in cases if each.covers(result.rule, case)), None)
    if entry is None:
        return result
    is_miss = result.verdict in BAD or (result.is_obstacle and result.attempts > 0)
    return replace(result, known=entry.reason, verdict="known" if is_miss else result.verdict)


def _can_match(entry: Known, own_settings: Collection[str]) -> bool:
    """In either command, so that one file serves both."""
    algorithms = {name: rule.algorithms for name, rule in RULES.items()}
    algorithms |= {f"expect_{name}": ALGORITHMS for name in [*SETTINGS, *own_settings]}
    return any(
        entry.covers(rule, algorithm + ending)
        for rule in algorithms
        for algorithm, ending in product(algorithms[rule], ENDINGS)
    )

"""The caller's own file of expected failures: lines of `CHECK CASE  # reason`, with wildcards."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Known(NamedTuple):
    check: str
    case: str
    reason: str

    def covers(self, check: str, case: str) -> bool:
        return fnmatchcase(check, self.check) and fnmatchcase(case, self.case)


def read_known(path: Path, cells: Sequence[tuple[str, str]], listing: str) -> list[Known]:
    """Raises ValueError, naming the line, for an entry that is malformed or matches nothing.

    `cells` are what an entry may match, and `listing` is what shows them.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read the known failures in {path}: {error}") from None
    entries = []
    for number, line in enumerate(lines, start=1):
        patterns, _, reason = line.partition("#")
        match patterns.split():
            case []:
                continue
            case [check, case]:
                entries.append(Known(check, case, reason.strip() or f"listed in {path.name}"))
            case _:
                raise ValueError(f"{path}:{number}: write `CHECK CASE  # reason`, not {line!r}.")
        if not any(entries[-1].covers(*cell) for cell in cells):
            raise ValueError(f"{path}:{number}: `{check} {case}` matches nothing. See `{listing}`.")
    return entries


def reason_for(entries: Sequence[Known], check: str, case: str) -> str | None:
    return next((entry.reason for entry in entries if entry.covers(check, case)), None)

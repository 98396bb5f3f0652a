"""How a check judges what it saw. A name is earned by a signature, a fact or a control."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from minirl.errors import warn
from minirl.rules import Fault, Readings
from minirl.testing.protocol import Unsupported
from minirl.testing.signatures import distance
from minirl.testing.verdicts import Finding, Miss


class Judge:
    findings: list[Finding]  # every comparison so far

    def expect(
        self,
        observed: Readings,
        expected: Readings,
        within: float,
        wrong: Mapping[Fault, Readings | Sequence[Readings]] | None = None,
        *,
        final: bool = False,
    ) -> None:
        """Each reading must be within a tolerance. `wrong` has the *signatures* of known faults,
        one or several each, which are worked out without the observation.

        A miss earns another attempt, unless it is `final`: no luck and no training could fix it.
        """
        known = {}
        for fault, given in (wrong or {}).items():
            options = [given] if isinstance(given, Mapping) else given
            if any(_is_copied(option, observed) for option in options):
                warn(f"{fault.name!r} is not named: its signature is the observation itself")
            else:
                known[fault] = _plain(min(options, key=lambda option: distance(observed, option)))
        observed, expected = _plain(observed), _plain(expected)
        finding = Finding(expected, observed, within, known)
        self.findings.append(finding)
        if not distance(observed, expected) <= within:
            raise Miss(replace(finding, faults=matching(observed, known, within)), final)

    def require(
        self,
        holds: bool,
        expected: str,
        observed: str,
        fault: Fault | None = None,
        *,
        final: bool = True,
    ) -> None:
        """A condition. `fault` says no more than the *fact* of its breach does.

        A breach that is not `final` may be luck, and so is no fact: it only hints at the fault.
        """
        finding, faults = Finding(expected, observed), [fault] if fault else []
        self.findings.append(finding)
        if not holds:
            named = (
                replace(finding, faults=faults) if final else replace(finding, lookalikes=faults)
            )
            raise Miss(named, final)

    @contextmanager
    def blaming(self, fault: Fault, control: Callable[[], object]) -> Iterator[None]:
        """A miss in this block gets the name if the *control* passes. That is the same experiment
        without the one thing that the fault needs, and it runs only after a miss."""
        try:
            yield
        except Miss as miss:
            judged = len(self.findings)
            try:
                control()
            except (Miss, Unsupported):
                raise miss from None
            assert len(self.findings) > judged, "the control judged nothing"
            raise Miss(replace(miss.finding, faults=[fault], lookalikes=[]), miss.final) from None


def _is_copied(signature: Readings, observed: Readings) -> bool:
    """`min` and `max` hand back the very object, so a clamp of the observation shows too."""
    numbers = ((signature[name], observed[name]) for name in signature)
    return signature is observed or any(a is b and isinstance(a, float) for a, b in numbers)


def _plain(readings: Readings) -> Readings:
    return {name: float(number) for name, number in readings.items()}


def matching(observed: Readings, known: dict[Fault, Readings], within: float) -> list[Fault]:
    """A faulty learner's targets are often noisier than a right one's, so it gets more room."""
    return [fault for fault, wrong in known.items() if distance(observed, wrong) <= 1.5 * within]

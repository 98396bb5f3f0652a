"""Tonight's seeds against an accepted baseline's. docs/nightly.md states the procedure.

As in rliable (Agarwal et al., 2021), seeds are summed up by their interquartile mean, with an
interval. As Colas et al. (2018, 2019) advise, the test is of Welch's kind and not a bootstrap,
which is too sure on few seeds, and a power analysis says how many it would take.
"""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats

from minirl.errors import JobError
from minirl.nightly.scores import POINTS, Curve
from minirl.store.checkpoint import write_text

FALSE_ALARMS = 1 / 50  # of the nights, for a whole file of jobs
LOOKS, MEASURES = 2, ("final score", "learning speed")
PASS_CONFIDENCE, POWER = 0.95, 0.8
TRIM, FEWEST_SEEDS = 0.25, 3
SLACK = 0.1  # of the baseline's steps, which a curve may lack at either end

Verdict = Literal["passed", "failed", "undecided"]


class Seed(NamedTuple):
    score: float
    curve: Curve


@dataclass(frozen=True)
class Baseline:
    seeds: list[Seed]
    date: str
    commit: str
    score: str | None = None  # its name in the job

    @property
    def steps(self) -> Any:
        """[POINTS]. A later run is judged over these, however long it is."""
        starts, ends = self._spans(self.seeds)
        return np.linspace(starts.min(), ends.max(), POINTS)

    def require_cover(self, seeds: Sequence[Seed]) -> None:
        """Or else a curve would be judged by steps at which it has no score."""
        (starts, ends), slack = self._spans(self.seeds), SLACK * np.ptp(self.steps)
        for start, end in self._spans(seeds).T:
            if start > starts.max() + slack or end < ends.min() - slack:
                raise JobError(
                    f"a seed has scores from step {start:g} to {end:g}, and the baseline's from "
                    f"{starts.max():g} to {ends.min():g}. If that is meant, --accept a new one"
                )

    @staticmethod
    def _spans(seeds: Sequence[Seed]) -> Any:
        return np.array([(seed.curve[0][0], seed.curve[-1][0]) for seed in seeds]).T

    def on_steps(self, seeds: Sequence[Seed]) -> Any:
        """[seeds, POINTS]. A curve that ends sooner keeps its last score."""
        return np.array([np.interp(self.steps, *np.transpose(seed.curve)) for seed in seeds])

    def measures(self, seeds: Sequence[Seed]) -> Any:
        """[2, seeds]. The speed of learning is the area under the curve, as a mean score."""
        return np.array([[seed.score for seed in seeds], self.on_steps(seeds).mean(1)])

    @property
    def rise(self) -> float:
        """From its first score to its best, which is the unit of a tolerance."""
        curve = stats.trim_mean(self.on_steps(self.seeds), TRIM)
        final = stats.trim_mean([seed.score for seed in self.seeds], TRIM)
        return float(max(final, curve.max()) - curve[0])

    def band(self) -> list[list[float]]:
        """[steps, lower quartile, upper quartile]."""
        quartiles = np.quantile(self.on_steps(self.seeds), [0.25, 0.75], axis=0)
        return list(np.c_[self.steps, quartiles.T].round(6).tolist())

    def write(self, path: Path) -> None:
        rises = [seed.score > seed.curve[0][1] for seed in self.seeds]
        if not (self.rise > 0 and np.mean(rises) > 1 - TRIM):
            raise JobError("the score rises on too few of these seeds for them to be a baseline")
        write_text(path, json.dumps(asdict(self)) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
            baseline = cls(**saved | {"seeds": [Seed(*seed) for seed in saved["seeds"]]})
            assert baseline.rise > 0
        except FileNotFoundError:
            raise JobError(f"there is no baseline at {path} yet: run once with --accept") from None
        except (OSError, ValueError, LookupError, TypeError, AssertionError):
            raise JobError(f"{path} is no baseline: name another file, or remove it") from None
        return baseline


@dataclass(frozen=True)
class Comparison:
    """Of one measure. A change is tonight's interquartile mean less the baseline's."""

    measure: str
    verdict: Verdict
    baseline: float
    change: float
    interval: tuple[float, float]  # of the change. It passes if the lower end is within `allowed`.
    allowed: float
    factor: float  # how many times the seeds it would take to decide

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.measure} {self.verdict}: {self.baseline + self.change:.4g} against the "
            f"baseline's {self.baseline:.4g}, a change of {self.change:+.3g} (90% interval "
            f"{low:+.3g} to {high:+.3g}), where {-self.allowed:+.3g} is allowed"
        )


def judge(
    baseline: Baseline,
    tonight: Sequence[Seed],
    with_extra_seeds: Callable[[], Sequence[Seed]],
    tolerance: float,
    jobs: int,
) -> list[Comparison]:
    """The whole procedure: a second look if the first is undecided, and never a third."""
    first = compare(baseline, tonight, tolerance, jobs)
    if verdict_of(first) != "undecided":
        return first
    return compare(baseline, with_extra_seeds(), tolerance, jobs)


def compare(
    baseline: Baseline, tonight: Sequence[Seed], tolerance: float, jobs: int
) -> list[Comparison]:
    """One look. `jobs` is how many in the file have a baseline, and so share the false alarms."""
    baseline.require_cover(tonight)
    alpha, allowed = FALSE_ALARMS / (jobs * len(MEASURES) * LOOKS), tolerance * baseline.rise
    pairs = zip(
        MEASURES, baseline.measures(tonight), baseline.measures(baseline.seeds), strict=True
    )
    return [_compare(name, new, old, allowed, alpha) for name, new, old in pairs]


def verdict_of(comparisons: Sequence[Comparison]) -> Verdict:
    found = {one.verdict for one in comparisons}
    return "failed" if "failed" in found else "undecided" if "undecided" in found else "passed"


def seeds_needed(comparisons: Sequence[Comparison], seeds: int) -> int:
    """In place of `seeds`, for tonight and for a new baseline, if the changes are as they seem."""
    factor = max(one.factor for one in comparisons if one.verdict == "undecided")
    return max(FEWEST_SEEDS, seeds + 1, math.ceil(seeds * factor))


def _compare(name: str, new: Any, old: Any, allowed: float, alpha: float) -> Comparison:
    centre = float(stats.trim_mean(old, TRIM))
    change = float(stats.trim_mean(new, TRIM)) - centre
    if min(len(new), len(old)) < FEWEST_SEEDS:
        return Comparison(name, "undecided", centre, change, (-math.inf, math.inf), allowed, 1)
    with warnings.catch_warnings(action="ignore"):  # every seed may have the same score
        test = stats.ttest_ind(new, old, equal_var=False, trim=TRIM)  # Yuen's
        to_pass, to_fail, for_power = (
            float(np.nan_to_num(test.confidence_interval(2 * level - 1).high - change))
            for level in (PASS_CONFIDENCE, 1 - alpha, POWER)
        )
    verdict: Verdict = "undecided"
    if change - to_pass >= -allowed:
        verdict = "passed"
    elif change + to_fail < 0:
        verdict = "failed"
    # An interval narrows as the square root of the seeds, until it clears one of the two limits.
    ways = [(to_pass, change + allowed), (to_fail, -change)]
    factor = min(((width + for_power) / room) ** 2 for width, room in ways if room > 0)
    interval = change - to_pass, change + to_pass
    return Comparison(name, verdict, centre, change, interval, allowed, factor)

"""A file of jobs, checked before anything runs. minirl's are also presets for `minirl train`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from minirl.core.settings import Count, Natural, Positive, Range, Settings
from minirl.errors import SettingsError
from minirl.store.runfiles import read_settings
from minirl.testing.suites import suite_path

PROFILES = "cpu", "weekly", "trials", "gpu-quick", "gpu", "multi-gpu"  # of minirl's own jobs
DEFAULT_SEEDS = 5
TEXTS = "profile", "source", "measured", "scales", "baseline", "scores", "score", "step"
OF_A_COMMAND = "scores", "score", "step", "min_steps"
OF_THE_TRAINER = "stop_early", "margin", "milestone", "recent_episodes", "episodes", "greedy"


@dataclass(frozen=True, kw_only=True)
class NightlyJob(Settings):
    """docs/nightly.md describes the fields. Paths are relative to `home`."""

    name: str
    home: str = "."  # the folder of its file
    gated_jobs: Count = 1  # those of that file that have a baseline
    profile: str = "cpu"
    seeds: tuple[Natural, ...] = tuple(range(DEFAULT_SEEDS))
    gpus: Natural = 0  # for each seed
    max_minutes: Positive = 360  # of each seed
    depends_on: tuple[str, ...] | None = None  # files, beside the Python files under `home`
    audit: tuple[str, ...] | None = None  # the options of an audit that comes first

    threshold: float | None = None
    source: str | None = None  # where the threshold comes from
    measured: str | None = None  # the hardware on which it was met; None: it is provisional
    misses_allowed: Natural = 0  # of the seeds
    must_miss: bool = False  # a control, which lacks something that the task needs
    baseline: str | None = None  # the file of the accepted one
    tolerance: Annotated[float, Range(0, 1, above=True)] = 0.1  # of the baseline's rise in score

    command: tuple[str, ...] | None = None
    scores: str | None = None  # a pattern for its files, inside its folder
    score: str | None = None  # the tag, column or key in them
    step: str | None = None
    min_steps: Natural = 0  # that its scores must reach

    settings: dict[str, Any] = field(default_factory=dict)  # of minirl's trainer
    stop_early: bool = False  # once recent episodes reach the threshold; or else use all the steps
    margin: float = 0  # by which those must exceed it first, since their mean may be lucky
    milestone: tuple[float, float] | None = None  # from these steps on, give up below this score
    recent_episodes: Annotated[int, Range(1, 100)] = 20  # in that mean
    episodes: Count = 20  # that the saved policy plays
    greedy: bool = True  # in those episodes
    scales: str | None = None  # the same job with one learner, to compare speeds with
    rotates: bool = False  # the envs of such jobs take turns, one a night
    smoke: bool = False  # it has been cut down to a few steps

    @classmethod
    def _explain_unknown(cls, name: str, names: list[str]) -> str:
        return super()._explain_unknown(name, names).replace("NightlyJob has no setting", "no key")

    def problems(self) -> Iterator[str]:
        for name in TEXTS:
            if not isinstance(value := getattr(self, name), str | None) or value == "":
                yield f"{name} must be text, not {value!r}"
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            yield f"seeds must be a count or a list of different numbers, not {list(self.seeds)}"
        elif self.misses_allowed >= len(self.seeds):
            yield "misses_allowed must be less than the number of seeds"
        if self.threshold is None and self.baseline is None:
            yield "give it a threshold, a baseline or both, or else it could never fail"
        if self.must_miss and (self.baseline or self.misses_allowed):
            yield "must_miss goes with neither a baseline nor misses_allowed"
        on_threshold = "misses_allowed", "must_miss", "source"
        yield from self.needs(self.threshold is not None, "threshold", *on_threshold)
        yield from self.needs(self.stop_early, "stop_early", "margin")
        yield from self.needs(self.baseline, "baseline", "tolerance")
        yield from self.needs(self.command, "command", *OF_A_COMMAND)
        yield from self.needs(self.settings, "settings", *OF_THE_TRAINER)
        if bool(self.command) == bool(self.settings):
            yield "give it either a command or the settings of minirl's trainer"
        elif self.command:
            yield from self._problems_of_command(self.command)
        elif self.stop_early and (self.baseline or self.threshold is None):
            yield "stop_early needs a threshold and no baseline, whose curves must be whole"

    def _problems_of_command(self, command: tuple[str, ...]) -> Iterator[str]:
        for name, use in {"{seed}": "takes its seed", "{out}": "writes its scores"}.items():
            if not any(name in word for word in command):
                yield f"command must hold {name}, where it {use}"
        pattern = Path(str(self.scores))
        if self.scores is None or pattern.anchor or {"..", "{out}"} & {*pattern.parts}:
            yield 'scores must name files inside the folder {out}, as in scores = "*monitor.csv"'
        elif any("**" in part != "**" for part in pattern.parts):
            yield 'in scores, ** must stand alone, as in "**/*.csv"'
        elif not (self.score or pattern.name.endswith("monitor.csv")):
            yield "score must name the tag, column or key that holds the score"

    def folder(self, out: Path, seed: int) -> Path:
        return out / self.name / f"{'smoke' if self.smoke else 'seed'}-{seed}"

    @property
    def learners(self) -> int:
        return int(self.settings.get("learners", 1))

    @property
    def extra_seeds(self) -> list[int]:
        """As many again, for a baseline and for a doubtful night."""
        return [max(self.seeds) + 1 + index for index in range(len(self.seeds))]


def read_jobs(path: Path) -> dict[str, NightlyJob]:
    """Raises one error for all that is wrong in the file."""
    tables, jobs = read_settings(path), {}
    recipes, listed = tables.pop("recipes", {}), tables.pop("jobs", {})
    problems = [f"{key} belongs under a heading such as [jobs.my-job]" for key in tables]
    if not (isinstance(listed, dict) and isinstance(recipes, dict) and listed):
        raise SettingsError(f"{path} has no jobs: each begins with a line such as [jobs.my-job]")
    for name in listed:
        try:
            table = _resolve(name, recipes | listed, ())
            jobs[name] = _job(name, table, path.resolve().parent)
        except SettingsError as error:
            problems += [f"job {name}: {problem}" for problem in error.problems]
    files = Counter(Path(job.home, job.baseline).resolve() for job in jobs.values() if job.baseline)
    problems += [f"several jobs have baseline = '{file}'" for file in files if files[file] > 1]
    unknown = (job for job in jobs.values() if job.scales not in (None, *listed))
    problems += [f"job {job.name}: scales must name a job, not {job.scales!r}" for job in unknown]
    if problems:
        raise SettingsError(*(f"{path}: {problem}" for problem in problems))
    gated = max(1, sum(job.baseline is not None for job in jobs.values()))
    return {name: replace(job, gated_jobs=gated) for name, job in jobs.items()}


def _resolve(name: str, known: dict[str, Any], inside: tuple[str, ...]) -> dict[str, Any]:
    """A table starts from those that it is `like`, in order."""
    table = known.get(name)
    if not isinstance(table, dict) or name in inside:
        raise SettingsError(f"like must name another job or recipe, and {name!r} is none")
    for key, kind in {"like": list, "settings": dict}.items():
        if not isinstance(table.get(key, kind()), kind):
            raise SettingsError(f"{key} must be a {'list' if kind is list else 'table'}")
    parts = [*(_resolve(str(one), known, (*inside, name)) for one in table.get("like", [])), table]
    settings = {key: x for part in parts for key, x in part.get("settings", {}).items()}
    fields = {key: x for part in parts for key, x in part.items() if key != "like"}
    return fields | {"measured": table.get("measured"), "settings": settings}  # each earns its own


def _job(name: str, table: dict[str, Any], home: Path) -> NightlyJob:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise SettingsError("its name becomes a folder's, so use only letters, digits, - and _")
    if reserved := {"name", "home", "gated_jobs", "smoke"} & table.keys():
        raise SettingsError(f"no key {reserved.pop()!r}")
    if isinstance(table.get("audit"), bool):
        table["audit"] = [] if table["audit"] else None
    for key in "command", "audit", "depends_on":
        words = [] if table.get(key) is None else table[key]
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise SettingsError(f'{key} must be a list of words in quotes, as in ["a", "1"]')
    if type(table.get("seeds")) is int:
        table["seeds"] = range(min(table["seeds"], 10_000))
    elif not isinstance(table.get("seeds", []), list):
        raise SettingsError(f"seeds must be a count or a list, not {table['seeds']!r}")
    if settings := table["settings"]:
        device = str(settings.setdefault("device", "cuda" if table.get("gpus") else "cpu"))
        needed = {"cpu": 0, "cuda": settings.get("learners", 1)}.get(device, 1)
        if device not in ("cpu", "cuda", "cuda:0") or table.setdefault("gpus", needed) != needed:
            raise SettingsError(
                "settings.device must be cpu with no gpus, cuda with a GPU for each learner, or "
                "cuda:0 with one for all"
            )
    return NightlyJob(name=name, home=str(home), **table)


def nightly_jobs() -> dict[str, NightlyJob]:
    return read_jobs(suite_path("nightly") / "jobs.toml")


def preset_settings(name: str) -> dict[str, Any]:
    jobs = nightly_jobs()
    if name not in jobs:
        raise SettingsError(f"there is no preset {name!r}. Choose from {', '.join(jobs)}")
    return {key: x for key, x in jobs[name].settings.items() if (key, x) != ("device", "cpu")}

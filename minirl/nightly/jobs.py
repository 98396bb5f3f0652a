"""The jobs of nightly/jobs.toml. Their settings are also presets for `minirl train`."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl.errors import SettingsError
from minirl.testing.suites import suite_path

CPU_PROFILES = ("cpu", "weekly", "trials")
PROFILES = (*CPU_PROFILES, "gpu-quick", "gpu", "multi-gpu")


@dataclass(frozen=True, kw_only=True)
class NightlyJob:
    name: str
    profile: str
    settings: dict[str, Any]  # as in a settings file: algorithm, env, steps and the config's fields
    seeds: list[int]
    threshold: float
    source: str  # where the threshold comes from
    measured: str | None = None  # the hardware on which it was met; None: it is provisional
    misses_allowed: int = 0  # of the seeds
    must_miss: bool = False  # a control, which lacks something that the task needs
    stop_early: bool = True  # once recent episodes reach the threshold; or else use all the steps
    margin: float = 0  # by which those must exceed it first, since their mean may be lucky
    milestone: list[float] | None = None  # [steps, score]: from then on, give up below that score
    recent_episodes: int = 20  # in that mean, at most 100
    episodes: int = 20  # that the saved policy plays
    greedy: bool = True  # in those episodes
    scales: str | None = None  # the same job with one learner, to compare speeds with
    rotates: bool = False  # the envs of such jobs take turns, one a night
    smoke: bool = False  # it has been cut down to a few steps

    def folder(self, out: Path, seed: int) -> Path:
        return out / self.name / f"{'smoke' if self.smoke else 'seed'}-{seed}"

    @property
    def learners(self) -> int:
        return int(self.settings.get("learners", 1))

    @property
    def gpus(self) -> int:
        shares_one = self.settings.get("device", "").startswith("cuda:")
        return 0 if self.profile in CPU_PROFILES else 1 if shares_one else self.learners


def nightly_jobs() -> dict[str, NightlyJob]:
    with open(suite_path("nightly") / "jobs.toml", "rb") as file:
        tables = tomllib.load(file)
    known = tables["recipes"] | tables["jobs"]

    def resolve(table: dict[str, Any]) -> dict[str, Any]:
        parts = [*(resolve(known[name]) for name in table.get("like", [])), table]
        settings = {key: x for part in parts for key, x in part.get("settings", {}).items()}
        fields = {key: x for part in parts for key, x in part.items() if key != "like"}
        # `measured` is never inherited: each job earns its own.
        return fields | {"measured": table.get("measured"), "settings": settings}

    return {name: NightlyJob(name=name, **resolve(job)) for name, job in tables["jobs"].items()}


def preset_settings(name: str) -> dict[str, Any]:
    jobs = nightly_jobs()
    if name not in jobs:
        raise SettingsError(f"there is no preset {name!r}. Choose from {', '.join(jobs)}")
    return jobs[name].settings

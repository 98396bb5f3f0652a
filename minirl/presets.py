"""The nightly jobs of nightly/jobs.toml. Their settings are also presets for `minirl train`."""

import tomllib
from dataclasses import dataclass
from typing import Any

from minirl.errors import SettingsError
from minirl.testing.suites import suite_path

PROFILES = ("cpu", "gpu", "multi-gpu")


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
    stop_early: bool = False  # once recent training episodes average the threshold
    episodes: int = 20  # in that average, and in the saved policy's evaluation


def nightly_jobs() -> dict[str, NightlyJob]:
    with open(suite_path("nightly") / "jobs.toml", "rb") as file:
        data = tomllib.load(file)
    jobs = {}
    for name, job in data["jobs"].items():
        settings: dict[str, Any] = {}
        for recipe in job.pop("recipes", []):
            settings |= data["recipes"][recipe]
        settings |= job.pop("settings", {})
        jobs[name] = NightlyJob(name=name, settings=settings, **job)
    return jobs


def preset_settings(name: str) -> dict[str, Any]:
    jobs = nightly_jobs()
    if name not in jobs:
        raise SettingsError(f"there is no preset {name!r}. Choose from {', '.join(jobs)}")
    return jobs[name].settings

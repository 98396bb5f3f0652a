"""A file of jobs as tests in any pytest. minirl's own jobs come in this way too."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from minirl.nightly.jobs import NightlyJob, read_jobs
from minirl.system.paths import user_path

NIGHTS = pytest.StashKey[dict[object, Any]]()


def nightly_tests(
    jobs: str | os.PathLike[str],
    out: str | os.PathLike[str] = "runs/nightly",
    *,
    history: str | os.PathLike[str] | None = None,
    parallel: int | None = None,
    marks: Callable[[NightlyJob], list[Any]] | None = None,
) -> Callable[..., None]:
    """One test for each job of that file: `test_job = nightly_tests("jobs.toml")`.

    `out`, `history` and `parallel` are as the options of `minirl nightly`. A fixture called
    `nightly_options` may return a dict of others in their place. `marks` gives a job's marks.
    """
    found = read_jobs(user_path(jobs)).values()
    cases = [pytest.param(job, id=job.name, marks=marks(job) if marks else []) for job in found]

    @pytest.mark.parametrize("job", cases)
    def test_job(job: NightlyJob, request: pytest.FixtureRequest) -> None:
        nights = request.config.stash.setdefault(NIGHTS, {})
        if test_job not in nights:
            options = dict(out=out, history=history, parallel=parallel)
            nights[test_job] = _start(request, options)
        result = nights[test_job].result(job.name)
        if job.name == list(nights[test_job].results)[-1]:  # another file may want the same folder
            nights[test_job].close()
        request.node.user_properties.extend(result.items())
        if result["verdict"] != "passed":
            pytest.fail(result["message"], pytrace=False)

    return test_job


def _start(request: pytest.FixtureRequest, options: dict[str, Any]) -> Any:
    """All the selected jobs start with the first test, so that they can share the machine."""
    from minirl.nightly.night import Night  # which imports torch

    if hasattr(request.config, "workerinput"):
        pytest.fail("nightly jobs share the machine by themselves: leave out -n", pytrace=False)
    with suppress(pytest.FixtureLookupError):
        options |= request.getfixturevalue("nightly_options")
    items: list[Any] = request.session.items
    own = [item for item in items if getattr(item, "function", None) is request.function]
    selected = [item.callspec.params["job"] for item in own if not item.get_closest_marker("skip")]
    night = Night(selected, Path(options.pop("out")), **options)
    request.config.add_cleanup(night.close)
    return night

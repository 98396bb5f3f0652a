"""Where the pytest folders are, in a checkout and in an installed wheel."""

import os
from pathlib import Path

import pytest

SUITES = ("conformance", "nightly", "regression")


def suite_path(name: str) -> Path:
    """The folder of the suite called `name`."""
    if name not in SUITES:
        raise ValueError(f"There is no suite called {name!r}. Choose from {', '.join(SUITES)}.")
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "_suites" / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(f"The {name} suite is missing from {package}. Reinstall the package.")


def run_suite(name: str, arguments: list[str]) -> int:
    """Pytest over one suite, without the user's pytest variables, plugins, settings or conftest.py.

    Any of those could leave cells out, or end the run with 0 before anything has run.
    """
    suite = suite_path(name)
    own = [str(suite), f"--config-file={suite / 'pytest.ini'}", f"--confcutdir={suite}"]
    hidden = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("PYTEST_")}
    try:
        return int(pytest.main([*own, "--disable-plugin-autoload", *arguments]))
    finally:
        os.environ.update(hidden)

"""Where the pytest folders are, in a checkout and in an installed wheel."""

from pathlib import Path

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

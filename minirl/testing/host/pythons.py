"""The Python that hosts the adapter: this one, or with `--python` the trainer's own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from minirl.errors import SettingsError

PACKAGE = Path(__file__).parents[2]
OLDEST = {"python": (3, 9), "numpy": (1, 21), "gymnasium": (0, 29)}
LIST_VERSIONS = """
import importlib.metadata as metadata, json, platform
found = {d.metadata["Name"].lower().replace("_", "-"): d.version for d in metadata.distributions()}
print(json.dumps(dict(found, python=platform.python_version())))
"""
LAUNCHER = """
if __name__ == "__main__":
    from minirl.testing.host.process import main

    main()
"""


def host_command(python: str | None, folder: Path) -> list[str]:
    """Another Python gets a copy of minirl in `folder`, and none of this one's other packages."""
    if python is None:
        # As a script, not with -m, whose frames make each of RLlib's inspect.stack() calls crawl.
        host = Path(__file__).with_name("process.py")
        return [sys.executable, "-P", "-X", "faulthandler", str(host)]
    unused = shutil.ignore_patterns("__pycache__", "_suites")
    shutil.copytree(PACKAGE, folder / "minirl", ignore=unused)
    (launcher := folder / "minirl_host.py").write_text(LAUNCHER, encoding="utf-8")
    return [python, "-X", "faulthandler", str(launcher)]


def versions_in(python: str) -> dict[str, str]:
    """Of that Python and its packages. It must be able to host an adapter."""
    try:
        output = subprocess.check_output([python, "-c", LIST_VERSIONS], stderr=subprocess.DEVNULL)
        versions: dict[str, str] = json.loads(output.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        raise SettingsError(
            f"--python must be a Python of 3.9 or newer, such as .venv/bin/python, and {python} "
            "did not run as one."
        ) from None
    for name, oldest in OLDEST.items():
        if tuple(map(int, re.findall(r"\d+", versions.get(name, "0"))[:2])) < oldest:
            has = f"{name} {versions[name]}" if name in versions else f"no {name}"
            raise SettingsError(
                f"{python} has {has}, and the probes need {'.'.join(map(str, oldest))} or newer. "
                "minirl installs nothing there: add it yourself, or choose another --python."
            )
    return versions

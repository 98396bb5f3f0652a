"""Running `minirl check` as a user does: in a process of its own, from some other folder."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Outcome:
    code: int
    output: str
    report: dict | None  # what --json wrote

    @property
    def cells(self):
        return {f"{r['check']}[{r['case']}]": r for r in self.report["results"]}

    @property
    def verdicts(self):
        """Of the cells that the adapter supports."""
        return {c: r["verdict"] for c, r in self.cells.items() if r["verdict"] != "unsupported"}


def python(folder, *arguments, site=None, shell=None):
    """`shell` has variables. `site` is a folder whose packages come before the installed ones."""
    path = os.pathsep.join(filter(None, [site and str(site), os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    report = Path(folder, "report.json")
    report.unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=inherited | {"PYTHONPATH": path, "COLUMNS": "100", "PYTHONUTF8": "1"} | (shell or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    written = json.loads(report.read_text(encoding="utf-8")) if report.exists() else None
    return Outcome(done.returncode, done.stdout, written)


def minirl_check(folder, *arguments, **others):
    options = ["--json", "report.json", "--workers", "1"]
    return python(folder, "-m", "minirl.testing", *options, *arguments, **others)

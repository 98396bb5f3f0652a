"""Running `minirl check` from some other folder, in this process or in one of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from minirl.cli import main

# A test that wants the audit too says so, since the last of two options counts.
OPTIONS = "check", "--json=report.json", "--workers=1", "--evidence=probe"


@dataclass
class Outcome:
    code: int
    output: str
    report: dict | None  # what --json wrote

    @property
    def cells(self):
        return {f"{r['rule']}[{r['case']}]": r for r in self.report["results"]}

    @property
    def verdicts(self):
        """Of the cells that the adapter supports."""
        return {c: r["verdict"] for c, r in self.cells.items() if r["verdict"] != "unsupported"}


def variables(site):
    """`site` is a folder whose packages come before the installed ones."""
    path = os.pathsep.join(filter(None, [site and str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "COLUMNS": "100", "PYTHONUTF8": "1"}


def written(folder):
    report = Path(folder, "report.json")
    return json.loads(report.read_text(encoding="utf-8")) if report.exists() else None


def python(folder, *arguments, site=None, shell=None):
    """`shell` has further variables."""
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    Path(folder, "report.json").unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=inherited | variables(site) | (shell or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return Outcome(done.returncode, done.stdout, written(folder))


def minirl_check(folder, *arguments, site=None):
    output = io.StringIO()
    with (
        chdir(folder),
        mock.patch.dict(os.environ, variables(site)),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        code = main([*OPTIONS, *map(str, arguments)])
    return Outcome(code, output.getvalue(), written(folder))

"""`minirl check` on the reference, with both kinds of evidence, for the jobs that run it."""

import json
import subprocess
import sys
from collections import Counter

from minirl.testing.cells import plan
from minirl.testing.options import CheckOptions


def check_on(device, options, report, note):
    """`report` is the path of the JSON and of the web page, without their endings."""
    files = {kind: report.with_suffix(f".{kind}") for kind in ("json", "html")}
    files["json"].unlink(missing_ok=True)
    options = ["--evidence=both", *options, *(f"--{k}={path}" for k, path in files.items())]
    code = subprocess.call(
        [sys.executable, "-m", "minirl", "check", f"--device={device}", *options]
    )
    written = json.loads(files["json"].read_text(encoding="utf-8"))
    cells = written["results"]
    note(**Counter(f"{cell['verdict']}_on_{cell['device'] or 'no_device'}" for cell in cells))
    assert code == 0, f"see {files['html']}"
    missing = [] if written["evidence"] == "probe" else unread_on(device, cells)
    assert not missing, f"the audit did not read these on {device}: {', '.join(missing)}"


def unread_on(device, cells):
    """The audit reads all of the reference's quick cells on a CPU, so it has no excuse for one.

    An unread cell leaves the exit code at 0.
    """
    quick = plan(CheckOptions(quick=True, evidence="audit"))
    read = {str(cell) for cell in quick if cell.rule.audit}
    return [
        name
        for cell in cells
        if (name := f"{cell['rule']}[{cell['case']}]") in read or cell["rule"] == "learners_agree"
        if cell["verdict"] != "pass"
        or cell["evidence"] == "probe"
        or device not in (cell["device"] or "")
    ]

"""`minirl check` on the reference, for the jobs that run it on a GPU."""

import json
import subprocess
import sys
from collections import Counter

from minirl.testing.checks import all_checks


def check_on(device, options, report, note):
    """`report` is the path of the JSON and of the web page, without their endings."""
    files = {kind: report.with_suffix(f".{kind}") for kind in ("json", "html")}
    files["json"].unlink(missing_ok=True)
    options = [f"--device={device}", *options, *(f"--{k}={path}" for k, path in files.items())]
    code = subprocess.call([sys.executable, "-m", "minirl", "check", *options])
    cells = json.loads(files["json"].read_text(encoding="utf-8"))["results"]
    note(**Counter(f"{cell['verdict']}_on_{cell['device'] or 'no_device'}" for cell in cells))
    assert code == 0, f"see {files['html']}"
    missing = unread_on(device, cells)
    assert not missing, f"the audit did not read these on {device}: {', '.join(missing)}"


def unread_on(device, cells):
    """The audit reads all of the reference's quick cells on a CPU, so it has no excuse for one.

    An unread cell is only `unsupported`, which leaves the exit code at 0.
    """
    quick = {(c.name, str(case)) for c in all_checks() if c.exact for case in c.quick}
    return [
        f"{cell['check']}[{cell['case']}]"
        for cell in cells
        if (cell["check"], cell["case"]) in quick or cell["check"] == "audit_learners_agree"
        if cell["verdict"] != "pass" or device not in (cell["device"] or "")
    ]

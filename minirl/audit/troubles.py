"""Why a script could not be audited to its end, and what its user can do about that."""

from typing import NamedTuple

from minirl.audit.findings import Check, Result
from minirl.audit.recorder.records import Remark
from minirl.rules import faults


class Run(NamedTuple):
    """What was heard of a script, until it ended or was ended."""

    has_started: bool
    has_env: bool
    steps: int
    updates: int
    exit_code: int | None
    remarks: list[Remark]

    def said(self, topic: str) -> list[str]:
        return list(dict.fromkeys(one.text for one in self.remarks if one.topic == topic))

    @property
    def lacks_torch(self) -> bool:
        """Scripts in other frameworks may import torch for its logging."""
        return not (self.said("network") or self.updates or self.said("framework") == ["torch"])


def trouble_of(run: Run, named: str | None, max_seconds: float) -> str | None:
    """`named` is the user's `--env`."""
    if not run.has_started:
        return (
            "The command started no Python that loaded the audit's recorder. It must run a "
            "Python script, and must pass PYTHONPATH on to it."
        )
    if run.exit_code:
        return (
            f"The script crashed with exit code {run.exit_code}, after {run.steps} env steps and "
            f"{run.updates} updates."
        )
    if not run.has_env and run.exit_code is None and not run.updates:
        return (
            f"The script was still running at --max-seconds {max_seconds:g}, and had reset no env."
        )
    if not run.has_env:
        games = " or ".join(f"--env {name}" for name in run.said("game"))
        hint = f"Name its own class or factory with --env{games and ', as in '}{games}."
        hint = "Check that name." if named else hint
        return f"The script never played in an env made by `{named or 'gym.make'}`. {hint}"
    if run.updates:
        return None
    if run.lacks_torch or not run.said("network"):
        return (
            f"The script made no torch network in {run.steps} env steps, and the audit reads only "
            "torch. Check it through an adapter, with `minirl check`."
        )
    if run.exit_code == 0:
        return (
            f"The script ended after {run.steps} env steps, and never called `backward`. If it "
            "only evaluates, give it the arguments that make it train."
        )
    return (
        f"The script never trained in {run.steps} env steps, which is all that --max-seconds "
        f"{max_seconds:g} allowed. Shorten its warm-up, or raise that."
    )


def never_trains(run: Run) -> Result:
    """For a script that ended by itself, though its episodes had their real length."""
    site = next((one.site for one in run.remarks if one.topic == "step"), None)
    check = Check("algorithm", "updates begin after the warm-up", site)
    shown = f"the script came to its end after {run.steps:,} env steps."
    return check.failed(faults.NO_UPDATE, "`backward` is never called", shown)

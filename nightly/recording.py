"""Keeps the reports true at every moment: each selected job is in them, however the run ends."""

import pytest

from minirl.nightly.history import add_to_history, read_history
from minirl.nightly.outcomes import Outcome
from minirl.nightly.provenance import stamp
from minirl.nightly.report import (
    NO_FIGURES,
    NOT_RUN,
    UNFINISHED,
    add_to_step_summary,
    results_of_this_code,
    write_report,
)
from nightly.schedule import profile_of


class Recorder:
    def __init__(self, out, smoke, history, night):
        self.out, self.smoke, self.history, self.night = out, smoke, history, night
        self.waiting = {}  # the selected jobs that have no verdict yet, by name
        self.has_run = False  # whether any was not skipped

    def write(self, results, trouble=UNFINISHED):
        about = {"history": read_history(self.history), "night": self.night.isoformat()}
        write_report(self.out, self.smoke, results, trouble=trouble, **about)

    def pytest_sessionstart(self):
        self.write({k: x | {"reused": True} for k, x in results_of_this_code(self.out).items()})

    def pytest_collection_finish(self, session):
        self.waiting = {item.name: item for item in session.items}
        self.write({name: {"verdict": "not run", "message": NOT_RUN} for name in self.waiting})

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.passed and report.when != "call":
            return report
        verdict = "unfinished" if hasattr(report, "wasxfail") else report.outcome
        message = call.excinfo.exconly(tryshort=True) if call.excinfo else ""
        self.has_run |= verdict != "skipped"
        if verdict == "skipped":
            message = report.longrepr[2]
            if not self.smoke:  # a job that did not run is no evidence
                report.outcome, report.longrepr = "failed", message
        gpus = 0 if self.smoke or verdict == "skipped" else profile_of(item)[1]
        result = {"verdict": verdict, "minutes": report.duration / 60, "message": message}
        result |= stamp(gpus, item.path.parent) | dict(item.user_properties)
        outcomes = [Outcome(**outcome) for outcome in result.get("outcomes", [])]
        if reused := [outcome for outcome in outcomes if outcome.reused]:
            result |= {name: getattr(reused[0], name) for name in ("date", "commit", "hardware")}
            result["reused"] = True
        if outcomes and not self.smoke:
            add_to_history(self.history, outcomes)
        self.waiting.pop(item.name, None)
        self.write({item.name: result})
        return report

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self.has_run:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        if not self.waiting:
            ended = session.items and session.exitstatus in (0, 1)
            trouble = f"No job was run: pytest's exit code is {int(session.exitstatus)}."
            self.write({}, None if ended else trouble)
        add_to_step_summary(self.out)

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.line
        for report in terminalreporter.stats.get("passed", []):
            figures = dict(report.user_properties)
            if any(outcome["reused"] for outcome in figures.pop("outcomes", [])):
                figures["reused"] = "an earlier run of the same code had trained some of its seeds"
            if figures := {
                name: x for name, x in figures.items() if name not in NO_FIGURES - {"reused"}
            }:
                write(report.head_line, bold=True)
                for name, value in figures.items():
                    write(f"  {name}: {value}")
        for name in self.waiting:
            write(f"not run: {name}", red=True)
        if not self.has_run:
            write("No job was run.", red=True)
        write(f"report: {self.out / 'report.html'}, and results.md")
        if self.smoke:
            terminalreporter.section("smoke run: this proves no convergence", "!", yellow=True)

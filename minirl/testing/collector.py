"""Gathers the results from every process, notices those that are lost, and writes the reports."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import pytest

from minirl.errors import MinirlError
from minirl.system.paths import writing
from minirl.testing.causes import trace
from minirl.testing.options import Options
from minirl.testing.reports import page, summary, terminal
from minirl.testing.reports.progress import Progress
from minirl.testing.verdicts import BAD, Result, succeeded

PROPERTY = "conformance"  # of a test report: its Result as JSON, which xdist and JUnit carry along
UNFINISHED = "The run has not finished. If it is no longer going on, it was killed."


class Collector:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.results: list[Result] = []
        self.waiting: dict[str, None] = {}  # the tests that have not finished, in their order
        self.started: dict[str, Result] = {}  # by test: what counts if its cell gives no result
        self.shortfalls: list[str] = []  # why the run fails, whatever its cells say
        self.progress: Progress | None = None

    @pytest.hookimpl(trylast=True)  # the terminal's reporter is there by then
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """An earlier run's success must not stand for this one, however this one ends."""
        if not session.config.option.collectonly:
            self._write_reports(session, [UNFINISHED])
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if session.config.getini("conformance_progress") and reporter:
            self.progress = Progress(reporter)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._plan([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self.results:  # a worker that replaces a dead one collects them all again
            self._plan(ids)

    def _plan(self, tests: Sequence[str]) -> None:
        self.waiting = dict.fromkeys(map(_plain_id, tests))
        if self.progress:
            self.progress.plan(tests)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = _plain_id(report.nodeid)
        given = [json.loads(str(x)) for name, x in report.user_properties if name == PROPERTY]
        if report.when == "setup" and given:
            self.started[test] = Result(**given[-1])
        if report.when == "setup" and report.passed:
            return
        if lost := self.started.pop(test, None):
            result = Result(**given[-1]) if given else lost
            if result == lost:
                result.details = report.longreprtext or None
            self.results.append(result)
        if self.waiting.pop(test, True) is None and self.progress:
            self.progress.finish(test, sum(r.verdict in BAD for r in self.results))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        """The line of progress takes the place of pytest's dots."""
        if self.progress and getattr(report, "when", "") == "call":
            return "xfailed" if hasattr(report, "wasxfail") else report.outcome, "", ""
        return None

    @pytest.hookimpl(tryfirst=True)  # before the JUnit file is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options = self.options
        is_wanted = self.results or self.started or options.json or options.html or options.require
        if session.config.option.collectonly or not (is_wanted or self.progress):
            return
        self.results = trace(summary.in_suite_order(self.results))
        self.shortfalls = self._shortfalls(session)
        if self.shortfalls or not succeeded(self.results):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self.shortfalls and session.config.pluginmanager.hasplugin("junitxml"):
            self._fail_a_test(session)
        self._write_reports(session, self.shortfalls)

    def _shortfalls(self, session: pytest.Session) -> list[str]:
        passed, found = sum(result.verdict == "pass" for result in self.results), []
        if self.waiting:
            first = next(iter(self.waiting)).rpartition("::")[2]
            found.append(f"The run ended early: {len(self.waiting)} never ran, such as {first}.")
        elif session.exitstatus and not any(result.verdict in BAD for result in self.results):
            found.append(f"pytest ended with exit code {int(session.exitstatus)}.")
        if not passed:
            found.append(summary.NOTHING_PASSED)
        if passed < self.options.require:
            found.append(f"{passed} passed, and --require asks for {self.options.require}.")
        return found

    def _fail_a_test(self, session: pytest.Session) -> None:
        """JUnit knows only tests, and would show a run without a failed one as a success."""
        if session.config.option.xmlpath:
            name, text = "conformance::the_run_as_a_whole", " ".join(self.shortfalls)
            failure = pytest.TestReport(name, ("", None, name), {}, "failed", text, "call")
            end = pytest.TestReport(name, ("", None, name), {}, "passed", None, "teardown")
            for report in failure, end:
                session.config.hook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.results or self.shortfalls:
            writer = terminalreporter.config.get_terminal_writer()
            if self.progress and terminalreporter.isatty():
                terminalreporter.rewrite("\r", erase=True)
            terminalreporter.section(f"conformance of {self.options.adapter}")
            width, colour = writer.fullwidth, writer.hasmarkup
            writer.write(terminal.render(self.results, width, colour, self.shortfalls))

    def _write_reports(self, session: pytest.Session, shortfalls: list[str]) -> None:
        for path, render in (self.options.json, summary.as_json), (self.options.html, page.render):
            try:
                if path is not None:
                    with writing(path):
                        path.write_text(render(self.results, self.options, shortfalls), "utf-8")
            except MinirlError as error:  # the terminal still gets the results
                print(f"\nminirl: error: {error}", file=sys.stderr)
                session.exitstatus = pytest.ExitCode.USAGE_ERROR


def _plain_id(test: str) -> str:
    """xdist adds a test's group to its id in some places, and not in others."""
    return re.sub(r"@[^\]]*$", "", test)

"""The pytest plugin: the PEs take each phase of a test together, and share its outcome.

A failure on one PE fails the job, which releases the others. The next test gets new fixtures and a new job.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pyshmem import _core, _lifecycle
from pyshmem._runtime.job import running_job
from pyshmem._tools.pytest_plugin import recovery
from pyshmem._tools.pytest_plugin.collection import agree_on_tests
from pyshmem._tools.pytest_plugin.meetings import Meetings
from pyshmem._tools.pytest_plugin.outcomes import Kind, Outcome, merge, outcome_of


class Lockstep:
    def __init__(self, config: pytest.Config, me: int) -> None:
        self._config, self._me = config, me
        self._meetings = Meetings()
        self._collection_problems: list[pytest.CollectReport] = []
        self._init_again: Callable[[], None] | None = None  # for a job that an import started
        self._needs_restart = False
        self._in_call = False
        self._failed_subtest: Outcome | None = None
        self._status, self._stop_reason = 0, "its session ended"
        _core.set_runs_tests(True)
        _lifecycle.before_joining.append(self._meetings.before_init)
        if me:
            _silence(config)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_problems.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        result = yield
        agree_on_tests(self._config, self._meetings, items, self._collection_problems)
        if job := running_job():
            self._init_again = job.init_again
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        own = self._judge(report, call)
        if self._in_call:  # A subtest has ended. The PEs need not have the same ones.
            if report.failed and not self._failed_subtest:
                self._failed_subtest = own
            return report
        if self._failed_subtest and self._failed_subtest.kind < own.kind:
            own = self._failed_subtest
        self._failed_subtest = None
        self._share(report, own)
        if call.when == "teardown" and self._needs_restart:
            last = self._restart(item)
            return last if last.failed and not report.failed else report
        return report

    def _judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> Outcome:
        """Returns this PE's outcome. If that is a failure, the others stop waiting for this PE."""
        own = outcome_of(self._config, report, call.excinfo and call.excinfo.value, self._needs_restart)
        if report.failed and call.excinfo:
            recovery.fail_job(f"PE {self._me} failed {report.nodeid}: {own.summary}")
        return own

    def _share(self, report: pytest.TestReport, own: Outcome) -> None:
        if self._needs_restart and own.kind == Kind.CONSEQUENCE:  # A fixture's teardown met the failed job.
            own, report.outcome, report.longrepr = Outcome(), "passed", None
        job = running_job()
        saw = self._needs_restart or bool(job and job.runtime.reported)
        # Work that a test leaves on a stream belongs to that test.
        error = recovery.job_error(complete=report.when == "call" and report.passed)
        with contextlib.ExitStack() as waiting:
            if report.failed or error:
                failure = f"{report.nodeid} failed on PE {self._me}:\n{report.longreprtext or error}"
                waiting.enter_context(recovery.deadline(self._config, failure))
            arrivals = self._meetings.after_step(tuple(own._replace(job_error=error, saw_job_error=saw)))
        outcomes = [Outcome(*arrival) for arrival in arrivals]
        merge(self._config, report, outcomes)
        # If only some PEs stopped in the setup, they lack fixtures that the others have.
        uneven = report.when == "setup" and len({outcome.kind for outcome in outcomes}) > 1
        if uneven or any(outcome.job_error for outcome in outcomes):
            self._needs_restart = True
            recovery.fail_job(f"the job ended with {report.nodeid}")
            recovery.job_error()

    def _restart(self, item: pytest.Item) -> pytest.TestReport:
        """Returns the report of tearing down the wider fixtures."""
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
            call = pytest.CallInfo.from_call(
                lambda: recovery.tear_down(item.session),
                "teardown",
                (pytest.exit.Exception, KeyboardInterrupt),
            )
        report = pytest.TestReport.from_item_and_call(item, call)
        self._share(report, self._judge(report, call))
        self._needs_restart = False
        if self._init_again:
            self._init_again()
        return report

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._stop_reason = excinfo.exconly(tryshort=True)

    def pytest_internalerror(self, excrepr: object) -> None:
        self._stop_reason = f"an internal error\n{excrepr}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._status = session.exitstatus = self._meetings.at_end(int(session.exitstatus), self._stop_reason)
        if recovery.job_error():
            with contextlib.suppress(Exception):  # The reason that the run stopped matters more.
                recovery.tear_down(session)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._status:
            sys.stdout.flush()
            # The launcher kills all PEs when one exits with this status, so PE 0 must have reported.
            self._meetings.at_end(self._status, self._stop_reason)
            _lifecycle.finalize()
        _lifecycle.before_joining.remove(self._meetings.before_init)
        _core.set_runs_tests(False)


def _silence(config: pytest.Config) -> None:
    """Leaves the terminal and the JUnit file to PE 0."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        nowhere = config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
        config.add_cleanup(nowhere.close)
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            vars(plugin)["logfile"] = os.devnull

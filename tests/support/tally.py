"""Shows that a PE ran all its tests. The PE's pytest prints one line, which the launching test reads."""

import re

import pytest

from tests.support.skips import unexpected_skip


class Tally:
    """A pytest plugin, which fails the run for an unexpected skip or a file without tests."""

    def __init__(self):
        self.collected, self.passed, self.skipped, self.problems = 0, 0, 0, []

    def pytest_collectreport(self, report):
        if reason := unexpected_skip(report):
            self.problems.append(f"{report.nodeid}: tests/support/skips.py does not expect: {reason}")
        elif report.nodeid.endswith(".py") and not report.result and not report.skipped:
            self.problems.append(f"{report.nodeid} has no tests to run")

    def pytest_runtest_logreport(self, report):
        if reason := unexpected_skip(report):
            self.problems.append(f"{report.nodeid}: tests/support/skips.py does not expect: {reason}")
        elif report.skipped:
            self.skipped += 1
        elif report.passed and report.when == "call":
            self.passed += 1

    def pytest_sessionfinish(self, session):
        self.collected = session.testscollected
        if self.problems and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        tally = f"tally: {self.collected} collected, {self.passed} passed, {self.skipped} expected skips"
        for line in [*self.problems, tally]:
            terminalreporter.write_line(line)


def check_passed(output, pes):
    """Every PE collected as many tests as the others, and passed all but the expected skips."""
    tallies = re.findall(r"tally: (\d+) collected, (\d+) passed, (\d+) expected skips", output)
    assert len(tallies) == pes and len({collected for collected, _, _ in tallies}) == 1, output
    for collected, passed, skipped in (map(int, tally) for tally in tallies):
        assert passed and passed + skipped == collected, output

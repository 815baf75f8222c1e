"""Gives every PE the same tests, in the same order."""

from typing import Any

import pytest

from pyshmem._tools.pytest_plugin.meetings import Meetings


def agree_on_tests(
    config: pytest.Config, meetings: Meetings, items: list[pytest.Item], problems: list[pytest.CollectReport]
) -> None:
    """`problems` are this PE's reports of files that were skipped or failed. All PEs leave those out."""
    own = [(report.nodeid, report.outcome, _plain(report)) for report in problems]
    arrivals = meetings.after_step(([item.nodeid for item in items], own))
    known = list(own)
    for pe, (_, theirs) in enumerate(arrivals):
        for problem in theirs:
            if problem not in known:
                known.append(problem)
                nodeid, outcome, text = problem
                text = f"On PE {pe}:\n{text}" if outcome == "failed" else text
                config.hook.pytest_collectreport(report=pytest.CollectReport(nodeid, outcome, text, []))

    left_out = tuple(nodeid + separator for nodeid, _, _ in known for separator in ("::", "/"))
    lists = [[nodeid for nodeid in nodeids if not nodeid.startswith(left_out)] for nodeids, _ in arrivals]
    for pe, nodeids in enumerate(lists):
        if different := set(nodeids) ^ set(lists[0]):
            example = min(different)
            has, lacks = (pe, 0) if example in nodeids else (0, pe)
            raise pytest.UsageError(
                f"PE {has} collected {example} and PE {lacks} did not. "
                "Every PE must have the same tests, with the same ids."
            )
    # The order of a set, and so of the parameters taken from one, differs between processes.
    place = {nodeid: index for index, nodeid in enumerate(lists[0])}
    items[:] = sorted((item for item in items if item.nodeid in place), key=lambda item: place[item.nodeid])


def _plain(report: pytest.CollectReport) -> Any:
    return report.longrepr if isinstance(report.longrepr, tuple) else report.longreprtext

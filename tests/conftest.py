import os
from unittest import mock

import pytest
from hypothesis import settings

from pyshmem._tools.cli import mpirun
from tests.support import STRICT, WHOLE
from tests.support.skips import unexpected_skip

pytest.register_assert_rewrite(
    "tests.network.cluster.jobs", "tests.support.snippets", "tests.support.suites", "tests.support.tally"
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every PE of a job runs tests/spmd in lockstep. test_suite.py starts those jobs.
if not any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
    collect_ignore = ["spmd", "jobs/checking", "jobs/compat", "jobs/external", "jobs/gpus", "jobs/pytorch"]
    collect_ignore += ["jobs/kernels"]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol():
        """Tests kill mpirun, and what it leaves would stop a later one that got the same process id."""
        with mpirun.session_folder() as variables, mock.patch.dict(os.environ, variables):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport():
        """Under PYSHMEM_TEST_STRICT, a skip is a failure unless its reason is an expected one."""
        report = yield
        if STRICT and (reason := unexpected_skip(report)):
            report.outcome, report.longrepr = "failed", f"tests/support/skips.py does not expect: {reason}"
            vars(report).pop("wasxfail", None)
        return report

    pytest_make_collect_report = pytest_runtest_makereport  # for a module that is skipped whole


def pytest_configure(config):
    config.addinivalue_line("markers", "whole: too long for `make test`; PYSHMEM_TEST_WHOLE=1 adds it")


def pytest_collection_modifyitems(config, items):
    if not WHOLE:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("whole")])
        items[:] = [item for item in items if not item.get_closest_marker("whole")]
    items.sort(key=lambda item: item.path.name != "test_suite.py")  # Two files run at once; this is longest.

import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.beds.jobs", "tests.snippets", "tests.suites")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every PE of a job runs tests/spmd in lockstep. test_suite.py starts those jobs.
if not any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
    collect_ignore = ["spmd"]


def pytest_collection_modifyitems(items):
    """Two files run at once, so the longest starts first."""
    items.sort(key=lambda item: item.path.name != "test_suite.py")

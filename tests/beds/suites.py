"""Part of tests/spmd, for a test bed. PYSHMEM_TEST_WHOLE asks for more than `make test` has time for."""

import os
import re

WHOLE = bool(os.environ.get("PYSHMEM_TEST_WHOLE"))
ENVIRONMENT = {"PYSHMEM_TEST_DEVICES": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}  # plugins load slowly


def pytest_arguments(names, leave_out=()):
    """Python's arguments for these files of tests/spmd, less tests with one of `leave_out` in their id."""
    files = [f"tests/spmd/test_{name}.py" for name in names]
    choice = ["-k", f"not ({' or '.join(leave_out)})"] if leave_out else []
    return [
        "-m",
        "pytest",
        "-q",
        "--color=no",
        "-p",
        "no:cacheprovider",
        "--confcutdir=tests/spmd",
        *choice,
        *files,
    ]


def check_passed(output, pes, least):
    passed = re.findall(r"(\d+) passed", output)
    assert len(passed) == pes and min(map(int, passed)) >= least, output

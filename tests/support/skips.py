"""The reasons for which a test may be skipped on a machine that has everything installed."""

import re

from tests.support import STRICT

EXPECTED = [
    r"\bGPU\b",  # The test needs a GPU, one of a certain kind, or none.
    r"this build of PyTorch has no CUDA",
    r"could not import 'torch'|not installed: torch",  # CI runs these tests in an environment of their own.
    r"could not import '(numba|numba_cuda|triton)'",
    r"PYSHMEM_TEST_(INSTALL|MODELS)",  # The same goes for these.
    r"runs only beside Vulkan",
    r"no WQEs are posted",
]


def unexpected_skip(report):
    """The reason, if pytest's report is of a skip that would hide a test from CI. Otherwise None."""
    if not report.skipped:
        return None
    if hasattr(report, "wasxfail"):
        return "it is marked as failing"
    _, _, reason = report.longrepr
    if not STRICT and "could not import" in reason:
        return None
    return None if any(re.search(pattern, reason) for pattern in EXPECTED) else reason

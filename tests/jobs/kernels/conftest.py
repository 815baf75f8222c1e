"""Every PE runs these files in lockstep: `pyshmem run -n 3 -m pytest tests/jobs/kernels/test_njit.py`.

Triton's kernels run on the GPU, or on the CPU under TRITON_INTERPRET=1. test_kernels.py starts the jobs.
"""

import os

import pytest
from mpi4py import MPI

import pyshmem as shmem
from tests.spmd.conftest import job, left, lockstep, me, n, pytest_configure, pytest_runtest_makereport, right  # noqa: F401

TIMEOUT = float(os.environ.get("PYSHMEM_TIMEOUT", 60))


@pytest.fixture
def restart():
    """Replaces the job, which may have failed, by one with these settings. The usual one follows the test."""

    def start(timeout=TIMEOUT):
        MPI.COMM_WORLD.Barrier()
        shmem.finalize()
        shmem.init(timeout=timeout)

    yield start
    start()

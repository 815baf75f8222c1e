"""Every rank runs these files in lockstep: `pyshmem run -n 3 -m pytest tests/jobs/pytorch`.

PYSHMEM_TEST_DEVICES chooses the devices; by default, the CPU, and the GPU if there is one.
"""

import datetime
import os
import sys
import tempfile
import uuid

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI

import pyshmem as shmem
import pyshmem.torch
from tests.support import has_gpu
from tests.support.tally import Tally

DEVICES = os.environ.get("PYSHMEM_TEST_DEVICES", "cpu,cuda" if has_gpu() else "cpu").split(",")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(device): needs that device")
    config.pluginmanager.register(Tally())


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        metafunc.parametrize("device", only.args if only else DEVICES)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.callspec.params["device"] in DEVICES]


@pytest.fixture(scope="session", autouse=True)
def default_group():
    torch.set_num_threads(1)
    world, timeout = MPI.COMM_WORLD, datetime.timedelta(seconds=float(os.environ.get("PYSHMEM_TIMEOUT", 60)))
    store = world.bcast(f"file://{tempfile.gettempdir()}/pyshmem-{uuid.uuid4()}")  # PyTorch removes it.
    dist.init_process_group("pyshmem", store, timeout, world.size, world.rank)
    yield
    dist.destroy_process_group()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The other ranks would wait for one that failed, so it ends the job."""
    report = yield
    if report.failed:
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\n{item.nodeid} FAILED\n{report.longreprtext}", file=sys.stderr, flush=True)
            shmem.global_exit(1)
    return report


@pytest.fixture(autouse=True)
def lockstep(default_group):
    yield
    dist.barrier()


@pytest.fixture
def me():
    return dist.get_rank()


@pytest.fixture
def n():
    return dist.get_world_size()


@pytest.fixture
def right(me, n):
    return (me + 1) % n


@pytest.fixture
def left(me, n):
    return (me - 1) % n

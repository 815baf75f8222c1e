"""Which GPUs have a NIC's writes flushed: by the engine on verbs, and by kernels on mlx5."""

import pytest

import pyshmem as shmem
from pyshmem._cuda.link import Handle
from tests.jobs.gpus.fake_cupy import driver


@pytest.mark.parametrize("gpu", ["hopper", "ampere", "grace"])
def test_the_engine_flushes_before_hopper(gpu, init):
    """On Grace the driver's flush would do nothing, so the engine copies the data itself."""
    init("012", transport="verbs", MOCK_GPU=gpu)
    driver.mock_take_flushes()
    shmem.device_ctx()
    shmem.barrier_all()  # Where a GPU needs flushes, any message brings one about.
    assert bool(driver.mock_take_flushes()) == (gpu == "ampere")


@pytest.mark.parametrize("gpu", ["hopper", "ampere", "grace", "overtaken"])
def test_kernels_flush_there_and_on_grace_and_where_the_self_test_finds_the_need(gpu, init):
    init("012", transport="mlx5", MOCK_GPU=gpu)
    assert Handle.current().needs_flush == (gpu != "hopper")

"""Jobs on machines with several GPUs, which a mock driver and a fake CuPy play. The cases are in gpus/."""

import os

import pytest

from tests.native.build import build, find_sources
from tests.network.fake_device.build import nic
from tests.support import whole
from tests.support.suites import run_suite, suite_files


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("driver"), find_sources("tests/jobs/gpus/*.cpp")
    build(folder / "libcuda.so.1", sources, "-fPIC", link=["-shared", "-Wl,-soname,libcuda.so.1"])
    folders = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    # MPI would take the mock for a real driver.
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(folders),
        "CUDA_VISIBLE_DEVICES": "",
        "OMPI_MCA_accelerator": "null",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^smcuda,ofi,uct",
        "MPIR_CVAR_ENABLE_GPU": 0,
    }


def test_start_up_and_operands(mock_driver):
    run_suite(3, "auto", "cpu", files=suite_files("gpus", ["start", "operands"]), **mock_driver)


def test_a_gpu_that_cannot_flush(mock_driver):
    run_suite(3, "auto", "cpu", files=suite_files("gpus", ["flush"]), **mock_driver | nic())


@whole
def test_which_gpus_are_flushed(mock_driver):
    run_suite(3, "auto", "cpu", files=suite_files("gpus", ["flush_rule"]), **mock_driver | nic())

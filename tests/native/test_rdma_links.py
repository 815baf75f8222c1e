"""The verbs and mlx5 links on the fake device, apart from the rest of the core."""

import pytest

from tests.native.build import compile_objects, find_sources, gxx
from tests.network.fake_device.build import nic
from tests.support import run

LINKS = find_sources("csrc/transport/mlx5/*.cpp", "csrc/transport/verbs/*.cpp", "csrc/cuda/device.cpp")


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rdma")
    units = [LINKS, "tests/native/rdma_check.cpp", "tests/native/link_check.cpp", "csrc/cuda/driver.cpp"]
    links, rdma_check, link_check, driver = compile_objects(folder, units, "-DCHECK_VERBS")
    gxx(links, rdma_check, "-ldl", "-o", folder / "rdma_check")
    gxx(links, link_check, driver, "-ldl", "-o", folder / "link_check")

    def start(switches, program, *arguments, before=()):
        command = [*before, folder / program, *arguments]
        return run(command, **(nic(names=("rxe0",)) if switches == "rxe0" else nic(switches)))

    return start


def test_contract(on_device):
    result = on_device("", "link_check", "verbs", "mlx5_0", 1, 0, 4096)
    assert result.returncode == 0, result.stdout + result.stderr
    description, *passed = result.stdout.splitlines()
    assert description.startswith("mlx5_0:1, InfiniBand, LID ")
    assert {"writes_and_reads", "waking", "wrong_key"} < set(passed)


def test_rings_and_gpus(on_device):
    result = on_device("", "rdma_check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"hanging_up", "relayed_rings", "failed_kernel_wqe", "gpu_memory"} < set(result.stdout.split())


def test_rings_share_no_register_even_without_write_combining(on_device):
    result = on_device("no-write-combining", "rdma_check", "distinct_registers")
    assert (result.returncode, result.stdout) == (0, "distinct_registers\n"), result.stderr


def test_connecting_over_ethernet_that_loses_datagrams(on_device):
    result = on_device("roce,lossy", "rdma_check", "many_rings")
    assert (result.returncode, result.stdout) == (0, "many_rings\n"), result.stderr


@pytest.mark.parametrize(
    ("switch", "advice"),
    [
        ("port-down", "is not active; check its cable, and its subnet manager"),
        ("rxe0", "is not an mlx5 NIC (ConnectX-4 or later); use the verbs transport"),
        ("no-atomics", "(IBV_ATOMIC_HCA); update its firmware"),
    ],
)
def test_an_unfit_nic_is_explained(on_device, switch, advice):
    result = on_device(switch, "rdma_check", "host_rings")
    assert result.returncode == 2 and advice in result.stderr, result.stderr


def test_a_low_memory_lock_limit_is_explained(on_device):
    limited = ["sh", "-c", 'ulimit -l 16; exec "$@"', "sh"]
    result = on_device("memlock=16384", "rdma_check", "host_rings", before=limited)
    assert result.returncode == 2 and result.stderr.startswith("Memory: cannot register 23 KiB with ")
    assert "only 16 KiB in all" in result.stderr and "`ulimit -l unlimited`" in result.stderr

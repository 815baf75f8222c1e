"""Which GPU each PE gets, and how it reaches the others'."""

import struct

import pytest
from mpi4py import MPI

import pyshmem as shmem
from pyshmem import _lifecycle
from pyshmem._cuda.gpu import current_gpu
from pyshmem._cuda.reservation import Reservation
from pyshmem._runtime import network
from tests.jobs.gpus import fake_cupy as cupy

GPU_SCOPE, SYSTEM_SCOPE = 0, 1
SMS = 120


def gpus_of_all():
    return "".join(MPI.COMM_WORLD.allgather(cupy.pci_address(current_gpu().ordinal)[6]))


def routes():
    current_gpu()
    return [shmem.transport(pe, device="cuda") for pe in range(3)]


def fence_scope():
    """From a DeviceHandle, where it follows six pointers and sizes, and two integers."""
    return struct.unpack_from("I", shmem.device_ctx().tobytes(), 6 * 8 + 2 * 4)[0]


@pytest.mark.parametrize(
    ("gpus", "rotated", "device", "expected"),
    [
        ("0123", True, None, "012"),
        ("0123", True, [0, 0, 0], "012"),
        ("012", True, [0, 1, 2], "021"),
        ("0123", False, None, "012"),
        ("0123", False, [3, 2, 0], "320"),
        ("01", True, [0, 0, 0], "010"),
        ("01", False, [0, 0, 1], "001"),
        ("2", False, [0, 0, 0], "222"),
    ],
)
def test_pes_share_a_gpu_only_if_none_is_idle(gpus, rotated, device, expected, init, me):
    init(gpus, rotated=rotated, device=device and device[me])
    assert gpus_of_all() == expected


@pytest.mark.parametrize(
    ("rotated", "wrong", "right", "pes"),
    [
        (True, [0, 1, 2], [0, 0, 0], r"PE 0 \(device 0\) and PE 2 \(device 2\)"),
        (False, [0, 0, 0], [0, 1, 2], r"PE 0 \(device 0\) and PE 1 \(device 0\)"),
    ],
)
def test_needless_sharing_is_refused(rotated, wrong, right, pes, init, me):
    init("0123", rotated=rotated, device=wrong[me])
    with pytest.raises(RuntimeError, match=f"{pes} are on the same GPU while another is idle"):
        shmem.device_ctx()
    cupy.set_device(right[me])
    assert gpus_of_all() == "012"


def test_a_launcher_may_make_pes_share(init, me):
    init("123" if me == 2 else "0123")
    assert gpus_of_all() == "001"


def test_processes_outside_the_job_may_be_using_the_other_gpus(init, me):
    init("01", rotated=True, device=0, comm=MPI.COMM_WORLD.Split(me % 2))
    assert gpus_of_all() == "010"


@pytest.mark.parametrize(("device", "expected"), [(None, "012"), ([2, 1, 0], "210")])
def test_a_context_that_the_network_leaves_is_no_choice(device, expected, init, me, monkeypatch):
    start = network.start
    monkeypatch.setattr(network, "start", lambda *arguments: cupy.set_device(0) or start(*arguments))
    init("012", device=device and device[me])
    assert gpus_of_all() == expected


def test_a_context_that_mpi_leaves_is_no_choice(init, monkeypatch):
    join = _lifecycle.join
    monkeypatch.setattr(_lifecycle, "join", lambda *arguments: cupy.set_device(0) or join(*arguments))
    init("012")
    assert gpus_of_all() == "012"


def test_one_gpu_needs_no_test_and_no_system_fence(init):
    init("0")
    assert (routes(), fence_scope(), cupy.launches) == (["direct"] * 3, GPU_SCOPE, [])
    assert current_gpu().shared and current_gpu().sm_share == SMS // 3


@pytest.mark.parametrize(("gpus", "env"), [("012", {}), ("0", {"PYSHMEM_TEST_SEPARATE_GPUS": 1})])
def test_separate_gpus(gpus, env, init):
    init(gpus, **env)
    assert (routes(), fence_scope(), cupy.launches) == (["direct"] * 3, SYSTEM_SCOPE, ["peer_test"] * 4)
    gpu = current_gpu()
    assert gpu.direct and not gpu.shared
    assert (gpu.sm_share, gpu.time_sliced) == ((SMS // 3, True) if env else (SMS, False))


def test_jobs_under_one_mps_share_its_sms(init, me, tmp_path):
    folder, uuid = MPI.COMM_WORLD.bcast(str(tmp_path)), "0" * 32
    first = Reservation(folder, uuid, SMS, 2) if me == 0 else None
    init("0", MOCK_GPU="mps", CUDA_MPS_PIPE_DIRECTORY=folder)
    assert (current_gpu().sm_share, current_gpu().waiting_sms) == (40, 7)  # Two PEs hold a quarter of 60.
    shmem.finalize()

    later = [Reservation(folder, uuid, SMS, 2) for _ in range(30 * (me == 0))]
    init("0", MOCK_GPU="mps", CUDA_MPS_PIPE_DIRECTORY=folder)
    with pytest.raises(RuntimeError, match=r"PE 0 has no SMs left.*too many other jobs share its MPS"):
        current_gpu()
    del first, later
    assert current_gpu().waiting_sms == 40


def test_only_gpus_with_peer_access_are_tested(init, me):
    init("0", PYSHMEM_TEST_SEPARATE_GPUS=1, PYSHMEM_TEST_PEER_PES=2)
    assert routes() == ["direct" if pe // 2 == me // 2 else "loopback" for pe in range(3)]
    assert len(cupy.launches) == (2 if me < 2 else 0)


@pytest.mark.parametrize("lost", [2, 3], ids=["store", "load"])
def test_peer_access_that_loses_data_is_not_used(lost, init, me, capsys):
    init("012")
    if me == 0:
        cupy.lost_launches.add(lost)  # It is one of the two for PE 2.
    assert routes() == ["loopback" if {pe, me} == {0, 2} else "direct" for pe in range(3)]
    assert not current_gpu().direct
    assert ("loses data between the GPUs of PE 0 and PE 2" in capsys.readouterr().err) == (me == 0)


def test_mig_instances_are_separate_gpus_without_peer_access(init, me):
    init(str(me), MOCK_GPU="mig")
    assert routes() == ["direct" if pe == me else "loopback" for pe in range(3)]
    gpu = current_gpu()
    assert (gpu.sm_share, gpu.shared, gpu.time_sliced) == (SMS, False, False)


def test_exclusive_process_mode_serves_a_job_that_needs_no_engine(init):
    init("012", MOCK_GPU="exclusive")
    assert routes() == ["direct"] * 3


def test_exclusive_process_mode_is_named_when_it_refuses_the_engine(init):
    init("0", comm=MPI.COMM_SELF, transport="loopback", MOCK_GPU="exclusive")
    with pytest.raises(RuntimeError, match=r"device 0 is in exclusive-process mode.*under MPS"):
        shmem.device_ctx()
    with pytest.raises(shmem.PeerError, match="exclusive-process mode"):
        shmem.finalize()

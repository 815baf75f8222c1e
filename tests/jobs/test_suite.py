"""Runs tests/spmd in real jobs, each of which shares one launch among all its cases."""

import pytest

from tests.support import ROOT, require_gpu, whole
from tests.support.suites import FAULT_INJECTION, run_suite, spmd_files

# Eight PEs share few cores, so `make test` runs only the files that depend most on the number of PEs.
MANY_PES = spmd_files(["atomics", "collectives", "locks", "reductions", "repeatable_sums", "teams"])
LARGE = {"PYSHMEM_TEST_LARGE": 1}
SEPARATE_GPUS = {"PYSHMEM_TEST_SEPARATE_GPUS": 1}


@pytest.mark.parametrize(
    ("n", "transport", "env"),
    [
        pytest.param(1, "direct", {}, id="1-direct"),
        pytest.param(2, "direct", {}, id="2-direct"),
        pytest.param(2, "loopback", {}, id="2-loopback", marks=whole),
        pytest.param(3, "loopback", FAULT_INJECTION, id="3-loopback-fault-injection"),
    ],
)
def test_cpu(n, transport, env):
    run_suite(n, transport, "cpu", **env)


@whole
@pytest.mark.parametrize("transport", ["direct", "loopback"])
def test_large_cases(transport):
    run_suite(2, transport, "cpu", **LARGE)


@whole
def test_cpu_on_eight_pes():
    run_suite(8, "direct", "cpu", files=MANY_PES)


@whole
def test_the_other_files_on_eight_pes():
    run_suite(8, "direct", "cpu", files=["tests/spmd", *(f"--ignore={file}" for file in MANY_PES)])


@whole
def test_with_pytorch():
    pytest.importorskip("torch")
    files = [
        path for path in ROOT.glob("tests/spmd/test_*.py") if 'importorskip("torch")' in path.read_text()
    ]
    assert files
    run_suite(2, "direct", "cpu", files=sorted(files), **LARGE)


@whole
def test_attention_on_four_pes():
    run_suite(4, "direct", "cpu", files=spmd_files(["ops_attention"]))


@whole
def test_collectives_between_hosts():
    """Two hosts of two PEs and one of one, over a link that demands all it may and promises nothing."""
    files = spmd_files(
        ["collectives", "reductions", "repeatable_sums", "alltoallv", "teams", "ordering", "rma", "indexed"]
    )
    run_suite(5, "auto", "cpu", files=files, PYSHMEM_TEST_HOST_PES=2, **FAULT_INJECTION)


@pytest.mark.parametrize("sharing", ["mps", "time-sliced"])
@pytest.mark.parametrize("transport", ["direct", "loopback"])
@pytest.mark.parametrize("n", [2, 4])
def test_gpu(n, transport, sharing):
    require_gpu()
    flags = [] if sharing == "mps" else ["--no-mps"]
    env = {(2, "mps"): LARGE, (4, "mps"): FAULT_INJECTION}.get((n, sharing), {})
    run_suite(n, transport, "cuda", *flags, **env)


@pytest.mark.parametrize(("n", "transport"), [(8, "loopback"), (16, "direct")])
def test_gpu_shared_by_more_contexts_than_can_have_eight_queues(n, transport):
    require_gpu()
    run_suite(n, transport, "cuda", files=spmd_files(["rma"]))


@pytest.mark.parametrize(
    ("n", "transport", "flags", "env"),
    [
        pytest.param(2, "fabric", [], {}, id="fabric"),
        pytest.param(2, "fabric", ["--no-mps"], FAULT_INJECTION, id="fabric-time-sliced-fault-injection"),
        pytest.param(4, "auto", [], {"PYSHMEM_TEST_HOST_PES": 2}, id="two-hosts"),
        pytest.param(3, "auto", [], {"PYSHMEM_TEST_PEER_PES": 2}, id="without-peer-access"),
        pytest.param(2, "direct", [], SEPARATE_GPUS, id="separate"),
        pytest.param(2, "auto", [], {**SEPARATE_GPUS, "PYSHMEM_TEST_PEER_PES": 2}, id="separate-pcie"),
        pytest.param(3, "auto", [], {**SEPARATE_GPUS, "PYSHMEM_TEST_PEER_PES": 2}, id="separate-mixed"),
    ],
)
def test_gpu_routes(n, transport, flags, env):
    require_gpu()
    run_suite(n, transport, "cuda", *flags, **env)

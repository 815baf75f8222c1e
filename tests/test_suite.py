"""Runs tests/spmd in real jobs, each of which shares one launch among all its cases."""

import re

import pytest

from tests.support import has_gpu, run_job

LARGE = {"PYSHMEM_TEST_LARGE": 1}
# The engine delays and reorders, and counters start just below the point where 16, 24 and 32 bits wrap.
HOSTILE = {"PYSHMEM_TEST_UNRULY": 1, "PYSHMEM_TEST_FIRST_INDEX": 2**32 - 300}


def run_suite(n, transport, device, *flags, files=("tests/spmd",), least=100, **env):
    pytest_command = ["-m", "pytest", "-q", "--color=no", "-p", "no:cacheprovider", *files]
    env = {"PYSHMEM_TEST_DEVICES": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, **env}  # plugins load slowly
    job = run_job(n, "--transport", transport, *flags, *pytest_command, limit=480, **env)
    assert job.returncode == 0, job.stderr + job.stdout
    passed = re.findall(r"(\d+) passed", job.stdout)
    assert len(passed) == n and min(map(int, passed)) > least, job.stdout
    return job


@pytest.mark.parametrize(
    ("n", "transport", "env"),
    [
        pytest.param(1, "direct", {}, id="1-direct"),
        pytest.param(2, "direct", LARGE, id="2-direct-large"),
        pytest.param(2, "loopback", LARGE, id="2-loopback-large"),
        pytest.param(3, "loopback", HOSTILE, id="3-loopback-hostile"),
        pytest.param(8, "direct", {}, id="8-direct"),
    ],
)
def test_cpu(n, transport, env):
    run_suite(n, transport, "cpu", **env)


def test_attention_on_four_pes():
    run_suite(4, "direct", "cpu", files=["tests/spmd/test_ops_attention.py"], least=10)


def test_collectives_between_hosts():
    """Two hosts of two PEs and one of one, over a link that demands all it may and promises nothing."""
    files = [
        f"tests/spmd/test_{name}.py" for name in ("collectives", "reductions", "teams", "ordering", "rma")
    ]
    run_suite(5, "auto", "cpu", files=files, least=60, PYSHMEM_TEST_HOST_PES=2, **HOSTILE)


@pytest.mark.parametrize("sharing", ["mps", "time-sliced"])
@pytest.mark.parametrize("transport", ["direct", "loopback"])
@pytest.mark.parametrize("n", [2, 4])
def test_gpu(n, transport, sharing):
    if not has_gpu():
        pytest.skip("no GPU")
    flags = [] if sharing == "mps" else ["--no-mps"]
    env = {(2, "mps"): LARGE, (4, "mps"): HOSTILE}.get((n, sharing), {})
    run_suite(n, transport, "cuda", *flags, **env)


@pytest.mark.parametrize(
    ("n", "transport", "flags", "env"),
    [
        pytest.param(2, "fabric", [], {}, id="fabric"),
        pytest.param(2, "fabric", ["--no-mps"], HOSTILE, id="fabric-time-sliced-hostile"),
        pytest.param(4, "auto", [], {"PYSHMEM_TEST_HOST_PES": 2}, id="two-hosts"),
        pytest.param(3, "auto", [], {"PYSHMEM_TEST_PEER_PES": 2}, id="without-peer-access"),
    ],
)
def test_gpu_routes(n, transport, flags, env):
    if not has_gpu():
        pytest.skip("no GPU")
    run_suite(n, transport, "cuda", *flags, **env)

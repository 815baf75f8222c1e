"""Random programs against a NumPy model, on every route. tests/fuzz/programs has the generator."""

import re
import sys

import pytest

from tests.fuzz.programs import kernel
from tests.network.fake_device.build import nic
from tests.support import require_gpu, run, run_job, whole
from tests.support.nvrtc import compile_source
from tests.support.suites import DC, FAULT_INJECTION, TWO_HOSTS


def run_program(n, transport, seed, operations, *flags, **env):
    """Returns the transports that PE 0 used, and the number of chunks that it worked in."""
    arguments = ["-m", "tests.fuzz.programs", "--seed", seed, "--operations", operations, *flags]
    job = run_job(n, "--transport", transport, *arguments, limit=300, PYSHMEM_TIMEOUT=60, **env)
    assert job.returncode == 0, job.stderr + job.stdout
    used, count, chunks = re.search(r"passed on (.*): ([\d,]+) operations.* (\d+) chunk", job.stdout).groups()
    assert int(count.replace(",", "")) >= operations
    return used, int(chunks)


# PEs, transport and settings. Each has a seed of its own.
ROUTES = {
    "direct": (3, "direct", {"PYSHMEM_TEST_FIRST_INDEX": 2**32 - 30}),
    "loopback": (3, "loopback", FAULT_INJECTION),
    "fabric": (2, "fabric", FAULT_INJECTION),
    "fabric-orderly": (2, "fabric", {}),
    "two-hosts": (3, "auto", TWO_HOSTS | FAULT_INJECTION),
    "verbs": (2, "verbs", FAULT_INJECTION),
    "mlx5": (2, "mlx5", FAULT_INJECTION),
    "verbs-orderly": (2, "verbs", {}),
    "dc": (3, "mlx5", DC),
    "two-hosts-mlx5": (3, "auto", TWO_HOSTS | {"PYSHMEM_NETWORK": "mlx5"}),
}


def on_fake_device(route):
    _, transport, env = ROUTES[route]
    return transport in ("verbs", "mlx5") or "PYSHMEM_NETWORK" in env


def check_route(route, operations):
    n, transport, env = ROUTES[route]
    env = env | (nic("adaptive") if on_fake_device(route) else {})
    used, chunks = run_program(n, transport, [*ROUTES].index(route), operations, **env)
    assert used.startswith("direct and ") if transport == "auto" else used == transport
    assert chunks > 1


@pytest.mark.parametrize("route", [route for route in ROUTES if route not in ("dc", "two-hosts-mlx5")])
def test_cpu(route):
    check_route(route, 12_000)


@whole
@pytest.mark.parametrize("route", ROUTES)
def test_cpu_at_full_length(route):
    check_route(route, 50_000 if on_fake_device(route) else 150_000)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("get_nbi", r"log\[\d+:\] is \w+, not \w+, after\n(  .*\n)*  operation \d+, on PE 0: get_nbi\("),
        ("atomic_fetch", r"operation \d+, on PE 0: atomic_fetch\(.* it returned 0, and the model -?\d+"),
    ],
    ids=["get", "atomic"],
)
def test_a_call_that_does_nothing_fails_with_the_seed_and_the_operation(call, complaint):
    program = (
        f"import pyshmem as shmem; shmem.{call} = lambda *_, **ctx: 0; import tests.fuzz.programs.__main__"
    )
    result = run([sys.executable, "-c", program, "--seed", 5])
    assert result.returncode == 1
    assert re.search(f"seed 5, 1 PEs, cpu: {complaint}", result.stderr), result.stderr


@whole
def test_the_kernel_compiles():
    assert "Compiling entry function 'interpret'" in compile_source(kernel.source_code())


@pytest.mark.parametrize(
    ("transport", "env"), [("direct", {}), ("loopback", FAULT_INJECTION)], ids=["direct", "loopback"]
)
def test_gpu(transport, env):
    require_gpu()
    assert run_program(3, transport, 11, 20_000, "--device", "cuda", **env)[0] == transport

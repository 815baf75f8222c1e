"""Kernels in Triton and Numba, in real jobs. Each imports a compiler, so all these tests are long."""

import sys
import tomllib

import pytest

from tests.support import PYTHONPATH, ROOT, require_gpu, run, run_job, whole
from tests.support.suites import FAULT_INJECTION, run_suite, suite_files

pytest.importorskip("numba")
pytest.importorskip("triton")
pytestmark = whole

ON_CPU = {"TRITON_INTERPRET": 1, "NUMBA_NUM_THREADS": 2}
EXAMPLES = ROOT / "examples/kernels"


@pytest.mark.parametrize(
    ("transport", "names", "env"),
    [("direct", ["njit", "njit_reads"], {}), ("loopback", ["njit", "triton"], FAULT_INJECTION)],
)
def test_on_the_cpu(transport, names, env):
    run_suite(2, transport, "cpu", files=suite_files("kernels", names), **ON_CPU, **env)


def test_under_the_checker():
    """The correct kernels of test_triton.py must draw no finding."""
    files = [*suite_files("kernels", ["checking", "triton"]), "-k", "not tensors"]
    run_suite(3, "direct", "cpu", files=files, PYSHMEM_CHECK=1, **ON_CPU)


@pytest.mark.parametrize(
    ("n", "transport", "env"),
    [
        (2, "direct", {}),
        (2, "loopback", {}),
        (3, "auto", {"PYSHMEM_TEST_PEER_PES": 2}),
        (2, "direct", {"PYSHMEM_CHECK": 1}),
    ],
    ids=["direct", "loopback", "mixed", "checked"],
)
def test_on_the_gpu(n, transport, env):
    require_gpu()
    run_suite(n, transport, "cuda", files=suite_files("kernels", ["triton", "numba_cuda"]), **env)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_examples(device, tmp_path):
    """They share one job, because starting it takes longer than they do."""
    if device == "cuda":
        require_gpu()
    skipped, env = ("numba_cuda", ON_CPU) if device == "cpu" else ("njit", {})
    examples = [path for path in sorted(EXAMPLES.glob("*.py")) if not path.name.startswith(skipped)]
    script = tmp_path / "all.py"
    imports = "runpy, sys" + ", tests.support.numba_cuda" * (device == "cuda")
    script.write_text(f"import {imports}\nfor path in sys.argv[1:]: runpy.run_path(path)")
    job = run_job(2, script, *examples, PYTHONPATH=PYTHONPATH, **env)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("2 PEs:") == len(examples), job.stdout


@pytest.fixture
def installed(tmp_path):
    """A PYTHONPATH with metadata that stands for that of an installation."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := tmp_path / "entry-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: entry\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[numba_extensions]\ninit = {points['numba_extensions']['init']}"
    )
    return f"{PYTHONPATH}:{tmp_path}"


def test_a_program_without_pyshmem_has_a_cache_of_its_own(tmp_path, installed):
    script = tmp_path / "cached.py"
    script.write_text(
        "import numba, numpy, sys\n"
        "if sys.argv[1] == 'with': import pyshmem.numba\n"
        "@numba.njit(cache=True)\n"
        "def wait(word):\n"
        "    while word[0] == 0: pass\n"
        "wait(numpy.ones(1))\n"
        "print(len(wait.stats.cache_hits), 'pyshmem' in sys.modules)\n"
    )
    turns = "without", "with", "without"
    printed = [run([sys.executable, script, turn], PYTHONPATH=installed).stdout for turn in turns]
    assert printed == ["0 False\n", "0 True\n", "1 False\n"]


def test_a_cached_njit_function_works_in_another_process(tmp_path, installed):
    script = tmp_path / "cached.py"
    script.write_text(
        "import numba, sys, pyshmem as shmem\n"
        "if sys.argv[1] == 'first': import pyshmem.numba\n"
        "@numba.njit(cache=True)\n"
        "def add(word):\n"
        "    while word[0] == 0: pass\n"
        "    return shmem.atomic_fetch_add(word, 1, 0)\n"
        "shmem.init()\n"
        "print(add(shmem.full(1, 7)), len(add.stats.cache_hits))\n"
    )
    printed = [
        run([sys.executable, script, turn], PYTHONPATH=installed).stdout for turn in ("first", "second")
    ]
    assert printed == ["7 0\n", "7 1\n"]


def test_numba_guards_a_program_that_does_not_import_our_calls(tmp_path, installed):
    """It first compiles before it imports pyshmem."""
    script = tmp_path / "reads.py"
    script.write_text(
        "import numba, sys\n"
        "print(numba.njit(lambda: 1)(), 'pyshmem' in sys.modules)\n"
        "import pyshmem as shmem\n"
        "shmem.init()\n"
        "table = shmem.zeros(1)\n"
        "numba.njit(lambda: table[0])()\n"
    )
    job = run([sys.executable, script], PYTHONPATH=installed)
    assert job.stdout == "1 False\n" and "pass it as an argument" in job.stderr, job.stdout + job.stderr


def test_the_benchmarks_run():
    job = run([sys.executable, "-m", "pyshmem", "bench", "kernels", "--device", "cpu", "--quick"])
    assert job.returncode == 0 and "fetch-add" in job.stdout, job.stdout + job.stderr

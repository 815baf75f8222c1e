"""The extended suites of `pyshmem bench` run and pass their own checks. Nothing here is timed."""

import ast
import json
import sys

import pytest

from pyshmem._bench.suites import BENCHMARKS
from tests.support import ROOT, missing, run, run_job, whole
from tests.support.nvrtc import compile_source

FOLDER = ROOT / "benchmarks"
KERNELS = sorted(path for path in FOLDER.rglob("*.cu") if path.name != "nvshmem_peer.cu")  # That takes nvcc.


def measure(folder, *arguments):
    """The rows of a quick run, by their table's title and transport and their own name."""
    path = folder / "run.json"
    job = run([sys.executable, "-m", "pyshmem", "bench", *arguments, "--quick", "--json", path], 300)
    assert job.returncode == 0, job.stdout + job.stderr
    tables = json.loads(path.read_text())["tables"]
    rows = {
        (table["title"], table["transport"], row["name"]): row for table in tables for row in table["rows"]
    }
    assert len(rows) == sum(len(table["rows"]) for table in tables)
    assert all(title in job.stdout and name in job.stdout for title, _, name in rows)
    return rows


@whole
def test_the_host_suites_run(tmp_path):
    suites = (
        "puts",
        "collective-sizes",
        "oversubscribed",
        "histogram",
        "indexed",
        "engine",
        "idle",
        "observed",
    )
    rows = measure(tmp_path, *suites, "--device", "cpu")
    histogram = "CPU histogram of a million keys from each PE in 1,024 bins"
    peers = {
        ("CPU put + quiet bandwidth", "direct", "4 MiB"): "numpy.copyto",
        ("CPU sum latency, symmetric arrays", "direct", "64 KiB"): "mpi4py",
        ("CPU alltoall latency, private arrays", "direct", "16 MiB"): "mpi4py",
        (histogram, "direct", "bins on both PEs"): "numpy.add.at",
        (histogram, "loopback", "bins on PE 0"): "numpy.add.at",
        (
            "CPU access to 10,000 random words from each PE",
            "loopback",
            "get_at, 8 MiB a PE",
        ): "mpi4py, sort + Alltoallv",
        ("The engine alone, on a CPU heap", None, "8 B writes"): "",
        ("An idle PE with a CPU heap", "loopback", "in a wait"): "",
        ("CPU calls under the checker, up to a barrier", "direct", "fetch-add"): "",
        ("CPU calls under the tracer, up to a barrier", "direct", "fetch-add"): "",
        ("CPU latency after idling", "loopback", "8 B put + quiet"): "",
    }
    assert {key: rows[key]["peer_name"] for key in peers} == peers
    assert any(title.startswith("CPU latency, 8 PEs on ") and name == "barrier" for title, _, name in rows)


def test_the_cpu_operations_run(tmp_path):
    rows = measure(tmp_path, "ops-cpu", "--match", "(3x3x3|depthwise).*last|128, causal")
    assert len(rows) == 5
    split = rows["CPU float32 operations, split over 2 PEs", "direct", "attention, width 128, causal"]
    assert split["peer_name"] == "1 PE"


def test_the_network_suites_run(tmp_path):
    if run(["g++", "-E", "-include", "rdma/fabric.h", "-xc++", "/dev/null"]).returncode != 0:
        missing("libfabric-dev is not installed")
    rows = measure(tmp_path, "fabric", "scale", "-n", "2")
    put = rows["CPU bandwidth beside bare libfabric", "fabric", "1 MiB put + quiet"]
    assert put["peer_name"] == "bare libfabric"
    assert rows["CPU latency beside mpi4py on TCP", "fabric", "fetch-add"]["peer_name"] == "mpi4py on TCP"
    memory = rows["Memory added to a PE, 2 PEs as separate hosts", "fabric", "with all peers connected"]
    assert memory["ours"]["median"] > 0


def test_a_wrong_sum_fails_the_benchmark(tmp_path):
    (script := tmp_path / "wrong.py").write_text(
        "import sys, pyshmem, pyshmem._tools.cli; pyshmem.sum_reduce = pyshmem.max_reduce;"
        "sys.exit(pyshmem._tools.cli.main(['bench', 'collectives', '--quick', '--device', 'cpu']))"
    )
    job = run_job(2, script)
    assert job.returncode != 0
    assert "wrong result" in job.stderr and "sum of 8 bytes" in job.stderr


def test_every_suite_names_functions_that_exist():
    """Most of the modules import CuPy, so this reads them instead."""
    names = {name for each in BENCHMARKS for name in (*each.tables, each.launch.init) if name}
    for module, function in (name.split(":") for name in names):
        tree = ast.parse(FOLDER.joinpath(*module.split(".")).with_suffix(".py").read_text())
        assert function in {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}, module


def test_the_manual_lists_every_suite():
    manual = (ROOT / "docs/benchmarks.md").read_text()
    assert not [each.suite for each in BENCHMARKS if f"`{each.suite}`" not in manual]


@pytest.mark.parametrize("path", KERNELS, ids=lambda path: path.name)
def test_the_kernels_compile(path):
    assert "Compiling entry function" in compile_source(path.read_text())

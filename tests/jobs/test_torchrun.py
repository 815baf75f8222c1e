"""Jobs that torchrun starts. Each launch imports PyTorch several times, so all these tests are long."""

import re
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.failures.jobs import PROMISED_SECONDS, fail
from tests.jobs.test_failures import CAUSES
from tests.network.cluster import jobs
from tests.support import PYTHONPATH, run, whole
from tests.support.snippets import PREAMBLE, lines

pytest.importorskip("torch")
pytestmark = whole
cluster, hosts = jobs.cluster, jobs.hosts

SUM = """
    shmem.init(timeout=60)
    total = shmem.full(1, shmem.my_pe() + 1)
    shmem.sum_reduce(total, total)
    same = os.environ["RANK"] == str(shmem.my_pe())
    farthest = shmem.n_pes() - 1 - shmem.my_pe()
    say((same, int(total[0]), shmem.transport(farthest), "mpi4py.MPI" in sys.modules))
    shmem.finalize()
"""
ON_TWO = ["(True, 3, 'direct', False)"] * 2


def torchrun(n, *options):
    """Without a number of threads, it would print a warning first."""
    if not options:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            options = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return [
        "env",
        "OMP_NUM_THREADS=1",
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={n}",
        *options,
    ]


@pytest.fixture
def script(tmp_path):
    def write(program):
        (path := tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(program))
        return path

    return write


def test_before_and_after_a_process_group(script):
    between = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""
    result = run([*torchrun(2), script(SUM + between + SUM)], PYTHONPATH=PYTHONPATH, GLOO_SOCKET_IFNAME="lo")
    assert lines(result) == ON_TWO * 2


def test_its_ranks_count_under_srun_and_a_child_is_alone(script):
    child = """
    import subprocess
    program = r"import os, pyshmem as s; s.init(); os.write(1, b'child of %d\\n' % s.n_pes())"
    subprocess.run([sys.executable, "-c", program])
"""
    slurm = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 3, "SLURM_LOCALID": 0, "PMIX_RANK": 3}
    result = run([*torchrun(2), script(SUM + child)], PYTHONPATH=PYTHONPATH, **slurm)
    assert lines(result) == [*ON_TWO, "child of 1", "child of 1"]


def test_a_launcher_within_a_worker_makes_a_job_of_its_own(script):
    inner = ["--no-python", sys.executable, "-m", "pyshmem", "run", "-n", 2]
    result = run([*torchrun(1), *inner, script("shmem.init(); say(shmem.n_pes())")], PYTHONPATH=PYTHONPATH)
    assert lines(result) == ["2", "2"]


def test_a_restarted_job_starts_afresh(script):
    program = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        shmem.init(timeout=60)
        1 / shmem.my_pe()
        shmem.barrier_all()
"""
    result = run([*torchrun(2), "--max-restarts=1", script(program + SUM)], PYTHONPATH=PYTHONPATH)
    assert lines(result) == ON_TWO and "PE 0 ended with ZeroDivisionError" in result.stderr


def test_init_ends_the_job_if_a_worker_has_left(script):
    result = run(
        [*torchrun(2), script('os.environ["RANK"] == "0" and shmem.init()')], 60, PYTHONPATH=PYTHONPATH
    )
    assert result.returncode and "pyshmem: PE 1 exited while PE 0 waited in init" in result.stderr, (
        result.stderr
    )


@pytest.mark.parametrize(
    ("ending", "activity", "route"),
    [
        ("exception", "compute", "direct"),
        ("exit-3", "barrier", "hosts"),
        ("return", "wait", "direct"),
        ("_exit-0", "sleep", "direct"),
        ("global_exit", "barrier", "direct"),
        ("segv", "put", "loopback"),
        ("kill", "barrier", "direct"),
    ],
)
def test_an_ending(tmp_path, ending, activity, route):
    job, seconds = fail(tmp_path, 3, "program.py", ending, activity, route=route, launcher=torchrun)
    assert job.returncode != 0 and "passed" not in job.stdout, job.stderr
    assert re.match(f"pyshmem: PE 2 {CAUSES[ending]}", job.stderr, re.MULTILINE), job.stderr
    assert seconds < PROMISED_SECONDS, job.stderr


def test_the_doctor(tmp_path):
    result = run([*torchrun(2), "-m", "pyshmem", "doctor", "--job", "--output", tmp_path / "report.json"])
    assert result.returncode == 0 and "2 PEs on 1 host" in result.stdout, result.stdout + result.stderr


def test_on_two_hosts(hosts, script):
    def node(rank, host):
        options = [
            "--nnodes=2",
            f"--node-rank={rank}",
            f"--master-addr={hosts.near.address}",
            "--master-port=29500",
        ]
        return run(host.command(*torchrun(2, *options), path), PYTHONPATH=PYTHONPATH)

    path = script(SUM)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(node, [0, 1], [hosts.near, hosts.far]))
    assert [lines(result) for result in results] == [["(True, 10, 'fabric', False)"] * 2] * 2

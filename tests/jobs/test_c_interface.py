"""<pyshmem/host.h>, from an extension in C. The tests of njit cover its other calls."""

import sysconfig

import pytest

import pyshmem
from tests.support import PYTHONPATH, ROOT, run, run_job

PROGRAM = """
import c_extension, numpy as np, pytest, pyshmem as shmem

with pytest.raises(RuntimeError, match="not running"):
    c_extension.ring(np.zeros(2), np.zeros(2))
shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
rows, words = shmem.full((2, 1000), float(me)), shmem.zeros(3, "uint64")
with pytest.raises(ValueError, match="the target .* is not symmetric"):
    c_extension.ring(rows.copy(), words)
seen, ticket = c_extension.ring(rows, words)
tickets = np.zeros(n, int)
shmem.fcollect(tickets, np.array([ticket]))
assert seen == 1 and sorted(tickets) == list(range(n)) and (rows[1] == (me - 1) % n).all()

before = shmem.stats()["atomics"]
for _ in range(2):
    c_extension.add_in_threads(words[2:], 0)
shmem.barrier_all()
assert shmem.stats()["atomics"] - before == 800 and words[2] == (0 if me else 800 * n)

with pytest.raises(shmem.PeerError if me else shmem.KernelError, match="ValueError: PE 9 is out of range"):
    shmem.barrier_all()
    if me == 0:
        c_extension.add_in_threads(words[2:], 9)
    shmem.barrier_all()
print("done")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    includes = f"-I{pyshmem.get_include()}", f"-I{sysconfig.get_path('include')}"
    source = ROOT / "tests/data/c_extension.c"
    built = run(
        [
            "gcc",
            "-std=c99",
            "-Wall",
            "-Werror",
            "-shared",
            "-fPIC",
            *includes,
            source,
            "-o",
            folder / "c_extension.so",
        ]
    )
    assert built.returncode == 0, built.stderr
    (folder / "program.py").write_text(PROGRAM)
    return folder


@pytest.mark.parametrize("transport", ["direct", "loopback"])
def test_an_extension_makes_calls_without_the_gil(transport, folder):
    job = run_job(2, "--transport", transport, folder / "program.py", PYTHONPATH=PYTHONPATH)
    assert job.stdout.count("done") == 2, job.stdout + job.stderr

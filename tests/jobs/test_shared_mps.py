"""Several jobs under one MPS."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyshmem._system import gpus
from pyshmem._tools.cli import mps
from tests.support import PYTHONPATH, run_job, snippets
from tests.support.snippets import lines

gpu = snippets.gpu

# For each call, the other PEs of all the jobs have launched their kernels before any last one does. That one
# then runs a kernel whose block needs an SM to itself.
RIVAL = """
from pathlib import Path
import cupy
from tests.spmd.test_moe import Layer
from tests.support import eventually

shmem.init(timeout=30)
folder, jobs, me, n = Path(sys.argv[1]), int(sys.argv[2]), shmem.my_pe(), shmem.n_pes()
whole_sm = cupy.RawKernel('extern "C" __global__ void whole_sm() {}', "whole_sm")
room = whole_sm.max_dynamic_shared_size_bytes = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]

def meet(stage, arrives, pes):
    if arrives:
        (folder / f"{stage}-{os.getpid()}").touch()
    assert eventually(lambda: len(list(folder.glob(f"{stage}-*"))) == jobs * pes, 120)

def with_a_late_pe(name, call):
    whole_sm((1,), (1024,), (), shared_mem=room)
    call()
    cupy.cuda.Device().synchronize()
    meet(f"{name}.ready", True, n)
    if me == n - 1:
        meet(f"{name}.launched", False, n - 1)
        time.sleep(0.1)
        whole_sm((1,), (1024,), (), shared_mem=room)
    result = call()
    meet(f"{name}.launched", me < n - 1, n - 1)
    return result

for count in 1 << 15, 1 << 18, 1 << 23:
    source, target = cupy.full(count, me + 1, "float32"), cupy.empty(count, "float32")
    with_a_late_pe(f"sum{count}", lambda: shmem.sum_reduce(target, source))
    assert (target == n * (n + 1) // 2).all()

counts = cupy.full(n, count // n)
with_a_late_pe("alltoallv", lambda: shmem.alltoallv(target, source, counts))
assert (target.reshape(n, -1) == cupy.arange(1, n + 1)[:, None]).all()

layer = Layer("cuda", 8, 4, 3000, 1024).draw(0, [3000] * n)
layer.check_batch(with_a_late_pe("dispatch", layer.dispatch))
layer.check()
say("done")
"""


@pytest.mark.parametrize(("jobs", "pes"), [(4, 2), (2, 4)])
def test_jobs_do_not_keep_each_other_out(gpu, tmp_path, jobs, pes):
    script = tmp_path / "program.py"
    script.write_text(snippets.PREAMBLE + RIVAL)
    shared = contextlib.nullcontext({}) if mps.already_running() else mps.private(gpus.visible()[:1])
    with shared as env, ThreadPoolExecutor(jobs) as pool:
        results = pool.map(
            lambda _: run_job(pes, script, tmp_path, jobs, PYTHONPATH=PYTHONPATH, **env), range(jobs)
        )
        assert [lines(result) for result in results] == [["done"] * pes] * jobs

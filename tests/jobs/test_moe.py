"""Mistakes with a dispatcher that end the job, and the example of a layer of experts."""

import ast

import pytest

from tests.support import ROOT, run_job, snippets, whole, with_whole
from tests.support.snippets import lines

job, device, gpu = snippets.job, snippets.device, snippets.gpu

# A failed job can finalize and start again. In a call, `odd` is true on the last PE.
PROGRAM = """
from mpi4py import MPI
from pyshmem import moe

xp = numpy if DEVICE == "cpu" else __import__("cupy")
for index, call in enumerate(CALLS):
    shmem.init(timeout=20)
    odd = shmem.my_pe() == 2
    d, other = (moe.Dispatcher(6, 2, 40, 8, device=DEVICE, capacity=200) for _ in range(2))
    x, ids = xp.ones((41, 8), "float32"), xp.asarray(numpy.arange(82).reshape(41, 2) % 6)
    x, ids, many = x[:40], ids[:40].copy(), (x, ids)
    first, second = d.dispatch(x, ids), d.dispatch(x, ids)
    shmem.barrier_all()
    MPI.COMM_WORLD.Barrier()
    batch = y = None
    raised = outcome(exec, call, globals())
    later = outcome(shmem.quiet)
    spoilt = (batch is None or not batch.offsets.any()) and (y is None or bool(xp.isnan(y).all()))
    say(repr((index, shmem.my_pe(), raised, later, spoilt)))
    shmem.finalize()
"""

# Each call, the error, and what its message must name.
MISTAKES = {
    "y = d.combine(first.tokens, first) if odd else d.dispatch(x, ids) and None": (
        "MismatchError",
        "combine(float32[8]",
        "dispatch(float32[8])",
    ),
    "d.dispatch(x, ids, scales=x if odd else None)": ("MismatchError", "scales=float32[8]"),
    "y = d.combine(first.tokens.astype('float16' if odd else 'float32'), first)": (
        "MismatchError",
        "float16",
    ),
    "y = d.combine(first.tokens, second if odd else first)": ("MismatchError", "dispatch"),
    "d.dispatch(x[:, odd:], ids)": ("MismatchError", "dispatch() with a bad argument (ValueError)"),
    "moe.Dispatcher(6 + odd, 2, 40, 8, device=DEVICE)": ("MismatchError", "n_experts=6", "n_experts=7"),
}
ON_DEVICE = {
    "cpu": {
        "(other if odd else d).dispatch(x, ids)": ("MismatchError", "dispatcher 1", "dispatcher 2"),
        "shmem.barrier_all() if odd else d.dispatch(x, ids, wait=False).result()": (
            "MismatchError",
            "barrier",
        ),
    },
    "cuda": {
        "ids[39, 1] += 6 * odd; batch = d.dispatch(x, ids); y = d.combine(batch.tokens, batch)": (
            "KernelError",
            "PE 2 chose expert 7 for token 39",
        ),
        "b = d.dispatch(x, 0 * ids + 5); y = d.combine(b.tokens, b); batch = b if odd else None": (
            "KernelError",
            "240 rows to PE 2, more than its capacity of 200",
        ),
        "d.dispatch(*(many if odd else (x, ids)))": ("MismatchError", "more tokens than max_tokens"),
        "y = d.combine(first.tokens[: 5 if odd else None], first)": (
            "KernelError",
            "PE 2 has outputs of 5 rows",
        ),
    },
}


@pytest.mark.parametrize("transport", with_whole(["direct"], ["loopback"]))
def test_one_pes_mistake_is_named_on_every_pe(job, device, transport):
    """What the GPU has written by then is no result: offsets are zeros, and sums are NaN."""
    if device == "cuda":  # On a busy machine, compiling the kernels can use up the next job's time.
        lines(job(1, "from pyshmem import moe; shmem.init(); moe.Dispatcher(6, 2, 40, 8, device='cuda')"))
    mistakes = MISTAKES | ON_DEVICE[device]
    program = f"CALLS, DEVICE = {list(mistakes)!r}, {device!r}\n{PROGRAM}"
    said = sorted(map(ast.literal_eval, lines(job(3, program, PYSHMEM_TRANSPORT=transport))))
    assert len(said) == 3 * len(mistakes)
    for index, pe, raised, later, spoilt in said:
        call, (error, *words) = list(mistakes.items())[index]
        kinds = (error, "PeerError") if error == "KernelError" and pe != 2 else (error,)
        assert later.startswith(kinds) and all(word in later for word in words), (call, pe, raised, later)
        assert spoilt and (device == "cuda" or raised != "no error"), (call, pe)


# Each block takes most of an SM's shared memory, until the host releases it or 30 s have passed.
CROWDED = """
import cupy, cupyx
from mpi4py import MPI
from tests.spmd.test_moe import Layer, check_with_a_late_member

shmem.init(timeout=10)
hold = cupy.RawKernel(r'''
extern "C" __global__ void hold(volatile int* started, volatile int* released, int* expired) {
  started[blockIdx.x] = 1;
  for (int naps = 0; !*released && !*expired; ++naps) {
    __nanosleep(1000000);
    if (naps > 30000) *expired = 1;
  }
}''', "hold")
limits, me = cupy.cuda.Device().attributes, shmem.my_pe()
hold.max_dynamic_shared_size_bytes = room = limits["MaxSharedMemoryPerBlockOptin"]
held = limits["MultiProcessorCount"] - max(limits["MultiProcessorCount"] // 16, 2)
started, released, expired = (cupyx.zeros_pinned(size, "int32") for size in (held, 1, 1))
layers = [Layer("cuda", 8, 4, tokens, 1024).draw(0, [tokens] * 2) for tokens in (128, 3000)]
for layer in layers:  # Loading a kernel would wait for the one that holds the SMs.
    check_with_a_late_member(layer, None, wait=False)
shmem.barrier_all()
if me == 0:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        hold((held,), (1,), tuple(a.ctypes.data for a in (started, released, expired)), shared_mem=room)
    while not started.all():
        time.sleep(0.001)
MPI.COMM_WORLD.Barrier()
try:
    for layer in layers:
        for late, wait in (None, True), (0, True), (1, False):
            check_with_a_late_member(layer, late, wait)
finally:
    released[0] = 1
cupy.cuda.Device().synchronize()
say(expired[0])
"""


@snippets.both_transports
def test_calls_finish_while_another_kernel_holds_most_sms(gpu, job, transport):
    assert lines(job(2, CROWDED, PYSHMEM_TRANSPORT=transport)) == ["0", "0"]


UNREAD = """
from pyshmem import moe

shmem.init()
d, x = moe.Dispatcher(2, 1, 4, 8), numpy.ones((1, 8), "float32")
say(outcome(d.dispatch(x, [[7]], wait=False).result))
held = d.dispatch(x, [[8]], wait=False)
d.dispatch(x, [[1]])
say(outcome(shmem.finalize))
"""


def test_finalize_raises_the_error_of_a_pending_call_that_nobody_finished(job):
    said = sorted(lines(job(2, UNREAD)))
    assert len(said) == 4 and all(line.startswith("ValueError") for line in said), said
    assert [("expert 8" in line, "no result()" in line) for line in said] == [(0, 0)] * 2 + [(1, 1)] * 2


@whole
def test_the_example_trains_as_one_process_does():
    pytest.importorskip("torch")
    result = run_job(3, ROOT / "examples/models/experts.py", PYTHONPATH=ROOT, OMP_NUM_THREADS=1)
    assert result.returncode == 0 and result.stdout.startswith("3 PEs: the loss fell"), result.stderr

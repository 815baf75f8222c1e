"""Large private operands of collectives, which Linux may or may not let a neighbour read and write."""

import platform

import pytest

from tests.support import snippets

job = snippets.job

PROGRAM = """
import ctypes, errno, struct
shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()

def on_private_reads(action):
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, action), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0

rows = numpy.arange(n * n * 9000).reshape(n, n, 9000)

def sums():
    target = rows[me].copy()
    shmem.sum_reduce(target, target)
    assert (target == rows.sum(0)).all()
    shmem.reduce_scatter(target[0], rows[me])
    assert (target[0] == rows.sum(0)[me]).all()

def moves():
    target = numpy.zeros((n, 9000), int)
    shmem.alltoall(target, rows[me])
    assert (target == rows[:, me]).all()
    shmem.fcollect(target, rows[me, 1])
    assert (target == rows[:, 1]).all()
    shmem.broadcast(target, rows[me], 2)
    assert (target == rows[2]).all()

def check():
    {first}(), sums(), moves()

check()
if me == 1:
    on_private_reads(0x50000 | errno.EPERM)
check()
on_private_reads(0x80000000)  # Another attempt would now kill the process.
check()
say("done")
"""


@pytest.mark.parametrize(("first", "refused"), [("sums", "reads"), ("moves", "reads"), ("sums", "writes")])
def test_they_arrive_when_one_pe_is_refused_and_nobody_asks_again(job, first, refused):
    if not (readv := {"x86_64": 310, "aarch64": 270}.get(platform.machine())):
        pytest.skip("the number of process_vm_readv is not known")
    call = readv + (refused == "writes")
    assert snippets.lines(job(3, PROGRAM.format(call=call, first=first))) == ["done"] * 3


def test_no_peer_writes_an_operand_once_its_sum_has_failed(job):
    """PE 1 is stopped within its long slice, and goes on after PE 0 has timed out and reused the array."""
    program = """
        import signal, threading
        from mpi4py import MPI

        pids, x = MPI.COMM_WORLD.allgather(os.getpid()), numpy.zeros(32 << 20, "float32")
        shmem.init(timeout=1)
        me = shmem.my_pe()

        def stop_pe_1():
            while not x[len(x) // 2]:
                time.sleep(0.0001)
            os.kill(pids[1], signal.SIGSTOP)

        x[:] = me
        stopper = threading.Thread(target=stop_pe_1 if me == 0 else None)
        stopper.start()
        try:
            shmem.sum_reduce(x, x)
            stopper.join()
            shmem.barrier_all()
        except shmem.TimeoutError:
            if me == 0:
                x[:] = -1
                os.kill(pids[1], signal.SIGCONT)
        MPI.COMM_WORLD.Barrier()
        say(me == 1 or (x == -1).all())
    """
    assert snippets.lines(job(2, program)) == ["True"] * 2


@pytest.mark.parametrize("n", [2, 3])
def test_sums_have_the_bits_that_symmetric_arrays_give(job, n):
    """The lengths are random, so slices and steps end anywhere."""
    program = """
        import ml_dtypes
        shmem.init()
        me, n = shmem.my_pe(), shmem.n_pes()
        lengths, values = numpy.random.default_rng(0), numpy.random.default_rng(me + 1)
        for dtype in ("float32", "bfloat16", "longdouble", "complex128"):
            for op, size in (("sum", (2 << 20, 4 << 20)), ("avg", (60_000, 600_000))):
                each = int(lengths.integers(*size)) // numpy.dtype(dtype).itemsize
                source = values.standard_normal((n, each)).astype(dtype)
                expected, target, block = shmem.empty(source.shape, dtype), source.copy(), source.copy()
                expected[...] = source
                shmem.reduce(expected, expected, op=op)
                shmem.reduce(target, target, op=op)
                shmem.reduce(fresh := numpy.zeros_like(source), source, op=op)
                assert (target == expected).all() and (fresh == expected).all(), (dtype, op)
                shmem.reduce_scatter(block[me], block, op=op)
                shmem.reduce_scatter(source[0], source, op=op)
                assert (block[me] == expected[me]).all() and (source[0] == expected[me]).all(), (dtype, op)
        say("done")
    """
    assert snippets.lines(job(n, program)) == ["done"] * n


def test_two_mappings_of_one_file_may_be_source_and_target(job, tmp_path):
    program = f"""
        shmem.init()
        me, n = shmem.my_pe(), shmem.n_pes()
        rows, file = numpy.arange(n * n * 40000).reshape(n, n, -1), f"{tmp_path}/{{me}}"
        rows[me].tofile(file)
        source, target = (numpy.memmap(file, int, mode, shape=rows[me].shape) for mode in ("r", "r+"))
        for _ in range(20):
            target[:] = rows[me]
            shmem.alltoall(target, source)
            assert (target == rows[:, me]).all()
        say("done")
    """
    assert snippets.lines(job(2, program)) == ["done"] * 2

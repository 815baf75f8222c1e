"""Large private operands of collectives, which Linux may or may not let a neighbour read."""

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

def check():
    rows, target = numpy.arange(n * n * 9000).reshape(n, n, 9000), numpy.zeros((n, 9000), int)
    shmem.alltoall(target, rows[me])
    assert (target == rows[:, me]).all()
    shmem.fcollect(target, rows[me, 1])
    assert (target == rows[:, 1]).all()
    shmem.broadcast(target, rows[me], 2)
    assert (target == rows[2]).all()

check()
if me == 1:
    on_private_reads(0x50000 | errno.EPERM)
check()
on_private_reads(0x80000000)  # Another attempt would now kill the process.
check()
say("done")
"""


def test_they_arrive_when_one_pe_is_refused_and_nobody_asks_again(job):
    if not (call := {"x86_64": 310, "aarch64": 270}.get(platform.machine())):
        pytest.skip("the number of process_vm_readv is not known")
    assert snippets.lines(job(3, PROGRAM.format(call=call))) == ["done"] * 3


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

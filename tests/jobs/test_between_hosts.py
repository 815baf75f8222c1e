"""How much of a collective's data crosses between hosts."""

import ast

import pytest

from tests.support import snippets, whole

job, device = snippets.job, snippets.device

BYTES = 3 << 20
PROGRAM = f"""
    import contextlib, socket, struct
    shmem.init(timeout=60)
    me, n = shmem.my_pe(), shmem.n_pes()
    target, source = (shmem.zeros({BYTES}, "uint8", device=os.environ["DEVICE"]) for _ in range(2))

    def received():
        # Linux counts each connection in tcpi_bytes_received.
        total = 0
        for fd in map(int, os.listdir("/proc/self/fd")):
            if os.path.exists(path := f"/proc/self/fd/{{fd}}") and "socket" in os.readlink(path):
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
                    info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136)
                    total += struct.unpack_from("Q", info, 128)[0]
        return total

    def crossed(call, dtype, *arguments, **keywords):
        before = received()
        shmem.barrier_all()
        call(target.view(dtype), source.view(dtype), *arguments, **keywords)
        shmem.barrier_all()
        total = numpy.array([received() - before])
        shmem.sum_reduce(total, total)
        return int(total[0]) / {BYTES}

    found = {{
        "broadcast": crossed(shmem.broadcast, "uint8", 1),
        **{{dtype: crossed(shmem.sum_reduce, dtype) for dtype in ("int32", "float32", "float16")}},
        "fcollect": crossed(shmem.fcollect, "uint8", size={BYTES} // n),
        "reduce_scatter": crossed(shmem.reduce_scatter, "float32", size={BYTES} // n // 4),
    }}
    if me == 0:
        say(found)
"""


@pytest.mark.parametrize(("per_host", "subtrees"), [(2, 1), pytest.param(3, 2, marks=whole)])
def test_data_crosses_once_for_each_host(job, device, per_host, subtrees):
    """In multiples of the message. Each of two hosts sends half of each partial result, and of the sum."""
    (line,) = snippets.lines(job(2 * per_host, PROGRAM, PYSHMEM_TEST_HOST_PES=per_host, DEVICE=device))
    found = ast.literal_eval(line)
    expected = {"broadcast": 1, "int32": 2, "float32": subtrees + 1, "float16": 2 * subtrees + 1}
    if device == "cuda":
        expected |= {"fcollect": 1, "reduce_scatter": subtrees}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.03)

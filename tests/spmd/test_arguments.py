"""Bad arguments raise before any byte moves, and the job goes on."""

import numpy
import pytest

import pyshmem as shmem
from tests.spmd.helpers import counted, host


def test_bad_calls_change_nothing(device, xp, n, right):
    a, small = shmem.zeros(4, "int64", device=device), shmem.zeros(16, "uint8", device=device)
    real, grid = shmem.zeros(4, "float32", device=device), shmem.zeros((2, 3), "int64", device=device)
    signal, private, ones = shmem.new_signal(device=device), xp.zeros(4, "int64"), numpy.ones(4, "int64")
    freed = shmem.zeros(4, "int64", device=device)
    stale = freed[1:]
    shmem.free(freed)
    del freed
    later = shmem.zeros(4, "int64", device=device)
    frozen = numpy.broadcast_to(ones, 4)
    add = shmem.SIGNAL_ADD
    cases = [
        (ValueError, f"PE -1 .* {n} PEs", lambda: shmem.put(a, ones, -1)),
        (ValueError, f"PE {n + 3} .* {n} PEs", lambda: shmem.get(private, a, n + 3)),
        (ValueError, "out of range", lambda: shmem.atomic_inc(a[:1], 1 << 70)),
        (TypeError, "float", lambda: shmem.put(a, ones, 0.0)),
        (ValueError, "not symmetric", lambda: shmem.put(private, ones, right)),
        (ValueError, "not symmetric", lambda: shmem.get(a, private, right)),
        (ValueError, "freed", lambda: shmem.put(stale, 1, right)),
        (ValueError, r"\(12,\).*\(4,\)", lambda: shmem.put(a, numpy.ones(12, "int64"), right)),
        (ValueError, r"\(3, 2\).*\(2, 3\)", lambda: shmem.put(grid, numpy.ones((3, 2), "int64"), right)),
        (ValueError, r"\(3,\).*\(2, 3\)", lambda: shmem.put(grid, [1, 2, 3], right)),
        (ValueError, r"\(4,\).*\(2,\)", lambda: shmem.get(private[:2], a, right)),
        (ValueError, "size 5 .* 4", lambda: shmem.put(a, ones, right, 5)),
        (ValueError, "size -1", lambda: shmem.put(a, ones, right, size=-1)),
        (TypeError, "float64.*int64", lambda: shmem.put(a, numpy.ones(4), right)),
        (TypeError, "int64.*float64", lambda: shmem.get(numpy.ones(4), a, right)),
        (TypeError, "1.5.*uint8", lambda: shmem.put(small, 1.5, right)),
        (ValueError, "300.*uint8", lambda: shmem.put(small, [1, 300], right)),
        (ValueError, "float32", lambda: shmem.put(real, 1e300, right)),
        (TypeError, "NoneType", lambda: shmem.put(a, None, right)),
        (TypeError, "list", lambda: shmem.get([0] * 4, a, right)),
        (ValueError, "read-only", lambda: shmem.get(frozen, a, right)),
        (TypeError, "ctx", lambda: shmem.put(a, ones, right, ctx=3)),
        (TypeError, "'pe'", lambda: shmem.put(a, ones)),
        (TypeError, "'count'", lambda: shmem.put(a, ones, right, count=1)),
        (TypeError, "multiple", lambda: shmem.put(a, ones, right, pe=1)),
        (TypeError, "positional", lambda: shmem.barrier_all(None)),
        (ValueError, r"one element.*\(4,\)", lambda: shmem.atomic_add(a, 1, right)),
        (ValueError, r"one element.*\(0,\)", lambda: shmem.atomic_add(a[:0], 1, right)),
        (ValueError, "misaligned", lambda: shmem.atomic_add(small[1:9].view("int64"), 1, right)),
        (TypeError, "uint8", lambda: shmem.atomic_add(small[:1], 1, right)),
        (TypeError, "atomic_xor.*float32", lambda: shmem.atomic_xor(real[:1], 1, right)),
        (TypeError, "0.5", lambda: shmem.atomic_add(a[:1], 0.5, right)),
        (ValueError, str(1 << 63), lambda: shmem.atomic_add(a[:1], 1 << 63, right)),
        (TypeError, "uint64.*int64", lambda: shmem.put_signal(a, ones, right, later[:1], 1, add)),
        (
            ValueError,
            "not symmetric",
            lambda: shmem.put_signal(a, ones, right, xp.zeros(1, "uint64"), 1, add),
        ),
        (ValueError, "-1", lambda: shmem.put_signal(a, ones, right, signal, -1, add)),
        (TypeError, "sigop", lambda: shmem.put_signal(a, ones, right, signal, 1, shmem.CMP_EQ)),
        (TypeError, "cmp", lambda: shmem.signal_wait_until(signal, shmem.SIGNAL_SET, 0)),
        (TypeError, "cmp", lambda: shmem.wait_until(a[:1], 0, 0)),
        (ValueError, "'=>'", lambda: shmem.test(a[:1], "=>", 0)),
        (ValueError, "not symmetric", lambda: shmem.wait_until(private[:1], "==", 0)),
        (TypeError, "stream", lambda: shmem.quiet(stream="default")),
    ]
    if n > 1 and (theirs := shmem.ptr(a, right)) is not None:
        cases.append((ValueError, "not symmetric", lambda: shmem.put(theirs, ones, right)))
    if device == "cpu":
        beyond = numpy.lib.stride_tricks.as_strided(a, (400,))
        cases.append((ValueError, "outside", lambda: shmem.put(beyond, 1, right)))
        cases.append((TypeError, r"a\[3:4\]", lambda: shmem.atomic_inc(a[3], right)))
    else:
        on_cpu = shmem.new_signal()
        cases.append((ValueError, "cpu.*cuda", lambda: shmem.put_signal(a, ones, right, on_cpu, 1, add)))

    before = shmem.stats()
    for error, text, call in cases:
        with pytest.raises(error, match=text):
            call()
    assert not any(counted(before).values())
    shmem.barrier_all()
    assert not any(host(array).any() for array in (a, small, real, grid, signal, private, later, stale))


def test_every_dtype_has_an_atomic_or_a_type_error(device, right):
    for dtype in map(numpy.dtype, "?bBhHiIlLqQefdFD"):
        a = shmem.zeros(1, dtype, device=device)
        for call in (shmem.atomic_fetch_add, shmem.atomic_fetch_or):
            if dtype.itemsize in (4, 8) and dtype.kind in ("iuf" if call is shmem.atomic_fetch_add else "iu"):
                assert call(a, 0, right) == 0
            else:
                with pytest.raises(TypeError, match=dtype.name):
                    call(a, 0, right)

import gc
import threading
import weakref

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import counted, host, load, pattern, scaled

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]
HOST_DTYPES = ["g", "G", "S3", "U2", "M8[s]", ">i4", [("a", "i1"), ("b", "f8")]]
SHAPE = (6, 5, 8)


def random_view(rng, shape=None):
    """A function that takes the same view of any array of SHAPE: sliced, reversed and transposed."""
    order = rng.permutation(3)
    extents = shape or [rng.integers(1, 6) for _ in SHAPE]
    slices = []
    for extent, full in zip(extents, numpy.take(SHAPE, order), strict=True):
        step = rng.integers(1, (full - 1) // max(extent - 1, 1) + 1)
        start = rng.integers(0, full - (extent - 1) * step)
        slices.append(
            (slice(start, start + (extent - 1) * step + 1, step), slice(None, None, rng.choice([1, 1, -1])))
        )
    picks, flips = zip(*slices, strict=True)
    return lambda array: array.transpose(tuple(order))[picks][flips]


@pytest.mark.parametrize("size", [1, 7, 28, 29, 92, 93, 4097, 65537, (3 << 20) + 5])
def test_sizes_and_offsets(device, xp, me, left, right, size):
    a = shmem.zeros(size + 40, "uint8", device=device)
    source = shmem.array(pattern(me, size + 40, "uint8"), device=device)
    for at, start, local in [(0, 0, source), (3, 19, source), (16, 1, xp.array(source))]:
        load(a, 0)
        shmem.put(a[at : at + size], local[start : start + size], right)
        shmem.barrier_all()
        expected = numpy.zeros(size + 40, "uint8")
        expected[at : at + size] = pattern(left, size + 40)[start : start + size]
        assert_array_equal(host(a), expected)

        back = xp.zeros(size + 2, "uint8")
        shmem.get(back[1:-1], a[at : at + size], right)
        assert_array_equal(host(back), numpy.r_[0, pattern(me, size + 40)[start : start + size], 0])


def test_every_dtype(device, xp, me, left, right):
    for dtype in DTYPES + (HOST_DTYPES if device == "cpu" else []):
        a = shmem.zeros(9, dtype, device=device)
        shmem.put(a[1::2], xp.asarray(pattern(me, 4, dtype)), right)
        shmem.barrier_all()
        expected = numpy.zeros(9, dtype)
        expected[1::2] = pattern(left, 4, dtype)
        assert_array_equal(host(a), expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_random_views_equal_numpy_assignment(device, xp, me, left, right, dtype):
    rng = numpy.random.default_rng(7)
    remote = shmem.zeros(SHAPE, dtype, device=device)
    for case in range(12):
        there = random_view(rng)
        with_size = case % 3 == 0
        here = random_view(rng, None if with_size else there(remote).shape)
        size = rng.integers(0, min(there(remote).size, here(remote).size) + 1) if with_size else None

        load(remote, pattern(100 + me, SHAPE))
        shmem.put(there(remote), here(xp.asarray(pattern(me, SHAPE, dtype))), right, size)
        shmem.barrier_all()
        expected = pattern(100 + me, SHAPE, dtype)
        there(expected).flat[:size] = here(pattern(left, SHAPE)).flat[:size]
        assert_array_equal(host(remote), expected)

        local = xp.zeros(SHAPE, dtype)
        shmem.get(here(local), there(remote), right, size=size)
        expected = numpy.zeros(SHAPE, dtype)
        here(expected).flat[:size] = here(pattern(me, SHAPE)).flat[:size]
        assert_array_equal(host(local), expected)


def test_columns_prefixes_scalars_and_lists(device, me, left, right):
    a, b = shmem.zeros((4, 3), "int32", device=device), shmem.zeros(10, "float32", device=device)
    shmem.put(a[:, 1], [me, 2, 3, 4], right)
    shmem.put(a[:, 2], 9, right)
    shmem.put(a[0, 0, ...], numpy.int8(-5), right)
    shmem.put(b[3::2], (0.5, 1.5), right)
    shmem.put(b[::-2][:1], 7, right)
    shmem.put(b, 2.5, right, size=2)
    for nothing in (b[4:4], a[:0]):
        shmem.put(nothing, numpy.empty(nothing.shape, nothing.dtype), right)
        shmem.get(numpy.empty(nothing.shape, nothing.dtype), nothing, right)
    shmem.put(b, [], right)
    shmem.barrier_all()
    assert host(a).tolist() == [[-5, left, 9], [0, 2, 9], [0, 3, 9], [0, 4, 9]]
    assert host(b).tolist() == [2.5, 2.5, 0, 0.5, 0, 1.5, 0, 0, 0, 7]

    filled, longer = numpy.zeros((2, 2), "int32"), numpy.ones(5, "int32")
    shmem.get(filled, a[0, 0, ...], right)
    shmem.get(longer, a[:3, 1], right)
    assert filled.tolist() == [[-5, -5], [-5, -5]] and longer.tolist() == [me, 2, 3, 1, 1]


def test_large_scattered_operands(device, xp, me, left, right):
    a = shmem.zeros((3000, 200), "float32", device=device)
    shmem.put(a[:, 3:190], xp.asarray(pattern(me, (187, 3000), "float32")).T, right)
    shmem.barrier_all()
    assert_array_equal(host(a), numpy.pad(pattern(left, (187, 3000)).T, [(0, 0), (3, 10)]))
    back = xp.zeros((3000, 374), "float32")
    shmem.get(back[:, ::2], a[:, 3:190], right)
    assert_array_equal(host(back)[:, ::2], pattern(me, (187, 3000)).T)
    assert not host(back)[:, 1::2].any()


@pytest.mark.parametrize("ahead", [1, 16, 31, 4096 + 16, -4096 + 16])
def test_a_target_a_few_bytes_further_into_its_page(ahead, me, right):
    """Such copies go in pieces, unless that would overwrite their own source."""
    size, start = 3 * 2048 + 5, 8192
    table, private = shmem.zeros(5 * 4096, "uint8", align=4096), numpy.zeros(4 * 4096, "uint8")
    table[:] = original = numpy.random.default_rng(0).integers(0, 256, table.size, "uint8")
    target = private[(ahead - private.ctypes.data) % 4096 :][:size]
    shmem.barrier_all()
    shmem.get(target, table[start : start + size], right)
    assert_array_equal(target, original[start : start + size])
    assert numpy.count_nonzero(private) == numpy.count_nonzero(target)
    shmem.barrier_all()
    shmem.put(table[start + ahead :][:size], table[start : start + size], me)
    shmem.quiet()
    original[start + ahead :][:size] = original[start : start + size].copy()
    assert_array_equal(table, original)


def test_overlap_with_oneself(device, me):
    a = shmem.empty(5000, "int64", device=device)
    for call in (shmem.put, shmem.get):
        for target, source in [(numpy.s_[1:], numpy.s_[:-1]), (numpy.s_[:], numpy.s_[::-1])]:
            load(a, numpy.arange(5000))
            call(a[target], a[source], me)
            shmem.quiet()
            expected = numpy.arange(5000)
            expected[target] = numpy.arange(5000)[source]
            assert_array_equal(host(a), expected)


@pytest.mark.gpu
def test_every_pairing_of_devices(device, me, left, right):
    import cupy

    a = shmem.zeros((40, 50), device=device)
    for lib in (numpy, cupy):
        load(a, 0)
        shmem.put(a[:, ::2], lib.asarray(pattern(me, (25, 40), float)).T, right)
        shmem.barrier_all()
        assert_array_equal(host(a)[:, ::2], pattern(left, (25, 40)).T)
        back, part = lib.zeros((25, 40)), lib.zeros((3, 4))
        shmem.get(back.T, a[:, ::2], right)
        shmem.get_nbi(part.T, a[0, ::2], right, size=5)
        shmem.quiet()
        assert_array_equal(host(back), pattern(me, (25, 40)))
        assert_array_equal(host(part).T.ravel(), [*pattern(me, (25, 40))[:5, 0], *[0] * 7])


def test_dlpack_operands(device, xp, me, left, right):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, back = shmem.zeros(30, "int64", device=device), xp.zeros(30, "int64")
    shmem.put(a, Foreign(xp.asarray(pattern(me, 30))), right)
    shmem.barrier_all()
    shmem.get(Foreign(back), a, right)
    assert_array_equal(host(a), pattern(left, 30))
    assert_array_equal(host(back), pattern(me, 30))


def test_put_consumes_a_host_source(device, me, left, right):
    a, source = shmem.zeros((20, 5000), "int64", device=device), numpy.empty(5000, "int64")
    for row in range(20):
        source[:] = me + row
        shmem.put(a[row], source, right)
    shmem.barrier_all()
    assert_array_equal(host(a), numpy.add.outer(left + numpy.arange(20), numpy.zeros(5000)))


def test_nbi_keeps_its_operands_until_quiet(device, xp, me, left, right):
    a, sources = shmem.zeros((30, 2000), "int64", device=device), []
    for row in range(30):
        source = xp.asarray(pattern(me + row, 2000))
        shmem.put_nbi(a[row], source, right)
        sources.append(weakref.ref(source))
    del source
    shmem.barrier_all()
    gc.collect()
    assert_array_equal(host(a), [pattern(left + row, 2000) for row in range(30)])
    assert not any(source() is not None for source in sources)


def test_more_posts_than_the_ring_holds(me, left, right):
    count = scaled(70_000, 5000)
    a, wide = shmem.zeros(count, "int64"), shmem.zeros((5000, 16), "int64")
    for i in range(count):
        shmem.put_nbi(a[i : i + 1], me + i, right)
    for i in range(5000):
        shmem.put_nbi(wide[i], numpy.full(16, me - i), right)
    shmem.barrier_all()
    assert_array_equal(a, left + numpy.arange(count))
    assert_array_equal(wide[:, 15], left - numpy.arange(5000))


def test_threads(device, xp, me, left, right):
    a, total = shmem.zeros((4, 300), "int64", device=device), shmem.zeros(1, "int64", device=device)
    rounds, wrong = 200 if device == "cpu" else 10, []

    def work(row):
        back = numpy.empty(300, "int64")
        for i in range(rounds):
            shmem.put(a[row], numpy.full(300, me + row + i), right)
            shmem.atomic_inc(total, right)
            shmem.quiet()
            shmem.get(back, a[row], right)
            wrong.extend(back[back != me + row + i])

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    shmem.barrier_all()
    assert not wrong and host(total)[0] == 4 * rounds
    assert list(host(a)[:, 0]) == [left + row + rounds - 1 for row in range(4)]


def test_stats(device, xp, direct, right):
    a, local = shmem.zeros(512, device=device), xp.zeros(512)
    shmem.quiet()  # the flags of the allocation's barriers
    before = shmem.stats()
    shmem.put(a, local, right)
    shmem.get(local[:100], a[:100], right)
    shmem.quiet()
    counts = counted(before)
    shmem.barrier_all()
    assert (counts["bytes_put"], counts["bytes_got"]) == (4096, 800)
    assert 1 <= counts["quiets"] < counted(before)["quiets"]
    for name in ("wqes", "doorbells", "cqes"):
        assert (counts[name] == 0) if direct else (counts[name] >= 2)


@pytest.mark.large
def test_two_gibibytes_and_a_bit(device, me, n):
    a = shmem.empty((2 << 30) // 8 + 1, "int64", device=device)
    marks = [0, (1 << 27) - 1, 1 << 27, a.size - 1]
    for i in marks:
        a[i] = i + 1 if me == 0 else 0
    shmem.barrier_all()
    if me == 0:
        shmem.put(a, a, n - 1)
    shmem.barrier_all()
    if me == n - 1:
        assert [int(a[i]) for i in marks] == [i + 1 for i in marks]


def test_a_target_from_before_dlpack_had_versions(right):
    class Old:
        def __init__(self, array):
            self.__dlpack__ = lambda stream=None: array.__dlpack__()
            self.__dlpack_device__ = array.__dlpack_device__

    a, back = shmem.full(3, shmem.my_pe(), "int64"), numpy.full(3, -1)
    shmem.get(Old(back), a, right)
    assert_array_equal(back, right)

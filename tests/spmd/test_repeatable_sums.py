"""A float reduction has the same bits however it runs.

Every job compares with the one reference here, so lengths, memories, devices, transports and hosts all agree.
"""

import ctypes
import ctypes.util
import itertools
import platform

import numpy
import pytest

import pyshmem as shmem
from tests.spmd.helpers import host, launch
from tests.spmd.test_collectives import HALVES, PERIOD, repeated, thinned

FLOATS = [*HALVES, *map(numpy.dtype, ["float32", "float64"])]
# In bytes. Each algorithm on each device takes some of these.
LENGTHS = [8, 200, 5008, 70_000, 600_016, 3 << 20]
STEPS = {
    "sum": numpy.add,
    "avg": numpy.add,
    "prod": numpy.multiply,
    "min": lambda a, b: numpy.where((b < a) | (b != b), b, a),
    "max": lambda a, b: numpy.where((b > a) | (b != b), b, a),
}


def bits(array):
    return array.view(f"u{array.itemsize}")


def terms(n, dtype):
    """A row for each rank. Their sums depend on their order, and some are subnormal, infinite or NaN."""
    rng, shape = numpy.random.default_rng(n), (n, PERIOD)
    values = (rng.normal(size=shape) * 2.0 ** rng.integers(-12, 13, shape)).astype(dtype)
    sign = 1 << 8 * values.itemsize - 1
    raw = bits(values)
    raw[:, 1::9] = raw[:, 1::9] & sign | rng.integers(0, 50, raw[:, 1::9].shape, raw.dtype)
    values[:, 5::40] = rng.choice([numpy.inf, -numpy.inf, 0.0, -0.0], values[:, 5::40].shape)
    raw[rng.integers(n), 7::50] = 2 * sign - 2  # a NaN with a sign and a payload
    return values


def tree(step, rows):
    if len(rows) == 1:
        return rows[0]
    half = 1 << (len(rows) - 1).bit_length() - 1
    return step(tree(step, rows[:half]), tree(step, rows[half:]))


def reference(rows, op="sum"):
    if not len(rows):
        return numpy.zeros(PERIOD, rows.dtype)
    with numpy.errstate(all="ignore"):
        total = tree(STEPS[op], rows.astype("float32") if rows.itemsize == 2 else rows)
        result = (total / total.dtype.type(len(rows)) if op == "avg" else total).astype(rows.dtype)
    bits(result)[numpy.isnan(total)] = (1 << 8 * result.itemsize - 1) - 1
    return result


class Operands:
    def __init__(self, device, xp):
        self.symmetric = shmem.empty((2, max(LENGTHS) + 64), "uint8", device=device)
        self.private = xp.empty(self.symmetric.shape, "uint8")
        self.xp = xp

    def __call__(self, values, count, place="private", skip=0):
        """A target of `count` elements, and a source that holds `values`. Both start `skip` elements in."""
        target, source = getattr(self, place)[:, skip * values.itemsize :]
        source[: values.nbytes] = self.xp.asarray(values.view("uint8"))
        return target[: count * values.itemsize].view(values.dtype), source[: values.nbytes].view(
            values.dtype
        )


@pytest.fixture
def operands(device, xp):
    return Operands(device, xp)


def assert_same_bits(target, expected, *label):
    wrong = numpy.flatnonzero(host(bits(target)) != bits(expected))
    assert not wrong.size, (label, f"{wrong.size} of {expected.size} differ", wrong[:5], expected[wrong[:5]])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_length_position_and_memory_do_not_matter(operands, device, me, n, dtype):
    rows = terms(n, dtype)
    cases = zip(itertools.product(LENGTHS, ["private", "symmetric"]), itertools.cycle(["sum", "sum", "avg"]))
    for index, ((length, place), op) in thinned(enumerate(cases), device, 3, str(dtype)):
        count = length // dtype.itemsize
        target, source = operands(repeated(rows[me], count, index), count, place, skip=index % 5 == 0)
        shmem.reduce(target, source, op)
        assert_same_bits(target, repeated(reference(rows, op), count, index), length, place, op)


@pytest.mark.parametrize("op", STEPS)
def test_reduce_scatter_gives_the_same_bits(operands, device, me, n, op):
    cases = zip(itertools.cycle(FLOATS), [24, 5008, 200_000, max(LENGTHS) // n // 16 * 16])
    for dtype, length in thinned(cases, device, 1, op):
        rows, count = terms(n, dtype), length // dtype.itemsize
        target, source = operands(
            repeated(rows[me], count * n), count, "symmetric" if op == "sum" else "private"
        )
        shmem.reduce_scatter(target, source, op)
        assert_same_bits(target, repeated(reference(rows, op), count, count * me), dtype, length)


@pytest.mark.parametrize("op", ["prod", "min", "max"])
def test_the_other_operations(operands, device, me, n, op):
    for dtype, count in thinned(itertools.product(FLOATS, [PERIOD, 90_000]), device, 1, op):
        rows = terms(n, dtype)
        target, source = operands(repeated(rows[me], count), count)
        shmem.reduce(target, source, op)
        assert_same_bits(target, repeated(reference(rows, op), count), dtype, count)


def test_a_scan_is_the_sum_over_the_first_ranks(operands, device, me, n):
    for dtype, count in thinned(zip(FLOATS, [PERIOD, 300_001, 4, 70_000], strict=True), device, 1):
        rows = terms(n, dtype)
        for scan, ranks in ((shmem.sum_inscan, me + 1), (shmem.sum_exscan, me)):
            target, source = operands(repeated(rows[me], count), count)
            scan(target, source)
            assert_same_bits(target, repeated(reference(rows[:ranks]), count), scan, dtype, count)


def test_ranks_matter_and_not_the_pes_that_hold_them(operands, device, n):
    """Between hosts, these orders give a host one subtree, several, or only single ranks."""
    orders = [
        [*range(1, n), 0],
        [*range(0, n, 2), *range(1, n, 2)],
        [*range(n)][::-1],
        [*range(n)][: n - 1 or 1],
    ]
    for pes, dtype in thinned(zip(orders, FLOATS, strict=True), device, 1):
        with shmem.Team.of(pes) as team:
            for count in (PERIOD, 300_000) if team else ():
                rows = terms(len(pes), dtype)
                target, source = operands(repeated(rows[team.my_pe()], count), count)
                shmem.reduce(target, source, "avg", team=team)
                assert_same_bits(target, repeated(reference(rows, "avg"), count), pes, count)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_products_are_not_fused(operands, me, n, dtype):
    def multiply(a, b):
        return numpy.stack([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])

    real = numpy.empty(0, dtype).real.dtype
    parts = numpy.random.default_rng(0).normal(size=(n, 2, 50)).astype(real)
    target, source = operands(parts[me].T.ravel().view(dtype), 50)
    shmem.prod_reduce(target, source)
    assert_same_bits(target.view(real), tree(multiply, parts).T.ravel())
    shmem.reduce(target, source, "avg")
    assert_same_bits(target.view(real), (tree(numpy.add, parts) / real.type(n)).T.ravel())


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_only_floats_have_an_average(dtype):
    a = numpy.ones(2, dtype)
    with pytest.raises(TypeError, match=f"'avg' for dtype {dtype}"):
        shmem.reduce(a, a, "avg")


def test_a_threads_rounding_mode_does_not_matter_and_is_kept(me, n):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    rows, total, one = terms(n, "float32"), numpy.empty(PERIOD, "float32"), numpy.ones(1)
    libm.fesetround(upward)
    try:
        shmem.sum_reduce(total, rows[me])
        rounds_up = one + 1e-30 > 1
    finally:
        libm.fesetround(0)
    assert rounds_up
    assert_same_bits(total, reference(rows))


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "number"), [("sum", 0), ("min", 2), ("avg", 7)])
def test_a_kernel_gets_the_same_bits(me, n, op, number):
    import cupy

    rows = terms(n, "float32")
    values, succeeded = cupy.asarray(rows[me]), cupy.zeros(1, "int32")
    launch(
        "collectives.cu",
        "collective",
        1,
        96,
        shmem.device_ctx(),
        values,
        values,
        PERIOD,
        3,
        number,
        4,
        succeeded,
    )
    assert_same_bits(values, reference(rows, op))

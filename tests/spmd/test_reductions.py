"""What reductions compute: every dtype with every operation, rounding, and NaN."""

import itertools

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import gathered
from tests.spmd.test_collectives import (
    HALVES,
    SCRATCH,
    UFUNCS,
    Checker,
    Region,
    block_for,
    case,
    dtypes,
    thinned,
)


@pytest.fixture
def check(device):
    return Checker(device, 1 << 20)


@pytest.fixture
def reduced(check):
    def run(values, op="sum"):
        source, target = (Region(memory, 0, values.size, values.dtype) for memory in check.private)
        source.expected[:] = values
        source.upload()
        shmem.reduce(target.array, source.array, op)
        raw = target.memory[target.start :][: values.nbytes]
        return (raw.copy() if isinstance(raw, numpy.ndarray) else raw.get()).view(values.dtype)

    return run


def exists(op, dtype):
    if op in ("and", "or", "xor"):
        return dtype.kind in "biu"
    return dtype.kind != "c" or op in ("sum", "prod")


@pytest.mark.parametrize("op", UFUNCS)
def test_every_dtype_is_right_or_named_in_a_type_error(check, device, op):
    for dtype in thinned(dtypes(device), device, 3, op):
        if exists(op, dtype):
            check("reduce", 1, dtype, op=op)
            check("reduce", 4200 // dtype.itemsize + 1, dtype, op=op)
        else:
            a = Region(check.private[0], 0, 1, dtype)
            a.upload()
            with pytest.raises(TypeError, match=dtype.name):
                shmem.reduce(a.array, a.array, op)
            a.verify(dtype)


def test_reduce_scatter_has_every_operation(check, device):
    for op, count in thinned(itertools.product(UFUNCS, [1, 1500]), device, 4):
        check("reduce_scatter", count, "int16", op=op)


@pytest.mark.parametrize("dtype", ["U1", "datetime64[s]", "i4,i4", "O"])
def test_other_dtypes_are_refused(dtype):
    a = numpy.zeros(2, dtype)
    with pytest.raises(TypeError, match="dtype"):
        shmem.sum_reduce(a, a)


def test_the_named_forms(device, xp, me, n):
    for op in thinned(UFUNCS, device, 2):
        values, result, _ = case("reduce", 0, me, n, 50, "int64", op=op)
        target = xp.empty(50, "int64")
        getattr(shmem, f"{op}_reduce")(target, xp.asarray(values))
        assert target.tolist() == result.tolist()


def test_counts_that_do_not_divide_among_the_pes(check, device, n):
    for count in (0, 1, n - 1, 256, 257, 1024 * n + 1):
        for place in thinned(["symmetric", "private"], device, 1, count):
            check("reduce", count, "float64", place)


def test_three_and_a_half_times_the_worlds_scratch(device, n):
    size = 7 * SCRATCH * (16 if device == "cuda" else 1) // 2
    check = Checker(device, size)
    cases = [("reduce", "symmetric"), ("reduce", "private"), ("reduce_scatter", "private")]
    for name, place in cases if device == "cpu" else cases[1:2]:
        check(name, block_for(name, size // 4, n), "float32", place)


def test_every_pe_gets_the_same_bits(reduced, device, me, n):
    """These sums depend on the order of their terms."""
    for count, dtype in thinned(itertools.product([2, 100, 20_001], ["float32", "float64"]), device, 3):
        rng = numpy.random.default_rng(count)
        terms = (rng.normal(size=(n, count)) * 10.0 ** rng.integers(-3, 4, (n, count))).astype(dtype)
        result = reduced(terms[me])
        bound = n * numpy.finfo(dtype).eps * abs(terms).sum(0)
        assert (abs(result - terms.sum(0, "longdouble")) <= bound).all()
        assert (gathered(result.view("uint8")) == result.view("uint8")).all()


def test_zeros_of_either_sign_give_every_pe_the_same_bits(reduced, device, me):
    for op, count in thinned(itertools.product(["min", "max"], [2, 2000]), device, 2):
        result = reduced(numpy.where((numpy.arange(count) + me) % 2, 0.0, -0.0), op)
        assert not result.any() and (gathered(numpy.signbit(result)) == numpy.signbit(result)).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_accumulate_in_float32(reduced, device, me, n, dtype):
    """Added one at a time in the narrow type, each 1 would be rounded away."""
    big = 2048 if dtype == "float16" else 256
    for count in thinned([8, 5000], device, 1):
        result = reduced(numpy.where(numpy.arange(count) % n == me, big, 1).astype(dtype))
        assert (result == numpy.float32(big + n - 1).astype(dtype)).all()


def test_nan_wins_from_any_pe(reduced, device, me, n):
    floats = [dtype for dtype in dtypes(device) if dtype.kind == "f" or dtype in HALVES]
    for dtype, op, count in thinned(itertools.product(floats, ["min", "max"], [2, 2500]), device, 4):
        terms = numpy.repeat(numpy.arange(n, dtype=float)[:, None], count, 1)
        terms[:, 1::3] = numpy.inf if op == "min" else -numpy.inf
        columns = numpy.arange(0, count, 3)
        terms[(columns // 3 + n - 1) % n, columns] = numpy.nan
        with numpy.errstate(invalid="ignore"):
            assert_array_equal(reduced(terms[me].astype(dtype), op).astype(float), UFUNCS[op].reduce(terms))


def test_long_double_keeps_its_precision(me, n):
    one, total = numpy.longdouble(1), numpy.zeros(1, "longdouble")
    step = 16 * numpy.finfo(one).eps
    shmem.sum_reduce(total, numpy.full(1, one + step))
    assert_allclose(total - n, n * step, rtol=0)

"""get_at, put_at and the atomic_*_at calls equal NumPy's indexing of all the PEs' arrays."""

import threading

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import all_direct, counted, gathered, host, load, nic_atomics, pattern, scaled
from tests.spmd.test_atomics import WORDS

UFUNCS = {
    "add": numpy.add,
    "min": numpy.minimum,
    "max": numpy.maximum,
    "and": numpy.bitwise_and,
    "or": numpy.bitwise_or,
    "xor": numpy.bitwise_xor,
}
VIEWS = [
    lambda a: a,
    lambda a: a.reshape(-1),
    lambda a: a[::-2],
    lambda a: a[:, 1],
    lambda a: a[3:, :, 1:4],
    lambda a: a.transpose(1, 2, 0),
    lambda a: a[:, ::-1, 2],
]
SHAPE = (41, 3, 6)


def many(device):
    """Enough items for several lists to each PE, where that takes little time."""
    return 400 if nic_atomics() else 150_000 if device == "cpu" or all_direct(device) else 5000


def tables(n, shape, dtype="int64"):
    return numpy.stack([pattern(pe, shape, dtype) for pe in range(n)])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64", "complex128"])
def test_rows_of_any_view_are_got_and_put(device, xp, me, n, dtype):
    """Each PE puts into rows of its own, some of them twice."""
    a, rng = shmem.empty(SHAPE, dtype, device=device), numpy.random.default_rng(3)
    for view in VIEWS:
        load(a, pattern(me, SHAPE, dtype))
        expected = tables(n, SHAPE, dtype)
        rows = len(view(expected[0]))
        for count in (3, 70):
            indices, owners = rng.integers(-rows, rows, count), rng.integers(0, n, count)
            got = shmem.get_at(view(a), xp.asarray(indices), xp.asarray(owners))
            assert type(got) is xp.ndarray and got.dtype == dtype
            assert_array_equal(
                host(got), [view(expected[pe])[i] for pe, i in zip(owners, indices, strict=True)]
            )
            shmem.barrier_all()
            values = pattern(count, (rows, *got.shape[1:]), dtype)[indices]
            mine = (indices % rows + owners) % n == me
            shmem.put_at(view(a), *(xp.asarray(given[mine]) for given in (indices, values, owners)))
            shmem.barrier_all()
            for pe, index, value in zip(owners, indices, values, strict=True):
                view(expected[pe])[index] = value
            assert_array_equal(host(a), expected[me])


@pytest.mark.parametrize("op", UFUNCS)
def test_updates(device, xp, me, n, op):
    """Few items in many rows, and many in few, where duplicates can be combined."""
    rng, call = numpy.random.default_rng(4), getattr(shmem, f"atomic_{op}_at")
    for dtype in (word for word in WORDS if op in ("add", "min", "max") or "int" in word):
        a = shmem.empty(SHAPE, dtype, device=device)
        for view, count in [(VIEWS[1], 40), (VIEWS[rng.integers(2, len(VIEWS))], 5), (VIEWS[3], 100)]:
            load(a, pattern(me, SHAPE, dtype))
            expected = tables(n, SHAPE, dtype)
            rows, *row = view(expected[0]).shape
            indices, owners = rng.integers(-rows, rows, (n, count)), rng.integers(0, n, (n, count))
            values = rng.integers(-200, 200, (n, count, *row)).astype(dtype)
            if "float" in dtype:
                values.flat[:3] = numpy.nan, numpy.inf, -numpy.inf
            call(view(a), *(xp.asarray(given[me]) for given in (indices, values, owners)))
            shmem.barrier_all()
            with numpy.errstate(invalid="ignore"):
                UFUNCS[op].at(view(expected[me]), indices[owners == me], values[owners == me])
            assert_array_equal(host(a), expected[me], f"{dtype}, {count} items")


@pytest.mark.parametrize("dtype", WORDS)
def test_fetching_atomics_take_turns(device, xp, me, n, dtype):
    """Every PE names every word twice, so the old values tell in what order the updates came."""
    words, turns = 24, 2 * n
    a = shmem.zeros((words // 2, 2), dtype, device=device)
    indices, owners = xp.asarray(numpy.tile(numpy.arange(words // 2), (2, n, 1))), xp.arange(n)[:, None]
    tokens = numpy.arange(1, turns + 1).astype(dtype).reshape(n, 2, 1, 1, 1)

    def by_turn(old):
        assert old.shape == (2, n, words // 2, 2) and old.dtype == dtype
        return gathered(host(old)).reshape(turns, n, words // 2, 2)[:, me]

    seen = by_turn(shmem.atomic_fetch_add_at(a, indices, 3, owners))
    assert (3 * numpy.arange(turns) == numpy.sort(seen, 0).T).all() and (host(a) == 3 * turns).all()
    load(a, 0)
    seen = by_turn(shmem.atomic_swap_at(a, indices, xp.asarray(tokens[me]), owners))
    assert (numpy.arange(turns + 1) == numpy.sort([*seen, host(a)], 0).T).all()
    load(a, [0, 99])
    seen = by_turn(shmem.atomic_compare_swap_at(a, indices, 0, xp.asarray(tokens[me]), owners))
    winner = host(a)[:, 0]
    assert_array_equal(seen[..., 0], numpy.where(tokens.reshape(-1, 1) == winner, 0, winner))
    assert (winner > 0).all() and (seen[..., 1] == 99).all() and (host(a)[:, 1] == 99).all()


def test_many_items(device, xp, me, n, left, right):
    count = many(device)
    rows = 3 * count
    a = shmem.array(pattern(me, rows, "uint64"), device=device)
    rng, expected = numpy.random.default_rng(5), tables(n, rows, "uint64")
    indices, owners = rng.integers(0, rows, (n, count), "uint64"), rng.integers(0, n, (n, count), "int32")
    values = rng.integers(0, 2**64, (n, count), "uint64")
    mine = [xp.asarray(given[me]) for given in (indices, values, owners)]
    before = shmem.stats()
    assert_array_equal(host(shmem.get_at(a, mine[0], mine[2])), expected[owners[me], indices[me]])
    if not nic_atomics():
        assert counted(before)["wqes"] < count / 100
    shmem.barrier_all()
    shmem.atomic_xor_at(a, *mine)
    shmem.barrier_all()
    numpy.bitwise_xor.at(expected, (owners, indices), values)
    assert_array_equal(host(a), expected[me])
    shmem.barrier_all()

    distinct = rng.permutation(rows)[:count]
    conds = expected[right, distinct] + (distinct % 2).astype("uint64")
    old = shmem.atomic_compare_swap_at(a, xp.asarray(distinct), xp.asarray(conds), mine[1], right)
    assert_array_equal(host(old), expected[right, distinct])
    shmem.barrier_all()
    expected[me, distinct[distinct % 2 == 0]] = values[left, distinct % 2 == 0]
    assert_array_equal(host(a), expected[me])


@pytest.mark.parametrize(("width", "step"), [(1, 1), (5, 1), (300, 1), (40, 2), (5000, 1)])
def test_of_duplicates_one_row_wins_whole(device, xp, me, right, width, step):
    count = min(many(device), 20_000) // width + 20
    a = shmem.zeros((3, width * step), "int32", device=device)[:, ::step]
    indices, values = numpy.arange(count) % 2 * 2, numpy.arange(1, count + 1, dtype="int32")
    shmem.put_at(a, xp.asarray(indices), xp.asarray(values[:, None]), right)
    shmem.barrier_all()
    first, untouched, last = host(a)
    assert (first == first[0]).all() and (last == last[0]).all() and not untouched.any()
    assert first[0] in values[::2] and last[0] in values[1::2]


def test_long_rows(device, xp, me, left, right):
    """They are longer than a record of a list, and on the GPU than a bounce slot."""
    shape = (3, 3001 if device == "cpu" else 300_001)
    a = shmem.array(pattern(me, shape, "int32"), device=device)
    for view in (lambda a: a, lambda a: a[:, 1:]):
        assert_array_equal(
            host(shmem.get_at(view(a), [2, 0, 2], right)), view(pattern(right, shape))[[2, 0, 2]]
        )
    shmem.barrier_all()
    shmem.put_at(a, [2], xp.asarray(pattern(me, shape[1], "int32")), right)
    shmem.put_at(a, [1], 7, right)
    shmem.fence()
    if not nic_atomics():
        old = shmem.atomic_fetch_add_at(a[:, :2500], [1], xp.arange(2500, dtype="int32"), right)
        shmem.atomic_add_at(a[:, :2500], [1], -xp.arange(2500, dtype="int32"), right)
        assert (host(old) == 7).all()
    shmem.barrier_all()
    assert_array_equal(host(a), [pattern(me, shape)[0], [7] * shape[1], pattern(left, shape[1])])


def test_rows_that_cross_the_heaps_chunks(device, xp, me, right):
    """A chunk ends at a multiple of 2 MiB, and the array is large enough to need a new one."""
    a = shmem.empty((scaled(8, 2) << 20, 3), "int64", device=device)
    start = a.ctypes.data if device == "cpu" else a.data.ptr
    edges = numpy.arange(-start % (2 << 20), a.nbytes, 2 << 20) // 24
    indices = numpy.unique(numpy.clip(edges[:, None] + [-1, 0, 1], 0, len(a) - 1))
    values = xp.asarray(pattern(me, (len(indices), 3)))
    shmem.put_at(a, indices, values, right)
    shmem.fence()
    assert_array_equal(host(shmem.atomic_fetch_add_at(a, indices, values, right)), host(values))
    assert_array_equal(host(shmem.get_at(a, indices, right)), 2 * host(values))
    shmem.free(a)


def test_forms_of_indices_and_pes(device, xp, me, n, right):
    a, whole = shmem.array(pattern(me, (4, 6)), device=device), tables(n, (4, 6))
    mask, column = whole[0] > 60, numpy.array([[0], [-1]])
    for indices in (2, [], (1, -2), (column, [1, 2, 5]), mask, mask[:, 0], column.astype(">i4"), [True] * 4):
        assert_array_equal(host(shmem.get_at(a, indices, right)), whole[right][indices], strict=True)
    for dtype in ("int8", "uint16", "int32", "uint32", "uint64"):
        got = shmem.get_at(a, xp.arange(4, dtype=dtype), xp.full(4, right, dtype))
        assert_array_equal(host(got), whole[right])
    assert_array_equal(host(shmem.get_at(a, xp.asarray([-1, -4], "int32"), me)), whole[me][[3, 0]])
    assert_array_equal(host(shmem.get_at(a, 1, range(n))), whole[:, 1])
    assert_array_equal(
        host(shmem.get_at(a, (xp.arange(4)[::-1], 0), numpy.int8(right))), whole[right, ::-1, 0]
    )
    assert shmem.get_at(a[:, :0], [1, 2], right).shape == (2, 0)
    links = shmem.array([2, 0, 1], device=device)
    assert shmem.get_at(links, links, right).tolist() == [1, 2, 0]


def test_any_dtype_and_a_scalar_that_fills_rows(device, right):
    dtypes = [bool, "int16", ml_dtypes.bfloat16, "complex64", "complex128"]
    for dtype, value in [
        *((dtype, 1) for dtype in dtypes),
        *[("S3", b"abc"), ("i1,f8", (1, 2.5))][: 2 * (device == "cpu")],
    ]:
        a, expected = shmem.zeros((40, 3), dtype, device=device), numpy.zeros((40, 3), dtype)
        shmem.put_at(a, range(1, 40, 2), numpy.array(value, dtype), right)
        shmem.barrier_all()
        expected[1::2] = value
        assert host(a).tobytes() == expected.tobytes(), dtype
        assert host(shmem.get_at(a, range(39, -1, -1), right)).tobytes() == expected[::-1].tobytes()


def test_combined_updates_keep_the_sign_of_zero(device, xp, right):
    a = shmem.array([-0.0, -0.0, -0.0], device=device)
    shmem.atomic_add_at(a, xp.asarray([0, 1] * 50), xp.asarray([0.0, -0.0] * 50), right)
    shmem.barrier_all()
    assert numpy.signbit(host(a)).tolist() == [False, True, True]


def test_they_are_atomic_against_every_other_route(device, xp, n):
    """Lists, single WQEs, combined updates and the owner's own atomics meet on two words."""
    a, rounds = shmem.zeros(4096, "int64", device=device), 20 if device == "cpu" and not nic_atomics() else 3
    indices, tickets = xp.asarray([0, 1] * 50), []

    def single():
        for _ in range(50 * rounds):
            shmem.atomic_inc(a[:1], 0)

    thread = threading.Thread(target=single)
    thread.start()
    for _ in range(rounds):
        shmem.atomic_add_at(a, indices, 1, 0)
        shmem.atomic_add_at(a[:2], indices, 1, 0)
        tickets += shmem.atomic_fetch_add_at(a, indices, 1, 0)[1::2].tolist()
    thread.join()
    shmem.barrier_all()
    assert shmem.get_at(a, [0, 1], 0).tolist() == [200 * rounds * n, 150 * rounds * n]
    assert numpy.unique(gathered(tickets)).size == 50 * rounds * n


def test_a_fence_orders_them_with_other_calls(device, xp, me, n):
    a, indices = shmem.zeros((n, 100), "int64", device=device), xp.arange(100)
    for pe in range(n):
        shmem.put_nbi(a[me], xp.full(100, 5), pe)
        shmem.fence()
        shmem.atomic_add_at(a[me], indices, indices, pe)
        shmem.fence()
        shmem.put_at(a[me], [0], 1, pe)
        shmem.fence()
        shmem.atomic_max_at(a[me], indices, 3, pe)
    shmem.barrier_all()
    assert (host(a) == [3, *range(6, 105)]).all()


def test_pes_are_ranks_in_a_contexts_team(device, xp, me, n):
    order = numpy.random.default_rng(n).permutation(n)
    a = shmem.full(30, me, device=device)
    with shmem.Team.of(order) as team, team.create_ctx() as ctx:
        ranks = xp.arange(30) % n
        assert_array_equal(host(shmem.get_at(a, xp.arange(30), ranks, ctx)), order[host(ranks)])
        shmem.barrier_all()
        shmem.atomic_max_at(a, xp.zeros(30, int), 100 + ranks, ranks, ctx=ctx)
        shmem.barrier_all()
        assert host(a)[0] == 100 + team.my_pe()


def test_traffic_is_counted(device, xp, right):
    a, indices = shmem.zeros((5000, 2), "int32", device=device), xp.arange(0, 5000, 250)
    shmem.barrier_all()
    before = shmem.stats()
    shmem.put_at(a, indices, 1, right)
    shmem.get_at(a, indices[:7], right)
    shmem.atomic_swap_at(a, indices[:3], 1, right)
    shmem.quiet()
    added = counted(before)
    assert [added[name] for name in ("bytes_put", "bytes_got", "atomics")] == [160, 56, 6]


CALLS = {
    "get_at": lambda a, indices, pe: shmem.get_at(a, indices, pe),
    "put_at": lambda a, indices, pe: shmem.put_at(a, indices, 1, pe),
    "or": lambda a, indices, pe: shmem.atomic_or_at(a, indices, 1, pe),
    "compare_swap": lambda a, indices, pe: shmem.atomic_compare_swap_at(a, indices, 0, 1, pe),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_item_moves_nothing(device, n, right, name):
    a, good = shmem.zeros((4, 2), "int64", device=device), numpy.zeros(many(device), "int64")
    for error, text, table, indices, pe in [
        (IndexError, "index 4 .* 4 elements", a, numpy.append(good, 4), right),
        (IndexError, "index -5 ", a, numpy.array([0, -5], "int32"), right),
        (IndexError, str(2**64 - 1), a, numpy.array([0, 2**64 - 1], "uint64"), right),
        (IndexError, "index 2 ", a, ([0, 0], [0, 2]), right),
        (IndexError, "index 0 ", a[:0], [0], right),
        (IndexError, "index 4 ", a[:, :0], [4], right),
        (IndexError, "0 index arrays|1 index arrays", a[0, 0, ...], [0], right),
        (ValueError, f"PE {n} ", a, numpy.append(good, 0), numpy.append(good, n)),
        (ValueError, f"PE {2**32} ", a, [0, 1], [0, 2**32]),
        (ValueError, "PE -1 ", a, [], -1),
        (ValueError, r"\(3,\)", a, [0, 1], [0, 0, 0]),
        (TypeError, "float64", a, [0, 1], numpy.zeros(2)),
        (ValueError, "not symmetric", a.copy(), [0], right),
    ]:
        with pytest.raises(error, match=text):
            CALLS[name](table, indices, pe)
    shmem.barrier_all()
    assert not host(a).any()


def test_bad_values_and_dtypes(device, xp, right):
    a, reals = shmem.zeros((4, 2), "int64", device=device), shmem.zeros(4, device=device)
    for error, text, call in [
        (TypeError, "atomic_xor_at .* float64", lambda: shmem.atomic_xor_at(reals, [0], 1, right)),
        (TypeError, "int32", lambda: shmem.put_at(a, xp.arange(2), xp.ones((2, 2), "int32"), right)),
        (TypeError, "float64", lambda: shmem.atomic_compare_swap_at(a, [0], reals[:1], 1, right)),
        (ValueError, r"values .*\(3,\)", lambda: shmem.put_at(a, xp.arange(3), xp.arange(3), right)),
        (ValueError, r"cond .*\(3,\)", lambda: shmem.atomic_compare_swap_at(a, [0], [0] * 3, 1, right)),
        (
            ValueError,
            "read-only|share memory",
            lambda: shmem.put_at(xp.broadcast_to(a, (2, 4, 2)), 0, 1, right),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()
    shmem.barrier_all()
    assert not host(a).any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("rows", [1001, 150_001, 1_000_001])
def test_updates_at_any_density(me, n, rows, dtype):
    import cupy

    a, rng = shmem.array(pattern(me, rows, dtype), device="cuda"), numpy.random.default_rng(rows)
    indices, owners, values = (rng.integers(0, end, (n, 3000), dtype) for end in (rows, n, 2**32))
    indices[:, :2] = 0, rows - 1
    shmem.barrier_all()
    shmem.atomic_xor_at(a, *(cupy.asarray(given[me]) for given in (indices, values, owners)))
    shmem.barrier_all()
    numpy.bitwise_xor.at(expected := tables(n, rows, dtype), (owners, indices), values)
    assert_array_equal(host(a), expected[me])


@pytest.mark.gpu
def test_sparse_gets_and_tables_larger_than_a_mirror(me, n):
    import cupy

    rows, rng = 10_000_000, numpy.random.default_rng(me)
    a = shmem.empty(rows, "int64", device="cuda")
    a[...] = cupy.arange(rows) * n + me
    shmem.barrier_all()
    for count in (3000, 100_000 * n):
        indices, owners = rng.integers(0, rows, count), rng.integers(0, n, count)
        assert_array_equal(
            shmem.get_at(a, cupy.asarray(indices), cupy.asarray(owners)).get(), indices * n + owners
        )
    shmem.free(a)


@pytest.mark.gpu
def test_results_do_not_pile_up_while_the_host_runs_ahead(right):
    import cupy

    a, indices = shmem.zeros((1000, 1000), device="cuda"), cupy.arange(1000)
    before = cupy.get_default_memory_pool().used_bytes()
    for _ in range(20):
        shmem.get_at(a, indices, right)
        assert cupy.get_default_memory_pool().used_bytes() <= before


@pytest.mark.gpu
def test_a_graph_reads_its_indices_anew(me, n, left, right):
    import cupy

    a, counts = shmem.array(pattern(me, (50, 5)), device="cuda"), shmem.zeros(50, "int32", device="cuda")
    copies, indices = shmem.zeros((50, 5), "int64", device="cuda"), cupy.zeros(200, "int32")
    shmem.barrier_all()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        got = shmem.get_at(a, indices, right)
        shmem.put_at(copies, indices, got, right)
        shmem.atomic_add_at(counts, indices, 1, right)
        graph = stream.end_capture()
        for first in (0, 25):
            indices[...] = first + cupy.arange(200) % 25
            graph.launch(stream)
            assert_array_equal(got.get(), pattern(right, (50, 5))[indices.get()])
    shmem.barrier_all()
    assert_array_equal(copies.get(), pattern(me, (50, 5)))
    assert (counts.get() == 8).all()

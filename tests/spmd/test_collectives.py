"""Collectives against NumPy. The other collective tests use `Checker` too."""

import itertools
import random
import time

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from pyshmem._cuda.gpu import current_gpu
from tests.spmd.helpers import all_direct, host, scaled

CALLS = [
    "broadcast",
    "collect",
    "fcollect",
    "alltoall",
    "reduce",
    "reduce_scatter",
    "sum_inscan",
    "sum_exscan",
]
UFUNCS = {
    "sum": numpy.add,
    "prod": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
    "and": numpy.bitwise_and,
    "or": numpy.bitwise_or,
    "xor": numpy.bitwise_xor,
}
HALVES = [numpy.dtype("float16"), numpy.dtype(ml_dtypes.bfloat16)]
PLACES = ["symmetric", "private", "one operand each", "by PE", "different offsets"]
SCRATCH = 1 << 20  # of a team on the CPU. A few times as much is more than any but the world has on the GPU.
GUARD, FILLER = 64, 0xA5
PERIOD = 1009  # Long sources repeat, at a distance that no block size shares.


def time_sliced(device):
    return device == "cuda" and current_gpu().time_sliced


def thinned(cases, device, keep, seed=""):
    """All the cases; `keep` where each costs every PE a time slice; twice that where PEs crowd the cores."""
    cases = list(cases)
    if not time_sliced(device):
        keep = min(2 * keep, len(cases)) if shmem.n_pes() > 4 else len(cases)
    return random.Random(repr((cases, seed))).sample(cases, keep)


def dtypes(device):
    return [*map(numpy.dtype, "?bBhHiIlLfdFD" + "gG" * (device == "cpu")), *HALVES]


def draw(seed, rows, count, dtype):
    """Random integers, or floats whose sums and products are exact in any order."""
    rng, shape, dtype = numpy.random.default_rng(seed), (rows, count), numpy.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(0, 1 << 64, shape, "uint64")
    elif dtype.kind == "c":
        values = rng.integers(-3, 4, shape) + 1j * rng.integers(-3, 4, shape)
    else:
        values = rng.integers(0, 2, shape) if dtype.kind == "b" else rng.integers(-3, 4, shape)
    return values.astype(dtype)


def repeated(row, count, start=0):
    """`count` elements, from `start` on, of `row` repeated for ever."""
    start %= row.size
    return numpy.tile(row, (start + count) // row.size + 1)[start : start + count]


def case(name, seed, rank, n, count, dtype, root=0, op="sum"):
    """One PE's source, its expected result and the call's other arguments, for blocks of `count`."""
    length, start = (count * n, count * rank) if name in ("alltoall", "reduce_scatter") else (count, 0)
    rows = draw(seed, n, min(length + 1, PERIOD), dtype)
    source = repeated(rows[rank], length)
    if name == "broadcast":
        return source, repeated(rows[root], count), [root]
    if name == "collect":
        parts = [repeated(row, count * ((seed + pe) % 3) // 2) for pe, row in enumerate(rows)]
        return parts[rank], numpy.concatenate(parts), []
    if name in ("fcollect", "alltoall"):
        return source, numpy.concatenate([repeated(row, count, start) for row in rows]), []
    terms = rows[: {"sum_inscan": rank + 1, "sum_exscan": rank}.get(name)]
    total = UFUNCS[op].reduce(terms, dtype="float32" if rows.dtype in HALVES else rows.dtype.type)
    return source, repeated(total.astype(dtype), count, start), [] if "scan" in name else [op]


class Region:
    """Elements on either device, amid bytes that must not change. It launches no kernel."""

    def __init__(self, memory, start, count, dtype):
        self.start, self.dtype = GUARD + start, numpy.dtype(dtype)
        self.image = numpy.full(self.start + count * self.dtype.itemsize + GUARD, FILLER, "uint8")
        self.memory = memory[: self.image.size]
        self.expected = self.image[self.start : -GUARD].view(dtype)
        if isinstance(memory, numpy.ndarray):
            self.array = numpy.ndarray(count, dtype, self.memory, self.start)
        else:
            self.array = type(memory)((count,), dtype, memory.data + self.start)

    def upload(self):
        if isinstance(self.memory, numpy.ndarray):
            self.memory[:] = self.image
        else:
            self.memory.set(self.image, self.stream())

    def verify(self, label):
        if not isinstance(self.memory, numpy.ndarray):
            self.stream().synchronize()
        seen = host(self.memory)
        wrong = numpy.flatnonzero(seen[self.start : -GUARD].view(self.dtype) != self.expected)
        assert not wrong.size, f"{label}: {wrong.size} of {self.expected.size} are wrong, from {wrong[0]}"
        assert {*seen[: self.start].tobytes(), *seen[-GUARD:].tobytes()} == {FILLER}, f"{label}: overran"

    @staticmethod
    def stream():
        import cupy

        return cupy.cuda.get_current_stream()


class Checker:
    """Makes a collective call with new data each time, with no barrier around it, and checks every byte."""

    def __init__(self, device, capacity=3 * SCRATCH):
        xp = numpy if device == "cpu" else __import__("cupy")
        self.symmetric = shmem.empty((2, capacity + 4096), "uint8", device=device)
        self.private = xp.empty(self.symmetric.shape, "uint8")
        self.seeds = itertools.count()

    def call(self, name, target, source, arguments, count, team):
        getattr(shmem, name)(target, source, *arguments, team=team)

    def __call__(
        self, name, count, dtype="int32", place="symmetric", skews=(0, 0), shift=None, team=None, **options
    ):
        """`skews` misalign the operands by bytes. With `shift`, the source is that far into the target."""
        seed, members = next(self.seeds), shmem.TEAM_WORLD if team is None else team
        if not members:
            return
        rank, label = members.my_pe(), (name, count, str(dtype), place, skews, shift, options)
        values, result, arguments = case(name, seed, rank, members.n_pes(), count, dtype, **options)
        symmetric = {"private": (0, 0), "one operand each": (seed % 2, 1 - seed % 2)}.get(place, (1, 1))
        if place == "by PE":
            symmetric = [(rank + seed) % 2] * 2
        offset = 48 * rank * (place == "different offsets")
        memory = [(self.symmetric if symmetric[i] else self.private)[i, offset:] for i in range(2)]

        to, at = max(0, -(shift or 0)), max(0, shift or 0)
        if shift is None:
            target = Region(memory[0], skews[0], result.size, dtype)
            source = Region(memory[1], skews[1], values.size, dtype)
        else:
            target = source = Region(memory[0], skews[0], max(to + result.size, at + values.size), dtype)
        written, read = slice(to, to + result.size), slice(at, at + values.size)
        source.expected[read] = values
        for region in {target, source}:
            region.upload()
        self.call(name, target.array[written], source.array[read], arguments, count, team)
        target.expected[written] = result
        for region in {target, source}:
            region.verify(label)


@pytest.fixture
def check(device):
    return Checker(device)


@pytest.fixture
def everyone():
    with shmem.TEAM_WORLD.split_strided() as team:
        yield team


def block_for(name, total, n):
    """The block with which the call's larger operand has about `total` elements."""
    return total if name in ("broadcast", "reduce", "sum_inscan", "sum_exscan") else total // n


@pytest.mark.parametrize("name", CALLS)
def test_sizes_around_each_change_of_algorithm(check, device, n, name):
    counts = [0, 1, 8, 16, 17, 4096 // n - 64, 4096 // n, 4096 // n + 1, 4096, 4097, 70_001]
    for count, place in thinned(itertools.product(counts, PLACES[:2]), device, 5, name):
        check(name, count, "uint8", place, root=count % n)


@pytest.mark.parametrize("name", CALLS)
def test_operands_may_be_anywhere(check, device, n, name):
    for count, place in thinned(itertools.product([3, 5001], PLACES[2:]), device, 3, name):
        check(name, count, "int32", place, skews=(4, 12), root=n - 1)


@pytest.mark.parametrize("name", CALLS)
def test_more_than_the_scratch_holds(check, everyone, device, n, name):
    count = block_for(name, 5 * SCRATCH // 16, n) + 1
    for place in thinned(["symmetric", "private", "by PE"], device, 1, name):
        check(name, count, "int64", place, team=everyone, root=n // 2)


@pytest.mark.parametrize("name", CALLS)
def test_in_place_and_overlapping(check, everyone, device, me, n, name):
    cases = [*itertools.product([2, 90, 5001], PLACES[:2], ["same", "ahead", "behind", "own block"])]
    large = block_for(name, 5 * SCRATCH // 16, n)
    cases += [(large, "symmetric", "same"), (large, "private", "behind"), (large, "symmetric", "ahead")]
    for count, place, how in thinned(cases, device, 3, name):
        own_block = {"fcollect": me * count, "reduce_scatter": -me * count}.get(name, me)
        shift = {"same": 0, "ahead": 1, "behind": -1, "own block": own_block}[how]
        check(name, count, "int32", place, shift=shift, team=everyone, root=n - 1)


@pytest.mark.parametrize("name", CALLS)
def test_large_operands_at_any_byte(check, device, n, name):
    cases = itertools.product(PLACES[:2], [(0, 0), (1, 0), (0, 7), (13, 2), (5, 5)], [0, 3])
    for place, skews, odd in random.Random(name).sample(list(cases), 1 if time_sliced(device) else 4):
        check(name, block_for(name, 5 * SCRATCH // 2, n) // 16 * 16 + odd, "uint8", place, skews, root=n - 1)


def test_elements_need_no_alignment_on_the_cpu():
    check = Checker("cpu")
    for name, count in itertools.product(CALLS, [1, 2001]):
        check(name, count, "float64", PLACES[count % 3 % 2], skews=(3, 5))


def test_seeded_random_cases(check, device, n):
    rng = random.Random(n)
    for _ in range(12 if time_sliced(device) else scaled(600, 40)):
        name, dtype = rng.choice(CALLS), rng.choice(dtypes(device))
        count = block_for(name, int(2 ** rng.uniform(0, 15)), n)
        skews = (rng.randrange(8) * dtype.itemsize, rng.randrange(8) * dtype.itemsize)
        shift = rng.choice([None, None, None, 0, rng.randint(-count, count)])
        check(name, count, dtype, rng.choice(PLACES), skews, shift, root=rng.randrange(n))


@pytest.mark.parametrize("name", CALLS)
def test_size_takes_the_front_of_larger_operands(device, xp, me, n, name):
    values, result, arguments = case(name, 1, me, n, 6, "int64")
    target, source = xp.asarray([7] * (6 * n + 5)), xp.asarray([*values, 1, 2, 3])
    assert (
        getattr(shmem, name)(target, source, *arguments, size=values.size if name == "collect" else 6) is None
    )
    assert_array_equal(host(target), [*result, *[7] * (target.size - result.size)])


@pytest.mark.parametrize(("tst", "sst", "size"), [(1, 1, None), (2, 3, 4), (3, 1, 700)])
def test_alltoalls(device, xp, me, n, tst, sst, size):
    count = size or 5
    sources, expected = draw(0, n, n * count * sst, "int64"), numpy.full(n * count * tst, 7)
    target = shmem.array(expected, device=device)
    shmem.alltoalls(target, xp.asarray(sources[me]), tst, sst, size)
    expected[::tst] = sources[:, ::sst].reshape(n, n, count)[:, me].ravel()
    assert_array_equal(host(target), expected)


def test_lists_scalars_shapes_views_and_the_other_device(device, xp, me, n):
    row = shmem.array([7] * (n + 2), device=device)
    shmem.fcollect(row, me)
    assert list(host(row)) == [*range(n), 7, 7]
    shmem.collect(row, [10 + me] * (me % 2))
    assert list(host(row)) == [*range(11, 10 + n, 2), *range(n // 2, n), 7, 7]

    sources = draw(0, n, 12, "int64")
    grid, expected = shmem.array(numpy.full((4, 6), 7), device=device), numpy.full((4, 6), 7)
    shmem.sum_reduce(grid[::-1, ::2], xp.asarray(sources[me].reshape(2, 6)).T)
    expected[::-1, ::2] = sources.sum(0).reshape(2, 6).T.reshape(4, 3)
    shmem.broadcast(grid[:, 1], sources[me, :4], n - 1)
    expected[:, 1] = sources[n - 1, :4]
    assert_array_equal(host(grid), expected)

    on_cpu = numpy.zeros((), "int64")
    shmem.max_reduce(on_cpu, xp.asarray([me]))
    assert on_cpu == n - 1


def test_calls_follow_each_other_with_no_barrier(device, xp, me, n):
    """A fast PE is a call ahead of a slow one, and each source is overwritten as soon as it may be."""
    rng, pending = random.Random(0), []
    source = shmem.empty(3000 * n, "int64", device=device)
    for seed in range(12 if time_sliced(device) else 60):
        name, count = rng.choice(CALLS), rng.choice([1, 2, 30, 3000])
        values, result, arguments = case(name, seed, me, n, count, "int64", root=seed % n)
        pending.append((name, xp.asarray(values), xp.empty(result.size, "int64"), arguments, result))
    for name, values, target, arguments, _ in pending:
        source[: values.size] = values
        getattr(shmem, name)(target, source[: values.size], *arguments)
    for name, _, target, _, result in pending:
        assert numpy.array_equal(host(target), result), name


def test_seventy_thousand_collectives(device, xp, me, n):
    rounds = 20 if time_sliced(device) else scaled(70_000, 500)
    if device == "cuda" and not all_direct(device):
        rounds = min(rounds, 2000)
    stamps = numpy.arange(rounds)
    sources, targets = xp.asarray(stamps * n + me), xp.empty(rounds, "int64")
    for i in range(rounds):
        if i % 3:
            shmem.broadcast(targets[i : i + 1], sources[i : i + 1], i % n)
        else:
            shmem.max_reduce(targets[i : i + 1], sources[i : i + 1])
    assert_array_equal(host(targets), stamps * n + numpy.where(stamps % 3, stamps % n, n - 1))


def test_bad_arguments_on_every_pe_write_nothing_and_the_job_goes_on(check, device, xp, n):
    target, source = shmem.array([7] * 4 * n, device=device), xp.asarray([1] * 4 * n)
    size, frozen = target.size, numpy.broadcast_to(numpy.zeros(4 * n, "int64"), 4 * n)
    cases = [
        (ValueError, "-1", lambda: shmem.broadcast(target, source, -1)),
        (ValueError, f"{n}", lambda: shmem.broadcast(target, source, n)),
        (TypeError, "float", lambda: shmem.broadcast(target, source, 0.0)),
        (ValueError, f"3.*{size}|{size}.*3", lambda: shmem.broadcast(target, source[:3], 0)),
        (ValueError, f"3.*{size}|{size}.*3", lambda: shmem.sum_reduce(target[:3], source)),
        (ValueError, f"{size + 1}", lambda: shmem.sum_reduce(target, source, size + 1)),
        (ValueError, "-1", lambda: shmem.sum_reduce(target, source, -1)),
        (ValueError, f"{size - 1}", lambda: shmem.fcollect(target[1:], source[:4])),
        (ValueError, f"{size - 1}", lambda: shmem.alltoall(target[1:], source)),
        (ValueError, f"{size}", lambda: shmem.alltoall(target, source, 5)),
        (ValueError, f"{size}", lambda: shmem.reduce_scatter(target[:3], source)),
        (ValueError, "0", lambda: shmem.alltoalls(target, source, 0, 1, 1)),
        (ValueError, f"{size}", lambda: shmem.alltoalls(target, source, 2, 1, 4)),
        (ValueError, "mean", lambda: shmem.reduce(target, source, "mean")),
        (TypeError, "float64", lambda: shmem.alltoall(target, source.view("float64"))),
        (TypeError, "1.5", lambda: shmem.fcollect(target, 1.5)),
        (TypeError, "list", lambda: shmem.sum_reduce([0], [1])),
        (ValueError, "read-only", lambda: shmem.sum_reduce(frozen, frozen)),
        (TypeError, "team", lambda: shmem.sum_reduce(target, source, team=0)),
    ]
    if n > 1:
        cases.append((ValueError, f"{size - 1}", lambda: shmem.alltoall(target[1:], source[1:])))
    for error, text, call in cases:
        with pytest.raises(error, match=text):
            call()
    check("reduce", 3)
    assert (host(target) == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("world", [True, False], ids=["world", "split"])
def test_a_graph_of_collectives_replays_between_other_calls(everyone, me, n, world):
    import cupy

    check, stream = Checker("cuda"), cupy.cuda.Stream(non_blocking=True)
    team = shmem.TEAM_WORLD if world else everyone
    steps = [*zip(CALLS, [5000, 40, 1, 300, 2, 9, 70, 3], strict=True), ("reduce", SCRATCH // 3)]
    steps = thinned(steps, "cuda", 3)

    def cases(replay):
        # A multiple of 3 gives collect's parts the same lengths each time.
        return [case(name, 3 * replay, me, n, count, "float32", root=n - 1) for name, count in steps]

    sources = [cupy.empty(values.size, "float32") for values, _, _ in cases(0)]
    targets = [cupy.empty(result.size, "float32") for _, result, _ in cases(0)]
    with stream:
        stream.begin_capture()
        for (name, _), target, source, (*_, arguments) in zip(steps, targets, sources, cases(0), strict=True):
            getattr(shmem, name)(target, source, *arguments, team=team)
        graph = stream.end_capture()
        for replay in range(3):
            now = cases(replay)
            for source, (values, _, _) in zip(sources, now, strict=True):
                if values.size:
                    source.set(values, stream)
            graph.launch(stream)
            if replay:
                check("reduce", 1, team=team)
            for target, (_, result, _) in zip(targets, now, strict=True):
                assert_array_equal(target.get(), result)


@pytest.mark.gpu
def test_a_collective_follows_its_stream_and_does_not_block_the_host(n):
    import cupy

    source, target = shmem.zeros(1000, "int64", device="cuda"), cupy.empty(1000, "int64")
    go, stream = shmem.new_signal(device="cuda"), cupy.cuda.Stream(non_blocking=True)
    shmem.sum_reduce(target, source)  # Loads the kernel, which could wait for the held stream.
    shmem.quiet()
    shmem.wait_until(go, ">=", 1, stream=stream)
    with stream:
        shmem.put(source, 3, shmem.my_pe())
        shmem.quiet(stream=stream)
        shmem.sum_reduce(target, source)
    assert not stream.done
    go.set(numpy.ones(1, "uint64"))
    stream.synchronize()
    assert_array_equal(target.get(), 3 * n)


def test_a_put_beside_a_scattered_targets_result_survives(me, n):
    m = shmem.zeros((n + 1, 2), "int64")
    if me == n - 1:
        time.sleep(0.05)  # PE 0 is in the call by now.
        shmem.put(m[n, :1], 99, 0)
        shmem.quiet()
    shmem.fcollect(m[:, 0], [me])
    assert list(m[:, 0]) == [*range(n), 0 if me else 99]

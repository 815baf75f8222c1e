"""alltoallv against NumPy."""

import itertools

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import host, scaled
from tests.spmd.test_collectives import thinned, time_sliced

SPARE, FILLER = 3, 77


def case(seed, n, most, row=(), dtype="int32"):
    """Every rank's counts and source, with spare rows. Half of the pieces are short or empty."""
    rng = numpy.random.default_rng(seed)
    counts = numpy.where(
        rng.random((n, n)) < 0.5, rng.integers(0, most + 1, (n, n)), rng.integers(0, 2, (n, n))
    )
    return counts, [rng.integers(0, 70, (sum(sent) + SPARE, *row)).astype(dtype) for sent in counts]


def result(counts, sources, rank, rows):
    pieces = [
        numpy.split(source, numpy.cumsum(sent))[rank] for sent, source in zip(counts, sources, strict=True)
    ]
    filler = numpy.full((rows - counts[:, rank].sum(), *sources[0].shape[1:]), FILLER, sources[0].dtype)
    return numpy.concatenate([*pieces, filler])


def check(xp, seed, most, row=(), dtype="int32", form=numpy.asarray, team=shmem.TEAM_WORLD, expects=False):
    rank = team.my_pe()
    counts, sources = case(seed, team.n_pes(), most, row, dtype)
    target = xp.asarray(numpy.full((counts[:, rank].sum() + seed % 2 * SPARE, *row), FILLER, dtype))
    sent, expected = form(counts[rank]), counts[:, rank] if expects else None
    received = shmem.alltoallv(target, xp.asarray(sources[rank]), sent, team, expected=expected)
    assert type(received) is (numpy.ndarray if isinstance(sent, list) else type(sent))
    assert received.dtype == "int64" and received.tolist() == counts[:, rank].tolist()
    assert_array_equal(host(target), result(counts, sources, rank, len(target)))


def test_seeded_counts_rows_and_dtypes(device, xp):
    shapes = [((), "int8"), ((3,), "float16"), ((2, 8), "float32"), ((0,), "int64")]
    forms = [numpy.ndarray.tolist, lambda counts: xp.asarray(counts.astype("int32")), xp.asarray]
    cases = enumerate(itertools.product([0, 1, 40, 9000], shapes))
    for seed, (most, (row, dtype)) in thinned(cases, device, 3):
        check(xp, seed, most, row, dtype, forms[seed % 3], expects=seed % 5 == 0)


def test_more_than_the_scratch_holds_on_any_team(xp, n):
    with shmem.Team.of([*range(1, n), 0]) as team:
        check(xp, 1, 60_000 // n, (33,), form=xp.asarray, team=team)
    check(xp, 2, scaled(400_000, 20_000) // n, (33,))


def test_operands_may_overlap_or_be_scattered(device, xp, me, n):
    counts, sources = case(3, n, 50, (4,))
    rows = max(counts.sum(0).max(), counts.sum(1).max()) + SPARE
    expected = result(counts, sources, me, rows)
    both = shmem.array(numpy.full((rows, 4), FILLER, "int32"), device=device)
    both[: len(sources[me])] = xp.asarray(sources[me])
    shmem.alltoallv(both, both, counts[me])
    assert_array_equal(host(both)[: counts[:, me].sum()], expected[: counts[:, me].sum()])

    wide = xp.asarray(numpy.full((rows, 8), FILLER, "int32"))
    shmem.alltoallv(wide[:, ::2], sources[me], xp.asarray(counts[me]))
    assert_array_equal(
        host(wide), numpy.stack([expected, numpy.full_like(expected, FILLER)], 2).reshape(rows, 8)
    )


def test_bad_arguments_on_every_pe_write_nothing_and_the_job_goes_on(xp, me, n):
    target, source, ones = xp.full((n, 2), FILLER), xp.zeros((n, 2), "int64"), [1] * n
    cases = [
        (ValueError, "negative entry -1", (target, source, [-1] * n), {}),
        (ValueError, f"{2 * n} rows, but the source has {n}", (target, source, [2] * n), {}),
        (ValueError, "rows, but the source", (target, source, numpy.full(n, 2**63, "uint64")), {}),
        (ValueError, f"each of the {n} PEs", (target, source, [0] * (n + 1)), {}),
        (TypeError, "integers, not float64", (target, source, [1.0] * n), {}),
        (ValueError, r"rows of shape \(\), and the target of \(2,\)", (target, source[:, 0], ones), {}),
        (ValueError, "no axis", (target[0, 0, ...], source[0, 0, ...], ones), {}),
        (TypeError, "float64", (target, source.view("float64"), ones), {}),
        (TypeError, "list", (target, [[0, 0]] * n, ones), {}),
        (ValueError, f"rows, but the target has {n}", (target, source, ones), {"expected": [2] * n}),
        (ValueError, f"{n} rows to rank 0, whose target has {n - 1}", (target[me == 0 :], source, ones), {}),
    ]
    for error, text, arguments, keywords in cases:
        with pytest.raises(error, match=text):
            shmem.alltoallv(*arguments, **keywords)
    assert (host(target) == FILLER).all()
    check(xp, 0, 5)


@pytest.mark.gpu
def test_a_graph_replays_with_new_counts(me, n):
    import cupy

    rows, stream = 300 * n + SPARE, cupy.cuda.Stream(non_blocking=True)
    with shmem.Team.of([*range(1, n), 0]) as team, stream:
        # On the default stream, these could be cleared after this one has filled them.
        target, source, evenly = (cupy.zeros((rows, 5), "int32") for _ in range(3))
        sent = cupy.zeros(n, "int32")
        rank = team.my_pe()
        stream.begin_capture()
        received = shmem.alltoallv(target, source, sent, team)
        shmem.alltoallv(evenly, source, [1] * n, team, expected=[1] * n)
        graph = stream.end_capture()
        for seed in range(1 if time_sliced("cuda") else 3):
            counts, sources = case(seed, n, 300, (5,))
            sources = [numpy.resize(values, (rows, 5)) for values in sources]
            source.set(sources[rank])
            sent.set(counts[rank].astype("int32"))
            target.fill(FILLER)
            graph.launch(stream)
            assert received.tolist() == counts[:, rank].tolist()
            assert_array_equal(target.get(), result(counts, sources, rank, rows))
            assert_array_equal(evenly[:n].get(), [values[rank] for values in sources])

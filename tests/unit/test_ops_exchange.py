"""Exchange plans, run for all PEs in one process."""

import numpy as np
import pytest

from pyshmem.ops._exchange_plan import needed_shape, plan_exchange
from pyshmem.ops._halo import plan_halo
from pyshmem.ops._layout import Layout, even_layout
from pyshmem.ops._workspace import copy_boxes
from tests.reference import random_bounds


def exchange(whole, layout, needs, slot):
    pes = range(layout.n_pes)
    parts = [part.copy() for part in np.split(whole, layout.bounds[1:-1], layout.axis)]
    plans = [plan_exchange(layout, whole.itemsize, needs, pe, slot) for pe in pes]
    results = [np.zeros(needed_shape(layout, needs[pe]), whole.dtype) for pe in pes]
    for pe in pes:
        copy_boxes(results[pe], parts[pe], plans[pe].own)
    for rounds in zip(*(plan.rounds for plan in plans), strict=True):
        outboxes, inboxes = np.full((2, len(pes), len(pes), slot), 0xEE, np.uint8)
        for pe in pes:
            copy_boxes(outboxes[pe], parts[pe], rounds[pe].pack)
            for peer, size in enumerate(rounds[pe].sending):
                assert size == rounds[peer].receiving[pe] <= slot
                inboxes[peer, pe, :size] = outboxes[pe, peer, :size]
        for pe in pes:
            copy_boxes(results[pe], inboxes[pe], rounds[pe].unpack)
    return results


def random_split(rng):
    shape = tuple(rng.integers(1, 8, rng.integers(1, 5)).tolist())
    axis = int(rng.integers(len(shape)))
    whole = rng.integers(1, 100, shape).astype(rng.choice(["u1", "f2", "i4", "c16"]))
    return whole, Layout(shape, axis, random_bounds(rng, shape[axis], rng.integers(1, 7)))


@pytest.mark.parametrize("seed", range(40))
def test_every_pe_gets_the_rows_it_asked_for(seed):
    rng = np.random.default_rng(seed)
    whole, layout = random_split(rng)
    rows = layout.shape[layout.axis]
    needs = tuple(
        tuple(map(tuple, np.sort(rng.integers(0, rows + 1, (rng.integers(4), 2))).tolist()))
        for _ in layout.parts
    )
    results = exchange(whole, layout, needs, slot=int(rng.choice([24, 50, 256, 4096])))
    for result, intervals in zip(results, needs, strict=True):
        indices = np.array([row for interval in intervals for row in range(*interval)], int)
        np.testing.assert_array_equal(result, whole.take(indices, layout.axis), strict=True)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_halos_of_any_width(seed, periodic):
    rng = np.random.default_rng(seed)
    whole, layout = random_split(rng)
    before, after = rng.integers(0, 12, 2).tolist()
    widths = [(before, after) if axis == layout.axis else (0, 0) for axis in range(whole.ndim)]
    padded = np.pad(whole, widths, "wrap" if periodic else "constant")
    results = exchange(whole, layout, plan_halo(layout, before, after, periodic), slot=512)
    for result, (start, stop) in zip(results, layout.parts, strict=True):
        np.testing.assert_array_equal(
            result, padded.take(np.arange(start, stop + before + after), layout.axis)
        )


def test_a_strided_halo_is_one_message_to_each_neighbour():
    layout = even_layout((2, 64, 40, 30), 2, 4)
    (round_,) = plan_exchange(layout, 4, plan_halo(layout, 1, 1, False), 1, 1 << 20).rounds
    halo = 2 * 64 * 30 * 4
    assert round_.sending == round_.receiving == [halo, 0, halo, 0]


def test_offsets_pass_four_gibibytes():
    layout = even_layout((3, 1 << 32), 1, 2)
    (round_,) = plan_exchange(layout, 8, plan_halo(layout, 1, 0, False), 0, 64).rounds
    (box,) = round_.pack
    assert (box.source, box.source_pitch, box.height) == ((8 << 31) - 8, 8 << 31, 3)


@pytest.mark.parametrize("rows", [0, 3, 8, 10])
def test_an_even_split_is_numpys(rows):
    lengths = [stop - start for start, stop in even_layout((rows,), 0, 4).parts]
    assert lengths == [len(part) for part in np.array_split(np.arange(rows), 4)]

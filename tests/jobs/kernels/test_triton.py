"""Triton's kernels, on the GPU or under the interpreter."""

import os
import time

import ml_dtypes
import numpy as np
import pytest
import triton

import pyshmem as shmem
import pyshmem.triton as pt
from tests.jobs.kernels import atomics
from tests.jobs.kernels import triton_kernels as kernels
from tests.spmd.helpers import counted

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
CHECKING = bool(os.environ.get("PYSHMEM_CHECK"))
xp = np if DEVICE == "cpu" else __import__("cupy")


def symmetric(values):
    return shmem.array(values, device=DEVICE)


def host(array):
    return array if DEVICE == "cpu" else array.get()


@pytest.mark.parametrize(("dtype", "programs", "block"), [("float32", 5, 128), ("int8", 2, 4096)])
def test_each_program_waits_for_all_of_its_neighbours(dtype, programs, block, left):
    size = programs * block
    inbox, arrived, doubled = (
        symmetric(np.ones(size, dtype)),
        shmem.new_signal(device=DEVICE),
        xp.zeros(size, dtype),
    )
    kernels.ring[(programs,)](pt.ctx(), inbox, arrived, doubled, size - 28, block)
    shmem.barrier_all()
    expected = np.where(np.arange(size) < size - 28, (np.arange(size) + left) % 61, 1)
    np.testing.assert_array_equal(host(inbox), expected)
    np.testing.assert_array_equal(host(doubled), 2 * expected)


def test_each_element_has_its_own_place_and_pe(me, n):
    block, table = 256, symmetric(np.zeros(256 * n, "int64"))
    for seed in range(4):
        random, model = np.random.default_rng(seed), np.zeros((n, block * n), "int64")
        run = (1, 3, 40, 256)[seed]  # of adjacent elements on one PE
        places = np.arange(n * block).reshape(n, block)
        places = random.permuted(places, axis=1) if run == 1 else places
        places[random.random(places.shape) < 0.1 / run] = -1
        pes = random.integers(n, size=(n, block)).repeat(run, axis=1)[:, :block].copy()
        values = random.integers(2**62, size=(n, block))
        model[pes[places >= 0], places[places >= 0]] = values[places >= 0]
        table[...], mine = 0, xp.array(values[me])
        shmem.barrier_all()
        kernels.scatter[(1,)](pt.ctx(), table, xp.array(places[me]), xp.array(pes[me]), mine, block)
        shmem.barrier_all()
        np.testing.assert_array_equal(host(table), model[me])
        np.testing.assert_array_equal(host(mine), np.where(places[me] >= 0, values[me], -3) + 1)


def test_a_tile_and_a_scalar(me, right):
    bits = np.random.default_rng(me).integers(2**14, size=(64, 80), dtype="uint16")
    source, target = (symmetric(each).view(ml_dtypes.bfloat16) for each in (bits, 0 * bits))
    kernels.copy_tile[(1,)](pt.ctx(), target, source, 80, right, 64, 64)
    shmem.barrier_all()
    bits[1:, 64], bits[:, 65:] = 0, 0
    np.testing.assert_array_equal(host(target.view("uint16")), bits)


# On the GPU, a block of int64 is twice as large as the slot through which it passes.
PLANES, ROWS, COLUMNS = SHAPE = (2, 64, 128) if DEVICE == "cuda" else (2, 4, 8)
PLANE, ROW, COLUMN = np.indices(SHAPE)
PITCHED = (PLANE * (ROWS + 3) + ROW) * (COLUMNS + 5) + COLUMN
# The places of a block's elements, and how many WQEs may move them if that is fewer than one for each row.
LAYOUTS = {
    "contiguous": ((PLANE * ROWS + ROW) * COLUMNS + COLUMN, 2),
    "pitched": (PITCHED, 2),
    "transposed": ((PLANE * COLUMNS + COLUMN) * (ROWS + 1) + ROW, 2),
    "planes inside rows": ((ROW * PLANES + PLANE) * COLUMNS + COLUMN, 2),
    "edges masked": (np.where((ROW > 0) & (COLUMN > 1) & (COLUMN < COLUMNS - 1), PITCHED, -1), 5),
    "one column": (np.where(COLUMN == 3, PITCHED, -1), 2),
    "one element": (np.where(PITCHED == 3, PITCHED, -1), 1),
    "all masked": (np.full(SHAPE, -1), 0),
    "every other element": (2 * PITCHED, None),
    "reversed rows": (PITCHED[:, ::-1], None),
    "a triangle": (np.where(COLUMN <= ROW, PITCHED, -1), None),
    "a hole": (np.where(PITCHED == COLUMNS + 7, -1, PITCHED), None),
    "one out of step": (np.where(PITCHED == COLUMNS + 7, COLUMNS + 1, PITCHED), None),
}
if not CHECKING:  # It would report two stores to one place.
    LAYOUTS |= {"overlapping rows": (PLANE * 1000 + 2 * ROW + COLUMN, None), "one row again": (COLUMN, None)}


def copy_block(target, source, places, pe):
    """Returns what the block loaded. It stores one more than that."""
    loaded = xp.zeros(SHAPE, "int64")
    kernels.copy_block[(1,)](
        pt.ctx(), target, source, xp.array(places, order="C"), loaded, pe, SHAPE, num_warps=16
    )
    shmem.barrier_all()
    return host(loaded)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_in_any_layout(layout, me, right):
    (places, wqes), size = LAYOUTS[layout], 2 * PITCHED.max() + 1000
    source, target = symmetric(8 * np.arange(size) + me), symmetric(np.zeros(size, "int64"))
    before = shmem.stats()
    loaded = copy_block(target, source, places, right)
    posted = counted(before)["wqes"]
    np.testing.assert_array_equal(loaded, np.where(places >= 0, 8 * places + right, -3))
    expected = np.where(np.isin(np.arange(size), places), 8 * np.arange(size) + me + 1, 0)
    np.testing.assert_array_equal(host(target), expected)
    if wqes is not None and DEVICE == "cuda" and not CHECKING:
        assert posted <= 2 * wqes + 12  # The rest are the quiets' and the barrier's.


@pytest.mark.skipif(DEVICE == "cpu", reason="only the GPU moves tiles")
def test_a_tile_that_crosses_the_heaps_chunks(me, right):
    """A chunk ends at a multiple of 2 MiB, and the array is large enough to need a new one."""
    table, edge = shmem.empty(17 << 20, "int64", device=DEVICE), (2 << 20) // 8
    first = -table.data.ptr // 8 % edge + edge
    for start in first - 5, first + 5:  # The edges cut the rows, and then lie between them.
        places = start + (PLANE * ROWS + ROW) * edge // 2 + COLUMN
        table[...] = 8 * xp.arange(table.size) + me
        shmem.barrier_all()
        np.testing.assert_array_equal(copy_block(table, table, places, right), 8 * places + right)
        changed = xp.flatnonzero(table != 8 * xp.arange(table.size) + me)
        np.testing.assert_array_equal(host(changed), places.ravel())
        np.testing.assert_array_equal(host(table[changed]), 8 * places.ravel() + me + 1)
    shmem.free(table)


@pytest.mark.skipif(DEVICE == "cpu" or CHECKING, reason="only the GPU moves tiles")
@pytest.mark.parametrize("get", [False, True], ids=["put", "get"])
def test_more_tiles_than_there_are_slots(get, me, left, right):
    """Kernels with slots of two sizes follow each other with no quiet, and the tiles at the edges are cut."""
    height, width, tiles = 2500, 2100, [(64, 128), (1, 1024)]
    pattern = xp.arange(2 * height * width, dtype="int32").reshape(2, height, width)
    source, target = (shmem.zeros(pattern.shape, "int32", device=DEVICE) for _ in range(2))
    source[...] = 4 * pattern + me
    shmem.barrier_all()
    for i, (rows, columns) in enumerate(tiles):
        kernel = kernels.copy_tiles[triton.cdiv(width, columns), triton.cdiv(height, rows)]
        kernel(pt.ctx(), target[i], source[i], width, height, right, rows, columns, get, num_warps=8)
    shmem.barrier_all()
    assert (target == 4 * pattern + (right if get else left)).all()


def test_a_signal_follows_its_programs_tiles(right):
    programs, size, turns = (40, 1024, 20) if DEVICE == "cuda" else (2, 8, 2)
    inbox, arrived = (
        symmetric(np.zeros(2 * programs * size, "int32")),
        symmetric(np.zeros(programs, "uint64")),
    )
    sums = xp.zeros(programs, "int32")
    for turn in range(2, 2 + turns):
        kernels.announce_rows[(programs,)](pt.ctx(), inbox, arrived, sums, turn, right, size)
        shmem.barrier_all()
        np.testing.assert_array_equal(host(sums), size * (2 * turn + np.arange(programs)))


def test_the_calls_order_a_tensor_descriptors_loads_and_stores(right):
    side, rounds = 16, 3
    if DEVICE == "cuda":  # Only there are they asynchronous.
        torch = pytest.importorskip("torch")
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        side, rounds = 128, 300
    inbox, outbox = (symmetric(np.zeros((side, side), "int32")) for _ in range(2))
    arrived, seen = shmem.new_signal(device=DEVICE), xp.zeros(rounds, "int32")
    kernels.relay_by_descriptors[(1,)](pt.ctx(), inbox, outbox, arrived, seen, right, rounds, side)
    shmem.barrier_all()
    np.testing.assert_array_equal(host(seen), side * side * np.arange(1, rounds + 1))


@pytest.mark.skipif(DEVICE == "cpu", reason="the autotuner times kernels on a GPU")
def test_autotune_takes_a_kernel_that_stores_but_not_one_that_waits(right):
    tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], [])
    table = symmetric(np.zeros(4, "int64"))
    with pytest.raises(triton.CompilationError, match="cannot tune a kernel that calls wait_until"):
        tuned(kernels.wait)[(1,)](pt.ctx(), table, table)
    tuned(kernels.store_one)[(1,)](pt.ctx(), table, right)
    shmem.barrier_all()
    assert host(table).tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_an_integer_is_cast_to_a_narrow_float(dtype, right):
    values = np.array([1, -2, 0.5, 6], dtype)
    bits = values.view(f"u{values.itemsize}")
    source, target = symmetric(bits * (values != 6).astype(bits.dtype)), symmetric(0 * bits)
    kernels.copy_some[(1,)](pt.ctx(), target.view(dtype), source.view(dtype), right)
    shmem.barrier_all()
    np.testing.assert_array_equal(host(target), bits)


@pytest.mark.skipif(DEVICE != "cpu", reason="on the GPU, programs do not take turns")
@pytest.mark.parametrize("poll", ["tl.load", "tl.atomic_cas", "pt.load"])
def test_a_program_that_spins_lets_the_others_run(poll):
    seen = np.zeros(3, "int32")
    kernels.meet[(3,)](pt.ctx(), symmetric(np.zeros(1, "int32")), seen, poll)
    assert seen.tolist() == [3, 3, 3]


@pytest.mark.skipif(DEVICE == "cpu", reason="only on the GPU does a program have several threads")
@pytest.mark.parametrize("block", [1, 4])
def test_a_loop_of_loads_sees_a_peers_store_in_all_threads_at_once(block, me):
    turns = xp.zeros(256, "int32")
    kernels.poll_by_loads[(1,)](pt.ctx(), symmetric(np.ones(4, "int32")), turns, me, block, num_warps=8)
    for _ in range(20):
        flags, turns[...] = symmetric(np.zeros(4, "int32")), -1
        if me == 0:
            kernels.poll_by_loads[(1,)](pt.ctx(), flags, turns, 1, block, num_warps=8)
        elif me == 1:
            time.sleep(0.002)
            flags[...] = 1
        shmem.barrier_all()
        assert me or (len(set(host(turns))) == 1 and turns[0] >= 0)


def test_a_loop_that_waits_for_a_plain_load_is_refused():
    with pytest.raises(ValueError, match=r"triton_kernels.py:\d+ waits for a tl.load"):
        kernels.poll_plainly[(1,)](pt.ctx(), symmetric(np.ones(1, "int32")))


def test_a_barrier_holds_up_only_its_own_program(me):
    asked, answered = (shmem.new_signal(device=DEVICE) for _ in range(2))
    time.sleep(0.1 * (me == 1))  # PE 0 should be in the barrier first.
    kernels.answer_during_a_barrier[(2,)](pt.ctx(), asked, answered)
    shmem.barrier_all()
    assert (asked.item(), answered.item()) == (me == 0, me == 1)


@pytest.mark.parametrize("count", [3, 50_001])
def test_puts_and_gets(count, me, left, right):
    def row(pe):
        return np.arange(count, dtype="int32") + 1000 * pe

    rows, results = symmetric(np.stack([row(me), *[0 * row(me)] * 3])), xp.zeros(2, "int32")
    kernels.transfer[(1,)](pt.ctx(), rows, shmem.new_signal(device=DEVICE), results, count, right)
    shmem.barrier_all()
    np.testing.assert_array_equal(host(rows), [row(me), row(left), row(left), row(me)])
    assert host(results).tolist() == [row(left)[-1], row(me)[-1]]


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_atomics_agree_with_numpy(dtype, right):
    before, values = atomics.operands(dtype, (7, 16), 2)
    if dtype == "float64":
        values[2:4, 0] = before[2:4, 1] = np.nan
    table, old = symmetric(before), xp.ones((2, 16), dtype)
    kernels.update[(1,)](pt.ctx(), table, xp.array(values), old, right, 13, 16)
    shmem.barrier_all()
    chosen = np.arange(16) < 13
    np.testing.assert_array_equal(host(table), np.where(chosen, atomics.expected(before, values), before))
    np.testing.assert_array_equal(host(old), np.where(chosen, before[:2], 0))


def test_an_atomic_acts_once_for_each_element(me, n):
    programs, block = 20 if DEVICE == "cpu" else 300, 4
    counters, owners = symmetric(np.zeros(2, "int32")), symmetric(np.zeros(block, "int32"))
    tickets, gathered = (
        xp.zeros((programs, 2 * block + 1), "int32"),
        np.zeros((n * programs, 2 * block + 1), "int32"),
    )
    kernels.take_tickets[(programs,)](pt.ctx(), counters, owners, tickets, block)
    shmem.barrier_all()
    shmem.fcollect(gathered, host(tickets))
    assert sorted(gathered[:, :block].flat) == list(range(n * programs * block))
    assert sorted(gathered[:, -1]) == list(range(n * programs))
    winners = np.zeros(block, "int32")
    shmem.get(winners, owners, 0)
    assert winners[0] == 0 and not gathered[:, block].any()
    for seen, winner in zip(gathered[:, block + 1 : -1].T, winners[1:], strict=True):
        np.testing.assert_array_equal(seen, np.where(np.arange(1, len(seen) + 1) == winner, 0, winner))


def test_tensors_are_pointers_too(right):
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(symmetric(np.zeros(8, "int64")))
    kernels.store_one[(1,)](pt.ctx(), tensor[2:], right)
    shmem.barrier_all()
    assert tensor.tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("dtype", ["int32", "int64"], ids=["inline", "tile"])
@pytest.mark.parametrize("fault", ["pe", "private"])
def test_a_bad_store_moves_nothing_and_fails_the_job(fault, dtype, restart, me, n):
    table, private = symmetric(np.zeros(4, dtype)), xp.zeros(4, dtype)
    with pytest.raises(
        shmem.PeerError if me else shmem.KernelError,
        match="PE 4294967296|PE 2147483647" if fault == "pe" else "symmetric",
    ):
        shmem.barrier_all()
        if me == 0:
            kernels.store_one[(1,)](pt.ctx(), *((table, 2**32) if fault == "pe" else (private, n - 1)))
        shmem.barrier_all()
    assert not host(table).any() and not host(private).any()


@pytest.mark.skipif(DEVICE != "cpu", reason="on the GPU, only the checker sees that")
def test_a_missing_mask_is_named(restart, me):
    with pytest.raises(shmem.PeerError if me else shmem.KernelError, match=r"0 to 3 .* the mask"):
        table = symmetric(np.zeros(3, "float32"))
        if me == 0:
            kernels.store_one[(1,)](pt.ctx(), table, 0)
        shmem.barrier_all()


@pytest.mark.parametrize("value", [-1, 2**31 - 1, 3_000_000_000, 2**32])
def test_a_scalar_argument_keeps_its_value(value, me):
    word, met = symmetric(np.zeros(1, "int64")), xp.zeros(1, "int64")
    kernels.store_and_test[(1,)](pt.ctx(), (word, met), value, me)
    shmem.barrier_all()
    assert (host(word)[0], host(met)[0]) == (value, 1)


@pytest.mark.parametrize("value", [2**32, 1.5])
def test_a_wait_does_not_narrow_its_value(value, me):
    word, met = symmetric(np.zeros(1, "int32")), xp.zeros(1, "int32")
    with pytest.raises(triton.TritonError) as raised:
        kernels.store_and_test[(1,)](pt.ctx(), (word, met), value, me)
    assert "int32 cannot be compared" in f"{raised.value} {raised.value.__cause__}"


def test_a_wait_has_the_jobs_deadline(restart, me):
    word, met = symmetric(np.full(1, 2, "int64")), xp.zeros(1, "int64")
    kernels.wait[(2,)](pt.ctx(), word, met)
    shmem.barrier_all()
    assert host(met)[0] == 1
    restart(timeout=0.3 if DEVICE == "cpu" else 3)
    word = symmetric(np.zeros(1, "int64"))
    with pytest.raises(shmem.TimeoutError) as raised:
        kernels.wait[(2,)](pt.ctx(), word, met)
        shmem.quiet()
    if DEVICE == "cpu":
        notes = [f"Program ({i}, 0, 0) saw 0, and awaited CMP_GT {i}." for i in (0, 1)]
        assert raised.value.__notes__ == notes
    else:
        assert host(met)[0] == 0

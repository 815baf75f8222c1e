"""Queue pairs to which kernels post."""

import functools

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from pyshmem.qp import QueuePair
from tests.spmd import helpers
from tests.spmd.helpers import pattern, scaled

pytestmark = pytest.mark.gpu
launch = functools.partial(helpers.launch, "queue_pair.cu")


def scatter(qp, me, left, blocks, threads, each, *, signaled, ring):
    count = blocks * threads * each
    dst = shmem.zeros((count, 12), "int32", device="cuda")
    src = shmem.array(pattern(me, (count, 12), "int32"), device="cuda")
    launch("scatter", blocks, threads, qp.handle, dst, src, each, int(signaled), int(ring))
    posted = qp.stats()
    qp.quiet()
    shmem.barrier_all()
    assert_array_equal(
        dst.get(), pattern(left, (count, 12)) * (numpy.arange(12) <= numpy.arange(count)[:, None] % 11)
    )
    assert posted["wqes"] >= count
    return posted


def test_a_warp_rings_once(me, left, right):
    with QueuePair(right, device="cuda") as qp:
        assert scatter(qp, me, left, 1, 32, 1, signaled=True, ring=True)["doorbells"] == 1
        wqes = qp.dump()
        assert qp.stats()["cqes"] == 32
    assert [(w.op, w.length, w.signaled) for w in wqes] == [
        ("write", 4 + i % 11 * 4, True) for i in range(32)
    ]
    assert [w.inline is not None for w in wqes] == [w.length <= 28 for w in wqes]


def test_nothing_is_rung_unasked(me, left, right):
    with QueuePair(right, device="cuda") as qp:
        assert scatter(qp, me, left, 4, 64, 1, signaled=False, ring=False)["doorbells"] == 0
        assert qp.stats()["doorbells"] == 1


@pytest.mark.parametrize(
    ("depth", "signaled", "ring"), [(8, False, False), (64, True, True), (1024, False, True)]
)
def test_many_blocks_share_a_ring(me, left, right, depth, signaled, ring):
    each = scaled(70, 3) if depth == 1024 else 1
    with QueuePair(right, depth=depth, device="cuda") as qp:
        scatter(qp, me, left, 10, 100, each, signaled=signaled, ring=ring)


def test_a_grid_far_larger_than_the_gpu_posts_through_eight_blocks(me, left, right):
    import cupy

    blocks = 8 * cupy.cuda.Device().attributes["MultiProcessorCount"] * 32  # An SM holds at most 32.
    dst, marks = (
        shmem.zeros((blocks, 12), "int32", device="cuda"),
        shmem.zeros(blocks + 1, "int64", device="cuda"),
    )
    src, tickets = (
        shmem.array(pattern(me, (blocks, 12), "int32"), device="cuda"),
        cupy.zeros(blocks // 16, "int64"),
    )
    with QueuePair(right, depth=8, device="cuda") as qp:
        launch("crowd", blocks, 64, qp.handle, dst, src, marks, tickets)
    shmem.barrier_all()
    assert_array_equal(dst.get(), pattern(left, (blocks, 12)))
    assert_array_equal(marks.get(), [*range(1, blocks + 1), blocks // 16])
    assert_array_equal(numpy.sort(tickets.get()), range(blocks // 16))


def test_quiet_covers_a_finished_kernel_whose_wqe_waits_behind_a_running_ones(right):
    import cupy

    word, started = shmem.zeros(1, "int64", device="cuda"), shmem.zeros(1, "int64", device="cuda")
    with QueuePair(right, device="cuda") as qp:
        launch("put_word", 1, 1, qp.handle, word, 1)  # It is loaded before the other kernel runs.
        shmem.barrier_all()
        with cupy.cuda.Stream(non_blocking=True):
            launch("dawdle", 1, 1, qp.handle, started, 200_000_000)
        shmem.wait_until(started, "==", 1)
        launch("put_word", 1, 1, qp.handle, word, 2)
        shmem.barrier_all()
        assert word.get()[0] == 2


@pytest.mark.parametrize("seed", range(4))
def test_scattered_puts_to_the_same_bytes_keep_their_order(right, seed):
    import cupy

    words, expected = (
        shmem.zeros(100 * (seed + 1), "int64", device="cuda"),
        numpy.zeros(100 * (seed + 1), "int64"),
    )
    places = numpy.random.default_rng(seed).integers(len(words), size=900)
    with QueuePair(right, depth=1024, device="cuda") as qp:
        launch("overwrite", 1, 1, qp.handle, words, cupy.asarray(places), len(places))
    shmem.barrier_all()
    for i, place in enumerate(places):
        if i % 7:
            expected[place] = i
        else:
            expected.view("int32")[2 * place + 1] = i
    assert_array_equal(words.get(), expected)


def test_a_fence_keeps_a_flag_behind_scattered_puts(right):
    import cupy

    words, flags = (shmem.zeros(size, "int64", device="cuda") for size in (4096, 40))
    stale, rng = cupy.zeros(1, "uint32"), numpy.random.default_rng(0)
    with QueuePair(right, depth=1024, device="cuda") as qp:
        for i in range(len(flags)):
            places = cupy.asarray(rng.permutation(len(words))[:224])
            launch(
                "announce",
                2,
                len(places),
                qp.handle,
                shmem.device_ctx(),
                words,
                places,
                flags[i:],
                i + 1,
                stale,
            )
            qp.quiet()
            shmem.barrier_all()
    assert stale.get()[0] == 0 and flags.tolist() == list(range(1, 41))


def test_scopes(me, right):
    dst, back = shmem.zeros(12 * 500, "int32", device="cuda"), shmem.zeros(12 * 500, "int32", device="cuda")
    src = shmem.array(pattern(me, 12 * 500, "int32"), device="cuda")
    with QueuePair(right, depth=16, device="cuda") as qp:
        launch("scopes", 3, 128, qp.handle, dst, src, back, 500)
        assert_array_equal(back.get(), pattern(me, 12 * 500))
        assert (qp.stats()["bytes_put"], qp.stats()["bytes_got"]) == (src.nbytes, src.nbytes)


@pytest.mark.parametrize("depth", [8, 256])
def test_results_reach_the_threads_that_asked(right, depth):
    import cupy

    words, olds = shmem.zeros(5, "int64", device="cuda"), cupy.zeros((384, 3), "int64")
    with QueuePair(right, depth=depth, device="cuda") as qp:
        launch("updates", 4, 96, qp.handle, words, olds)
    shmem.barrier_all()
    (added, swapped, by_block), final = olds.get().T, words.get()
    assert sorted(added) == list(range(384))
    assert len(set(swapped)) == 384 and 0 in swapped and 1 <= final[1] <= 384
    assert (
        sorted(by_block) == sorted(list(range(4)) * 96) and (by_block.reshape(4, 96).std(axis=1) == 0).all()
    )
    assert list(final[[0, 2, 3, 4]]) == [384, 4, numpy.bitwise_xor.reduce(1 << numpy.arange(384) % 61), 12]


def test_the_host_does_not_post(right):
    with QueuePair(right, device="cuda") as qp, pytest.raises(RuntimeError, match="handle"):
        qp.zero_byte_read()

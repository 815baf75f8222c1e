"""One PE's arithmetic on the CPU, on everything that its callers may hand it."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from pyshmem import _core
from pyshmem.ops._attention import cpu as attention_cpu
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring
from pyshmem.ops._conv import cpu as conv_cpu
from pyshmem.ops._conv import cpu_depthwise
from pyshmem.ops._local.arrays import accumulator, to_device
from pyshmem.ops._pool import cpu as pool_cpu
from pyshmem.ops._window.geometry import Window
from tests.support import reference
from tests.support.reference import DTYPES, assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")


def random_geometry(rng):
    """Input and output lengths, and windows that may start inside the input or miss it altogether."""
    rank = rng.integers(1, 4)
    drawn = rng.integers([1, 1, 1, -2], [5, 4, 3, 6], (rank, 4)).tolist()
    inputs, outputs = rng.integers([[0], [1]], [[36 // rank], [24 // rank]], (2, rank)).tolist()
    return inputs, outputs, tuple(Window(*window, after=0) for window in drawn)


def unfolded(x, outputs, windows, outside):
    """[batch, channels, *outputs, taps] in float64."""
    rank = len(windows)
    x = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(0, 1)] * rank, constant_values=outside)
    for axis, (count, w) in enumerate(zip(outputs, windows, strict=True), start=2):
        at = np.arange(count)[:, None] * w.stride - w.before + np.arange(w.taps) * w.dilation
        x = np.moveaxis(x.take(np.where((at >= 0) & (at < x.shape[axis]), at, -1), axis), axis + 1, -1)
    return x.reshape(*x.shape[: 2 + rank], -1)


def convolved(x, weight, bias, outputs, windows):
    groups, channels = x.shape[1] // weight.shape[1], weight.shape[1]
    seen = unfolded(x, outputs, windows, 0).reshape(len(x), groups, channels, np.prod(outputs), -1)
    matrices = weight.astype(np.float64).reshape(groups, len(weight) // groups, channels, -1)
    sums = np.einsum("gfct,ngcpt->ngfp", matrices, seen) + bias.astype(np.float64).reshape(groups, -1, 1)
    return sums.reshape(len(x), -1, *outputs)


def unwritten(shape, dtype, channels_last=False):
    return to_device(np.full(shape, np.nan, dtype), "cpu", channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("groups", "channels", "filters"), [(1, 6, 3), (2, 4, 1), (3, 1, 1), (43, 1, 1), (2, 1, 3)]
)
@pytest.mark.parametrize("seed", range(16))
def test_convolve(seed, groups, channels, filters, channels_last, monkeypatch):
    monkeypatch.setattr(conv_cpu, "_SLAB_ELEMENTS", 400)
    monkeypatch.setattr(cpu_depthwise, "_SLAB_ELEMENTS", 900)
    monkeypatch.setattr(cpu_depthwise, "_MIN_CHANNELS", 2)
    monkeypatch.setattr(cpu_depthwise, "_MIN_ROW", 4)
    rng, dtype = np.random.default_rng([seed, channels, filters]), DTYPES[seed % 4]
    batch, (inputs, outputs, windows) = rng.integers(1, 3), random_geometry(rng)
    x = to_device(normal(rng, (batch, groups * channels, *inputs), dtype), "cpu", channels_last)
    weight = normal(rng, (*(w.taps for w in windows[::-1]), channels, groups * filters), dtype).T
    bias = normal(rng, groups * filters, dtype)
    y = unwritten((batch, groups * filters, *outputs), dtype, channels_last)
    conv_cpu.convolve(y, x, weight, bias, windows)
    assert_close(y, convolved(x, weight, bias, outputs, windows))


@pytest.mark.parametrize("seed", range(48))
def test_fewer_pixels_than_filters(seed):
    rng, dtype, groups = np.random.default_rng(seed), DTYPES[seed % 4], 1 + seed % 3
    inputs, outputs, windows = random_geometry(rng)
    outputs, orders = np.minimum(outputs, 3).tolist(), rng.integers(2, size=3).astype(bool).tolist()
    x = to_device(normal(rng, (2, groups * 3, *inputs), dtype), "cpu", orders[0])
    weight = to_device(normal(rng, (groups * 55, 3, *(w.taps for w in windows)), dtype), "cpu", orders[1])
    y, bias = unwritten((2, groups * 55, *outputs), dtype, orders[2]), normal(rng, groups * 55, dtype)
    conv_cpu.convolve(y, x, weight, bias, windows)
    assert_close(y, convolved(x, weight, bias, outputs, windows))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("vector_bytes", [size for size in (16, 32, 64) if size <= _core.vector_bytes()])
def test_every_width_of_vector_gives_one_result_in_any_order_and_threads(vector_bytes, dtype, monkeypatch):
    monkeypatch.setattr(_core, "vector_bytes", lambda: vector_bytes)
    x, weight, bias = (
        normal(0, (3, 74, 23, 19), dtype),
        normal(1, (102, 37, 3, 3), dtype),
        normal(2, 102, dtype),
    )
    results = []
    for channels_last, threads in ((False, 1), (True, 1), (True, 3), (False, 5)):
        monkeypatch.setattr(conv_cpu, "compute_threads", lambda threads=threads: threads)
        results.append(unwritten((3, 102, 23, 19), dtype, channels_last))
        conv_cpu.convolve(
            results[-1], to_device(x, "cpu", channels_last), weight, bias, (Window(3, 1, 1, 1, 1),) * 2
        )
        np.testing.assert_array_equal(results[-1], results[0])
    assert_close(results[0], reference.conv(x, weight, bias, group=2, pads=[1] * 4))


@pytest.mark.parametrize("orders", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("shape", [(2, 5, 4, 3), (1, 5, 7), (3, 1, 4, 2), (3, 5, 1, 1)])
@pytest.mark.parametrize("filters", [1, 6])
def test_pointwise_convolution(shape, filters, orders):
    x, weight = normal(0, shape), normal(1, (filters, shape[1], *[1] * len(shape[2:])))
    y, bias = unwritten((shape[0], filters, *shape[2:]), x.dtype, orders[0]), normal(2, filters)
    conv_cpu.convolve(
        y, to_device(x, "cpu", orders[1]), weight, bias, (Window(1, 1, 1, 0, 0),) * len(shape[2:])
    )
    assert_close(y, reference.conv(x, weight, bias))


def test_wide_halos_make_the_blocks_smaller(monkeypatch):
    monkeypatch.setattr(conv_cpu, "compute_threads", lambda: 1)
    x, weight, y = (
        normal(0, (1, 4, 16, 16, 16)),
        normal(1, (2, 4, 13, 13, 13)),
        unwritten((1, 2, 16, 16, 16), np.float32),
    )
    tracemalloc.start()
    conv_cpu.convolve(y, x, weight, None, (Window(13, 1, 17, 102, 102),) * 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 << 20
    assert_close(y, reference.conv(x, weight[:, :, 6:7, 6:7, 6:7], None))


def test_padding_that_no_tap_reads_takes_no_memory():
    x, weight, y = normal(0, (1, 2, 5, 4)), normal(1, (3, 2, 3, 3)), unwritten((1, 3, 5, 4), np.float32)
    conv_cpu.convolve(y, x, weight, None, (Window(3, 1, 10**9, 10**9, 10**9),) * 2)
    assert_close(y, reference.conv(x, weight[:, :, 1:2, 1:2], None))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("groups", [1, 32])
def test_convolve_in_bounded_memory(groups, dtype, channels_last, monkeypatch):
    monkeypatch.setattr(conv_cpu, "compute_threads", lambda: 2)
    x = to_device(np.ones((1, 32, 2048, 256), dtype), "cpu", channels_last)
    y, weight = np.empty_like(x), np.ones((32, 32 // groups, 3, 1), dtype)
    tracemalloc.start()
    conv_cpu.convolve(y, x, weight, None, (Window(3, 1, 1, 1, 1), Window(1, 1, 1, 0, 0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20
    np.testing.assert_array_equal(y[0, -1, :, -1] * groups / 32, [2, *[3] * 2046, 2])


@pytest.mark.parametrize("kind", ["max", "mean", "padded_mean"])
@pytest.mark.parametrize("seed", range(24))
def test_pool(seed, kind, monkeypatch):
    rng, dtype, channels_last = np.random.default_rng(seed), DTYPES[seed % 4], seed % 8 < 4
    monkeypatch.setattr(pool_cpu, "_BLOCK_ELEMENTS", 40 + 30 * seed)
    inputs, outputs, windows = random_geometry(rng)
    x = to_device(normal(rng, (2, 3, *inputs), dtype), "cpu", channels_last)
    y = unwritten((2, 3, *outputs), dtype, channels_last)
    pool_cpu.pool(y, x, windows, kind)

    if kind == "max":
        expected = unfolded(x, outputs, windows, -np.inf).max(-1)
    else:
        counts = unfolded(np.ones_like(x), outputs, windows, kind == "padded_mean").sum(-1)
        expected = unfolded(x, outputs, windows, 0).sum(-1) / counts.clip(1)
    assert_close(y, expected)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nan_wins_a_maximum(dtype):
    x, y = np.array([[[1, np.nan, 3, 4]]], dtype), np.empty((1, 1, 3), dtype)
    pool_cpu.pool(y, x, (Window(2, 1, 1, 0, 0),), "max")
    np.testing.assert_array_equal(y.astype(float), [[[np.nan, np.nan, 4]]])


@pytest.mark.parametrize("seed", range(24))
def test_attend_on_slices(seed, monkeypatch):
    monkeypatch.setattr(attention_cpu, "_TILE_QUERIES", [10, 40, 80][seed % 3])  # more heads fit the larger
    monkeypatch.setattr(attention_cpu, "_TILE_KEYS", 7 + seed // 12 * 6)
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
    q, k, v = (
        normal(rng, (23, 6, 8), dtype),
        normal(rng, (seed, 3, 8), dtype),
        normal(rng, (seed, 3, 5), dtype),
    )
    spans = np.sort(rng.integers(0, seed + 1, (23, 2, 2), np.int32))
    spans[spans[..., 0] == spans[..., 1]] = 0
    y, lse = unwritten((23, 6, 5), dtype), unwritten((23, 6), accumulator(q.dtype))
    mine = np.s_[2:20, 1:]  # of query heads 1 to 5, the first shares a key head with one that is left out
    attention_cpu.attend_entry(
        y[mine], lse[mine], q[mine], k[:, :2], v[:, :2], Mask(spans[2:20]), Grouping(3, 1), Scoring(0.4)
    )

    ranges = np.diff(spans, prepend=0).reshape(-1, 4)
    expected = reference.attention(q, k[:, :2], v[:, :2], ranges, scale=0.4)
    for actual, wanted in zip((y, lse), expected, strict=True):
        assert_close(actual[mine], wanted[mine])
        assert np.isnan(actual.astype(float)).sum() == actual.size - actual[mine].size


def test_keys_between_distant_spans_are_not_read():
    q, k = normal(0, (3, 2, 8)), normal(1, (2000, 2, 8))
    y, lse = unwritten(q.shape, q.dtype), unwritten((3, 2), q.dtype)
    expected, _ = reference.attention(q, k, k, [0, 4, 1990, 5], scale=1)
    k[4:1990] = k[1995:] = np.nan
    spans = np.tile(np.int32([[0, 4], [1990, 1995]]), (3, 1, 1))
    attention_cpu.attend_entry(y, lse, q, k, k, Mask(spans), Grouping(1, 0), Scoring(1))
    assert_close(y, expected)


@pytest.mark.parametrize(("score", "value"), [(-44, 1e25), (-44, np.inf), (-44, np.nan), (-1e4, np.nan)])
def test_a_key_far_below_the_peak_counts_for_those_who_see_it(score, value):
    q, k, v = (np.float32(pair).reshape(2, 1, 1) for pair in ([1, 1], [0, score], [1, value]))
    y, lse = np.zeros((2, 2, 1), q.dtype), unwritten((2, 2), q.dtype)
    spans = np.int32([[[0, 1], [0, 0]], [[0, 2], [0, 0]]])
    with np.errstate(invalid="ignore"):  # as in the public calls
        attention_cpu.attend_entry(y, lse, q.repeat(2, 1), k, v, Mask(spans), Grouping(2, 0), Scoring(1))
    np.testing.assert_allclose(y[..., 0].T, [[1, 1 + np.exp(score) * value]] * 2, 1e-6)


@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_padding_meets_the_weights_as_zeros(channels_last):
    x, weight = to_device(np.ones((1, 16, 3)), "cpu", channels_last), np.tile([np.nan, 1, 1], (16, 1, 1))
    y = to_device(np.zeros(x.shape), "cpu", channels_last)
    conv_cpu.convolve(y, x, weight, None, (Window(3, 1, 1, before=1, after=1),))
    assert np.isnan(y).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("keys", [1, 31, 32, 2001])
def test_a_step_of_the_softmax_is_exact_but_for_rounding(dtype, keys):
    scores = np.random.default_rng(keys).uniform(-79, 0, (1, 4, keys)).astype(dtype)
    scores[0, 0, -1], scores[0, 1], scores[0, 2, 0], scores[0, 3, 0] = 0, -np.inf, -1e4, np.nan
    weights, (peaks, totals, decays) = scores.copy(), np.zeros((3, 1, 4, 1), dtype)
    peaks[0, 0], totals[0, 0] = -2, 3
    _core.softmax_step(weights, peaks, totals, decays)
    expected, eps = np.exp(scores.astype(np.longdouble)).astype(dtype), np.finfo(dtype).eps
    np.testing.assert_allclose(weights, expected, 2 * eps)
    np.testing.assert_allclose(decays.ravel(), [np.exp(-2), 1, 1, 1], 2 * eps)
    np.testing.assert_allclose(totals.ravel(), expected.sum(2)[0] + [3 * np.exp(-2), 0, 0, 0], 10 * eps)
    assert not peaks.any()

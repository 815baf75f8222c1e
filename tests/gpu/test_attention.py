"""One PE's attention on the GPU, by every kernel, against float64."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import pyshmem as shmem
from pyshmem._cuda.capture import graph_allocator
from pyshmem.ops._attention import gpu as attention_gpu
from pyshmem.ops._attention import hopper as attention_hopper
from pyshmem.ops._attention import mma as attention_mma
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring, batched
from pyshmem.ops._attention.launch import Inputs, Strided, describe_gpu
from pyshmem.ops._local.arrays import accumulator
from tests.support import has_gpu
from tests.support.reference import DTYPES, normal
from tests.support.reference_attention import PATTERNS, random_spans, visible

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
cupy = __import__("cupy") if has_gpu() else None

BFLOAT16 = ml_dtypes.bfloat16
FILLER = 7


def on_tensor_cores(kind, *arguments, sms=None):
    *arrays, mask, grouping, scoring = arguments
    y, lse, q, k, v = (Strided.of(array) for array in batched(*arrays))
    gpu = describe_gpu(0)
    inputs = Inputs(gpu._replace(sms=sms or gpu.sms), str(arrays[2].dtype), q, k, v, grouping, scoring)
    assert inputs.suit_tensor_cores()
    forward = kind(inputs, y, lse)
    scratch = cupy.cuda.alloc(forward.scratch_bytes)
    forward.launch(*(array.data.ptr for array in arrays), scratch.ptr, attention_gpu.device_mask(mask))


def hopper(*arguments, sms=None):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs a Hopper GPU")
    on_tensor_cores(attention_hopper.Forward, *arguments, sms=sms)


def mma(*arguments):
    if not describe_gpu(0):
        pytest.skip("needs an Ampere GPU or a later one")
    on_tensor_cores(attention_mma.Forward, *arguments)


either, portable = attention_gpu.attend, attention_gpu.attend_portable
all_kernels = pytest.mark.parametrize("kernel", [portable, mma, hopper], ids=["portable", "mma", "hopper"])


class Problem:
    """Random operands on the host, which a test may change before it runs a kernel on them."""

    def __init__(self, seed, dtype=BFLOAT16, widths=(128, 128), pattern="scattered", tokens=None, heads=None):
        self.rng = rng = np.random.default_rng(seed)
        queries, keys = tokens or rng.integers(1, 700, 2).tolist()
        heads, group = heads or int(rng.integers(1, 6)), int(rng.integers(1, 4))
        self.grouping = Grouping(group, int(rng.integers(group)))
        self.key_heads = (np.arange(heads) + self.grouping.skipped) // group
        self.q = normal(rng, (queries, heads, widths[0]), dtype)
        self.k, self.v = (normal(rng, (keys, self.key_heads[-1] + 1, width), dtype) for width in widths)
        self.mask = Mask(random_spans(rng, queries, keys, pattern))
        self.scale, self.softcap = widths[0] ** -0.5, None

    def arguments(self, offset=0):
        """Slices of larger arrays on the GPU, with NaN around the inputs and FILLER around the outputs."""
        y = np.ones((*self.q.shape[:2], self.v.shape[2]), self.q.dtype)
        lse = np.ones(y.shape[:2], accumulator(y.dtype))
        outputs = [self._placed(array, FILLER, offset) for array in (y, lse)]
        inputs = [self._placed(array, np.nan, offset) for array in (self.q, self.k, self.v)]
        return (*outputs, *inputs, self.mask, self.grouping, Scoring(self.scale, self.softcap))

    def _placed(self, array, filler, offset):
        margins = self.rng.integers(0, 3, (2, 2))
        padded = np.pad(array, [*margins, (0, 0)][: array.ndim], constant_values=filler)
        memory = cupy.asarray(np.pad(padded.ravel(), (offset, 0), constant_values=filler))
        (token, _), (head, _) = margins
        return memory[offset:].reshape(padded.shape)[token : token + len(array), head : head + array.shape[1]]

    def expected(self):
        q, k, v = (a.astype(np.float64).swapaxes(0, 1) for a in (self.q, self.k, self.v))
        seen = visible(self.mask.spans, len(self.k))
        scores = q @ k[self.key_heads].swapaxes(1, 2) * self.scale
        scores = np.where(
            seen, self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores, -np.inf
        )
        peak = scores.max(axis=2, keepdims=True, initial=-1e300)
        weights = np.exp(scores - peak)
        total = weights.sum(axis=2, keepdims=True)
        with np.errstate(divide="ignore"):
            lse = peak + np.log(total)
        return (weights @ v[self.key_heads] / np.maximum(total, 1)).swapaxes(0, 1), lse[..., 0].T

    def check(self, y, lse, expected=None):
        expected_y, expected_lse = expected or self.expected()
        rough, fine = (float(ml_dtypes.finfo(array.dtype).eps) for array in (y, lse))
        tolerance = max(2 * rough, 100 * fine)
        np.testing.assert_allclose(y.get().astype(np.float64), expected_y, tolerance, tolerance / 2)
        tolerance = rough if self.softcap and y.itemsize == 2 else 100 * fine  # The GPU's tanh has 11 bits.
        np.testing.assert_allclose(lse.get(), expected_lse, tolerance, tolerance)
        assert not y.get()[np.isneginf(expected_lse)].any()
        for output in (y, lse):
            assert (output.base.get() != FILLER).sum() == (output.get() != FILLER).sum()

    def run(self, kernel, offset=0, expected=None):
        arguments = self.arguments(offset)
        kernel(*arguments)
        self.check(*arguments[:2], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(1, 1), (33, 7), (64, 64), (100, 300), (260, 128)], ids=str)
def test_portable_kernel(widths, dtype):
    for seed, pattern in enumerate(PATTERNS):
        tokens = np.random.default_rng([seed, *widths]).integers(1, 200, 2).tolist()
        Problem([seed, *widths], dtype, widths, pattern, tokens).run(portable)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [(BFLOAT16, w) for w in [(8, 8), (64, 64), (80, 96), (128, 128), (192, 128), (40, 136), (256, 256)]]
    + [(np.float16, w) for w in [(64, 64), (128, 128), (128, 56), (160, 192), (200, 64)]],
    ids=str,
)
@pytest.mark.parametrize("kernel", [mma, hopper], ids=["mma", "hopper"])
def test_tensor_cores(kernel, dtype, widths):
    for seed, pattern in enumerate(PATTERNS):
        Problem([seed, *widths], dtype, widths, pattern).run(kernel)


@all_kernels
@pytest.mark.parametrize(
    "tokens", [(1, 1), (1, 1000), (1000, 1), (128, 128), (129, 257), (384, 127)], ids=str
)
def test_edges_of_tiles(tokens, kernel):
    for width in (64, 128):
        Problem(0, widths=(width, width), pattern="full", tokens=tokens, heads=1).run(kernel)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("pattern", "keys"), [("full", 20), ("gaps", 300), ("causal", 700)])
def test_blocks_take_many_tasks_and_leave_early(pattern, keys, width, monkeypatch):
    problem = Problem(1, widths=(width, width), pattern=pattern, tokens=(700, keys), heads=37)
    expected = problem.expected()
    monkeypatch.setattr(attention_hopper, "_SECTION_BYTES", 5 * keys * width * 4)
    for quota in (1, 7, 10**6):
        monkeypatch.setattr(attention_hopper, "_QUOTA", quota)
        problem.run(partial(hopper, sms=3), expected=expected)


@pytest.mark.parametrize("kernel", [mma, hopper], ids=["mma", "hopper"])
def test_a_batch(kernel):
    problems = [Problem(0, pattern="window", tokens=(300, 400), heads=3) for _ in range(3)]
    for seed, problem in enumerate(problems):
        problem.q, problem.k, problem.v = (
            normal(seed, a.shape, a.dtype) for a in (problem.q, problem.k, problem.v)
        )
    q, k, v = (cupy.asarray(np.stack([getattr(each, name) for each in problems])) for name in "qkv")
    y, lse = cupy.empty_like(q), cupy.empty(q.shape[:3], np.float32)
    kernel(y, lse, q, k, v, problem.mask, problem.grouping, Scoring(problem.scale))
    for actual, expected in zip(
        (y, lse), zip(*(each.expected() for each in problems), strict=True), strict=True
    ):
        np.testing.assert_allclose(actual.get().astype(np.float64), expected, 0.02, 0.02)


@pytest.mark.parametrize("kernel", [portable, mma], ids=["portable", "mma"])
@pytest.mark.parametrize("scale", [0.1, -0.3])
def test_softcap(scale, kernel):
    problem = Problem(2, pattern="window")
    problem.scale, problem.softcap = scale, 2.0
    problem.run(kernel)


@pytest.mark.parametrize("queries", [1, 5, 20])
@pytest.mark.parametrize("pattern", ["full", "window", "gaps"])
def test_few_queries_divide_the_keys_among_blocks(queries, pattern):
    Problem(queries, pattern=pattern, tokens=(queries, 3000)).run(mma)


@pytest.mark.parametrize("keys", [100, 3000])
def test_a_prepared_launch_takes_other_operands_and_masks(keys):
    attention_gpu._prepare.cache_clear()
    problem, kept = Problem(8, pattern="full", tokens=(2, keys)), []
    for offset, seen in [(0, keys), (8, keys - 9), (1, 30), (0, 1)]:  # An offset of 1 is misaligned.
        problem.q, problem.v = -problem.q, np.roll(problem.v, 1, 0)
        problem.mask = Mask(np.array([[(0, seen), (0, 0)]] * 2, np.int32))
        problem.rng = np.random.default_rng(0)  # The margins, and so the strides, stay the same.
        kept.append(arguments := problem.arguments(offset))
        either(*arguments)
        problem.check(*arguments[:2])
    assert attention_gpu._prepare.cache_info().currsize == bool(describe_gpu(0))


@all_kernels
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-60, 3.0])
def test_scales(scale, kernel):
    problem = Problem(2, pattern="window")
    problem.scale = scale
    problem.run(kernel)


@all_kernels
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("ends", [(-100, 100), (100, -100), (-1000, -980)], ids=str)
def test_scores_far_apart(ends, dtype, kernel):
    problem = Problem(3, dtype, tokens=(200, 1500))
    problem.q[...], problem.scale = np.eye(1, 128), 1.0
    problem.k[:, :, 0] = np.linspace(*ends, 1500)[:, None]
    problem.run(kernel)


@all_kernels
def test_keys_far_from_every_span_are_not_read(kernel):
    problem = Problem(4, tokens=(400, 1024))
    problem.mask.spans[...] = 0
    problem.mask.spans[300:] = (130, 256), (768, 896)
    expected = problem.expected()
    for array in (problem.k, problem.v):
        array[:128] = array[384:768] = array[896:] = np.nan
    problem.run(kernel, expected=expected)


@all_kernels
def test_a_nan_stays_with_its_query(kernel):
    problem = Problem(5, pattern="full", tokens=(300, 300))
    problem.q[17, 0, 3] = np.nan
    problem.run(kernel)


@pytest.mark.parametrize(
    ("tokens", "widths", "offset"),
    [((70, 0), (64, 64), 0), ((70, 90), (64, 64), 1), ((70, 90), (60, 64), 0), ((70, 90), (64, 264), 0)],
    ids=["no keys", "misaligned", "odd width", "too wide"],
)
def test_what_the_tensor_cores_do_not_take(tokens, widths, offset):
    problem = Problem(6, widths=widths, tokens=tokens)
    problem.run(either, offset)


@all_kernels
def test_offsets_past_32_bits(kernel):
    problem = Problem(7, tokens=(130, 130), heads=1)
    y, lse, *inputs, mask, grouping, scoring = problem.arguments()
    memory = cupy.empty((130, 1 << 18, 128), BFLOAT16)
    far_y, *far_inputs = (memory[:, head : head + 1] for head in range(4))
    for far, near in zip(far_inputs, inputs, strict=True):
        far.view(np.int16)[...] = near.view(np.int16)
    kernel(far_y, lse, *far_inputs, mask, grouping, scoring)
    y.view(np.int16)[...] = far_y.view(np.int16)
    problem.check(y, lse)


def test_threads_and_streams_share_a_mask():
    problem = Problem(8, pattern="causal", tokens=(1000, 1000), heads=4)
    calls = [problem.arguments() for _ in range(4)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in calls]
    cupy.cuda.Device().synchronize()

    def repeat(arguments, stream):
        with stream:
            for _ in range(50):
                either(*arguments)
        stream.synchronize()

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeat, calls, streams))
    expected = problem.expected()
    for y, lse, *_ in calls:
        problem.check(y, lse, expected)


@pytest.fixture(scope="module")
def job():
    shmem.init()
    yield
    shmem.finalize()


@all_kernels
def test_a_graph_replays_on_new_values_after_its_mask_is_gone(kernel, job):
    problem = Problem(9, pattern="documents")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y, lse, q, k, v, mask, *rest = problem.arguments()
        mask = Mask(mask.spans)
        kernel(y, lse, q, k, v, mask, *rest)
        stream.begin_capture()
        with graph_allocator():
            kernel(y, lse, q, k, v, mask, *rest)
        graph = stream.end_capture()
        del mask
        other_arrays = [cupy.full(1 << size, -1, np.int8) for size in range(9, 15) for _ in range(8)]
        for seed in range(3):
            problem.q = normal(seed, q.shape, q.dtype)
            q.view(np.int16)[...] = cupy.asarray(problem.q.view(np.int16))
            graph.launch(stream)
            problem.check(y, lse)
        assert all((array == -1).all() for array in other_arrays)


@all_kernels
@pytest.mark.parametrize(
    ("dtype", "widths"), [(BFLOAT16, (128, 128)), (np.float16, (64, 40)), (BFLOAT16, (256, 256))]
)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_values_that_are_not_finite_reach_just_the_queries_that_see_them(kernel, dtype, widths, pattern):
    problem = Problem(PATTERNS.index(pattern), dtype, widths, pattern, tokens=(500, 600))
    v, rng = problem.v, problem.rng
    junk = np.zeros(v.shape)
    junk[tuple(rng.integers(0, v.shape, (40, 3)).T)] = rng.choice([np.nan, np.inf, -np.inf], 40)
    junk[310:330] = np.nan
    v[junk != 0] = 0
    expected, _ = problem.expected()
    seen = visible(problem.mask.spans, len(v)).astype(np.float32)
    for infinity in (np.inf, -np.inf):
        found = (np.isnan(junk) | (junk == infinity))[:, problem.key_heads]
        with np.errstate(invalid="ignore"):
            expected[np.tensordot(seen, found, 1) > 0] += infinity
    v[junk != 0] = junk[junk != 0]
    arguments = problem.arguments()
    kernel(*arguments)
    np.testing.assert_allclose(arguments[0].get().astype(np.float64), expected, 0.02, 0.02)


@all_kernels
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("size", [16, 300, 12288, -12288, 60000])
def test_large_scores(kernel, dtype, size):
    """Keys have one of a few exact scores, so each result is the mean over the best that its query sees."""
    problem = Problem(0, dtype, (64, 64), "window", tokens=(400, 500))
    problem.q[...] = abs(size)
    problem.k[...] = size * problem.rng.choice([0.25, 0.5, 1], (500, 1, 1))
    problem.scale = 0.3
    arguments, (y, lse) = problem.arguments(), problem.expected()
    kernel(*arguments)
    np.testing.assert_allclose(arguments[0].get().astype(np.float64), y, 0.02, 0.02)
    np.testing.assert_allclose(arguments[1].get(), lse, 1e-5)

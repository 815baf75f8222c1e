"""The kernels for attention's backward pass, against float64."""

import ml_dtypes
import numpy as np
import pytest

from pyshmem.ops._attention import backward
from pyshmem.ops._attention.arguments import Grouping, Scoring
from pyshmem.ops._attention.launch import DeviceMask, Inputs, Strided, describe_gpu
from tests.support import has_gpu
from tests.support.reference import normal
from tests.support.reference_attention import PATTERNS, random_spans, visible

pytestmark = pytest.mark.skipif(not has_gpu() or not describe_gpu(0), reason="needs an Ampere GPU or later")
cupy = __import__("cupy") if has_gpu() else None

BFLOAT16 = ml_dtypes.bfloat16


@pytest.fixture(params=["ampere", "hopper"])
def gpu(request):
    if request.param == "hopper" and not describe_gpu(0).is_hopper:
        pytest.skip("needs a Hopper GPU")
    return describe_gpu(0)._replace(is_hopper=request.param == "hopper")


def expected(q, k, v, dy, seen, scoring):
    """Returns the result, the log-sum-exp and the gradients."""
    key_heads = k.shape[2]
    q, k, v, dy = (
        np.repeat(a.astype(np.float64), q.shape[2] // a.shape[2], 2).swapaxes(1, 2) for a in (q, k, v, dy)
    )
    scores, slope = q @ k.mT * scoring.scale, scoring.scale
    if cap := scoring.softcap:
        scores, slope = cap * np.tanh(scores / cap), slope / np.cosh(scores / cap) ** 2
    lse = np.logaddexp.reduce(np.where(seen, scores, -np.inf), axis=3, keepdims=True)
    weights = np.exp(scores - lse, where=seen, out=np.zeros_like(scores))
    y = weights @ v
    dscores = weights * (dy @ v.mT - (dy * y).sum(3, keepdims=True)) * slope
    shared = (
        a.reshape(len(a), key_heads, -1, *a.shape[2:]).sum(2) for a in (dscores.mT @ q, weights.mT @ dy)
    )
    return [a.swapaxes(1, 2) for a in (y, lse[..., 0], dscores @ k, *shared)]


def check(
    gpu, seed, dtype=BFLOAT16, widths=(128, 128), pattern="window", scoring=None, tokens=None, spoil=False
):
    rng, scoring = np.random.default_rng(seed), scoring or Scoring(widths[0] ** -0.5)
    (queries, keys), (entries, key_heads, group) = (
        tokens or rng.integers(1, 400, 2).tolist(),
        rng.integers(1, 3, 3),
    )
    q, dy = (normal(rng, (entries, queries, key_heads * group, width), dtype) for width in widths)
    k, v = (normal(rng, (entries, keys, key_heads, width), dtype) for width in widths)
    spans = random_spans(rng, queries, keys, pattern)
    seen = visible(spans, keys)
    y, lse, *wanted = expected(q, k, v, dy, seen, scoring)
    if spoil:
        assert not seen.any(axis=0).all()
        k[:, ~seen.any(axis=0)] = v[:, ~seen.any(axis=0)] = np.nan

    # The mask counts from another origin, as when the keys are a later rank's.
    table = cupy.asarray(spans + 1000)
    mask = DeviceMask(table=table.data.ptr, first_key=1000)
    if pattern == "causal":
        mask = DeviceMask((0, keys, 0, 0), causal_stop=keys - queries + 1)
    gradients = [cupy.asarray(np.full(a.shape, np.nan, dtype)) for a in (q, k, v)]
    operands = [
        cupy.asarray(np.ascontiguousarray(a)) for a in (q, k, v, y.astype(dtype), lse.astype("f"), dy)
    ]
    layouts = [*map(Strided.of, operands)]
    inputs = Inputs(gpu, np.dtype(dtype).name, *layouts[:3], Grouping(int(group), 0), scoring)
    launcher = backward.Backward(inputs, *layouts[3:])
    scratch = cupy.full(launcher.scratch_bytes, 0xFF, np.uint8)
    launcher.launch(*([a.data.ptr for a in each] for each in (gradients, operands)), scratch.data.ptr, mask)
    for gradient, right in zip(gradients, wanted, strict=True):
        bound = 3 * float(ml_dtypes.finfo(dtype).eps) * max(abs(right).max(), 1)
        np.testing.assert_allclose(gradient.get().astype(np.float64), right, 0, bound)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [
        (BFLOAT16, (128, 128)),
        (BFLOAT16, (72, 8)),
        (BFLOAT16, (256, 256)),
        (np.float16, (64, 64)),
        (np.float16, (136, 96)),
        (np.float16, (24, 104)),
        (np.float16, (16, 40)),
    ],
    ids=str,
)
def test_masks(gpu, dtype, widths):
    for seed, pattern in enumerate(PATTERNS):
        check(gpu, [seed, *widths], dtype, widths, pattern)


@pytest.mark.parametrize("width", [64, 128, 192])
def test_the_tiles_of_a_gpu_with_less_shared_memory(width):
    check(describe_gpu(0)._replace(shared_bytes=99 << 10, is_hopper=False), width, widths=(width, width))


@pytest.mark.parametrize("scoring", [Scoring(-0.1), Scoring(0.2, 1.5)], ids=["negative", "softcap"])
def test_scoring(gpu, scoring):
    check(gpu, 1, scoring=scoring)


@pytest.mark.parametrize("queries", [4300, 70_000])
def test_more_tiles_and_groups_of_queries_than_a_warp_looks_through_at_once(gpu, queries):
    check(gpu, 2, widths=(72, 8), pattern="gaps", tokens=(queries, 150 if queries < 5000 else 9))


@pytest.mark.parametrize("heads", [1, 3])
def test_sections_of_heads(gpu, heads, monkeypatch):
    for seed in range(4):
        monkeypatch.setattr(backward, "_SECTION_BYTES", heads * 300 * 1024)
        monkeypatch.setattr(backward, "_LAST_SECTION_BYTES", seed * 300 * 1024)
        check(gpu, seed, pattern="causal", tokens=(300, 390))


def test_keys_that_no_query_sees_do_not_matter(gpu):
    check(gpu, 3, tokens=(20, 390), spoil=True)

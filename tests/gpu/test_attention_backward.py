"""The kernel for attention's backward pass, against float64."""

import ml_dtypes
import numpy as np
import pytest

from pyshmem.ops._attention import mma
from pyshmem.ops._attention.arguments import Scoring
from tests.support import has_gpu
from tests.support.reference import normal
from tests.support.reference_attention import PATTERNS, random_spans, visible

pytestmark = pytest.mark.skipif(
    not has_gpu() or not mma.describe_gpu(0), reason="needs an Ampere GPU or later"
)
cupy = __import__("cupy") if has_gpu() else None

BFLOAT16 = ml_dtypes.bfloat16
EARLIER = 3  # what the gradients hold before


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


def check(seed, dtype=BFLOAT16, widths=(128, 128), pattern="window", scoring=None, tokens=None, spoil=False):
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
    mask = mma.DeviceMask(cupy.asarray(spans + 1000), 1000)
    if pattern == "causal":
        mask = mma.DeviceMask((0, keys, 0, 0), 0, keys - queries + 1)
    gradients = [cupy.asarray(np.full(a.shape, EARLIER, np.float32)) for a in (q, k, v)]
    operands = (np.ascontiguousarray(a) for a in (dy, y.astype(dtype), lse.astype(np.float32), q, k, v))
    mma.add_gradients(gradients, *map(cupy.asarray, operands), mask, scoring)
    for gradient, right in zip(gradients, wanted, strict=True):
        bound = 3 * float(ml_dtypes.finfo(dtype).eps) * max(abs(right).max(), 1)
        np.testing.assert_allclose(gradient.get() - EARLIER, right, 0, bound)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [
        (BFLOAT16, (128, 128)),
        (BFLOAT16, (72, 8)),
        (BFLOAT16, (256, 256)),
        (np.float16, (64, 64)),
        (np.float16, (136, 96)),
    ],
    ids=str,
)
def test_masks(dtype, widths):
    for seed, pattern in enumerate(PATTERNS):
        check([seed, *widths], dtype, widths, pattern)


@pytest.mark.parametrize("width", [64, 128, 192])
def test_the_tiles_of_a_gpu_with_less_shared_memory(width, monkeypatch):
    monkeypatch.setattr(mma, "describe_gpu", lambda device: mma.Gpu(80, 99 << 10))
    check(width, widths=(width, width))


@pytest.mark.parametrize("scoring", [Scoring(-0.1), Scoring(0.2, 1.5)], ids=["negative", "softcap"])
def test_scoring(scoring):
    check(1, scoring=scoring)


def test_more_tiles_of_queries_than_a_warp_looks_through_at_once():
    check(2, pattern="gaps", tokens=(4300, 150))


def test_keys_that_no_query_sees_do_not_matter():
    check(3, tokens=(20, 390), spoil=True)

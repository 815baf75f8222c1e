"""What one process computes, written without any of pyshmem's code, and the inputs to compare on."""

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto, helper

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def random_bounds(rng, length, n_pes):
    """Uneven parts, often empty ones."""
    return (0, *sorted(rng.integers(0, length + 1, n_pes - 1).tolist()), length)


def assert_close(actual, expected):
    """Allow the rounding of the result to its dtype, and that of a few hundred terms summed on the way."""
    assert actual.shape == expected.shape
    summed_in = np.float64 if actual.dtype == np.float64 else np.float32
    magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=float(ml_dtypes.finfo(actual.dtype).eps) / 2,
        atol=64 * np.finfo(summed_in).eps * magnitude,
        equal_nan=False,
    )


def onnx_conv(x, weight, bias=None, **attributes):
    """ONNX Runtime's Conv, which takes float32 only."""
    return onnx("Conv", {"x": x, "w": weight} | ({} if bias is None else {"b": bias}), **attributes)


def onnx(operator, inputs, opset=17, **attributes):
    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape) for name, a in inputs.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def conv(x, weight, bias=None, *, strides=None, pads=None, dilations=None, group=1):
    """Conv in float64, one tap at a time."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    weight = weight.astype(np.float64).reshape(group, -1, *weight.shape[1:])
    y = 0
    for tap in np.ndindex(weight.shape[3:]):
        axes = zip(tap, weight.shape[3:], x.shape[2:], strides, dilations, strict=True)
        seen = x[:, :, *(slice(t * d, size - (taps - 1 - t) * d, s) for t, taps, size, s, d in axes)]
        seen = seen.reshape(len(x), group, weight.shape[2], *seen.shape[2:])
        y = y + np.einsum("gfc,ngc...->ngf...", weight[..., *tap], seen)
    y = y.reshape(len(x), group * weight.shape[1], *y.shape[3:])
    return y if bias is None else y + bias.astype(np.float64).reshape(-1, *[1] * rank)


def random_conv(rng):
    """x, weight, bias and attributes that make a valid Conv."""
    rank, group = rng.integers(1, 4, 2).tolist()
    kernel, strides, dilations = rng.integers(1, [[5], [4], [3]], (3, rank))
    pads = rng.integers(0, 5, (2, rank))
    size = np.maximum((kernel - 1) * dilations + 1 - pads.sum(axis=0), 1) + rng.integers(0, 24 // rank, rank)
    channels, filters = rng.integers(1, 4), group * rng.choice([1, 2, 9])
    x = normal(rng, (rng.integers(1, 4), group * channels, *size))
    bias = normal(rng, filters) if rng.random() < 0.5 else None
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    return x, normal(rng, (filters, channels, *kernel)), bias, attributes | {"group": group}


def attention_mask(queries, keys, key_ranges=None, causal=False):
    key, mask = np.arange(keys), np.ones((queries, keys), bool)
    if key_ranges is not None:
        a, m, b, n = np.broadcast_to(key_ranges, (queries, 4)).T[..., None]
        mask = ((a <= key) & (key < a + m)) | ((b <= key) & (key < b + n))
    return np.tril(mask, keys - queries) if causal else mask


def attention(q, k, v, key_ranges=None, *, causal=False, scale=None, cu_seqlens=None, softcap=None):
    """Attention and its log-sum-exp in float64, from the whole matrix of scores."""
    if q.ndim == 4:
        options = {"causal": causal, "scale": scale, "cu_seqlens": cu_seqlens, "softcap": softcap}
        entries = [attention(*entry, key_ranges, **options) for entry in zip(q, k, v, strict=True)]
        return tuple(map(np.stack, zip(*entries, strict=True)))
    q, k, v = (np.repeat(a.astype(np.float64), q.shape[1] // a.shape[1], 1).swapaxes(0, 1) for a in (q, k, v))
    mask = attention_mask(q.shape[1], k.shape[1], key_ranges, causal)
    scores = q @ k.swapaxes(1, 2) * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    if cu_seqlens is not None:
        document = np.repeat(np.arange(len(cu_seqlens) - 1), np.diff(cu_seqlens))
        mask = mask & (document[:, None] == document)
    lse = np.logaddexp.reduce(np.where(mask, scores, -np.inf), axis=2)
    weights = np.exp(scores - lse[..., None], where=mask, out=np.zeros_like(scores))
    return (weights @ v).swapaxes(0, 1), lse.T


def random_attention(rng, most_tokens=40):
    """q, k, v and keywords. The ranges overlap, are empty, and run off both ends."""
    queries, keys = rng.integers(0, most_tokens, 2).tolist()
    is_packed = rng.random() < 0.3
    queries = keys if is_packed else queries
    key_heads, group = rng.integers(1, 4, 2).tolist()
    width, value_width = rng.integers(1, 40, 2).tolist()
    ranges = rng.integers([-4, 0] * 2, [keys + 4, keys // 4 + 2] * 2, (queries + 1, 4))
    keywords = {"key_ranges": [None, ranges[0], ranges[1:]][rng.integers(3)], "causal": rng.random() < 0.5}
    if is_packed:
        keywords["cu_seqlens"] = [0, *sorted(rng.integers(0, keys + 1, 4).tolist()), keys]
    keywords["softcap"] = 1.5 if rng.random() < 0.3 else None
    shapes = (queries, key_heads * group, width), (keys, key_heads, width), (keys, key_heads, value_width)
    return *(normal(rng, shape) for shape in shapes), keywords


def linear(x, weight, bias=None):
    y = x.astype(np.float64) @ weight.astype(np.float64).T
    return y if bias is None else y + bias.astype(np.float64)


def norm(x, scale=None, bias=None, eps=1e-5, *, centered):
    x = x.astype(np.float64)
    if centered:
        x = x - x.mean(axis=-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    y = y if scale is None else y * scale.astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)

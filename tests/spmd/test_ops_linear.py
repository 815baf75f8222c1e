"""Linear layers across the PEs of a job."""

import ml_dtypes
import numpy as np
import pytest

import pyshmem as shmem
from pyshmem import ops
from pyshmem.ops._exchange import exchange
from pyshmem.ops._local.arrays import to_device
from tests.spmd.ops_helpers import random_split, whole
from tests.spmd.test_ops_repeats import Meter
from tests.support import reference
from tests.support.reference import DTYPES, assert_close, normal

# The axes on which x and the weight are split.
SPLITS = [(x, weight) for x in (0, 1, None) for weight in (0, 1, None)][:-1]
EACH_WAY = [(0, 0), (1, 0), (1, 1)]


def operands(seed, rows, features, terms, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [normal(rng, shape, dtype) for shape in [(rows, terms), (features, terms), features]]


def split(rng, arrays, axes, device, team=shmem.TEAM_WORLD):
    return [
        to_device(array, device) if axis is None else random_split(rng, array, device, axis, team)
        for array, axis in zip(arrays, axes, strict=True)
    ]


@pytest.mark.parametrize("axes", SPLITS)
@pytest.mark.parametrize("staged", [False, True])
def test_random_shapes_and_splits(axes, staged, request, n, device):
    if staged:
        request.getfixturevalue("eager")
    rng = np.random.default_rng([SPLITS.index(axes), staged])
    for dtype in DTYPES[staged::2]:
        arrays = operands(rng, *rng.integers(1, 40, 3), dtype)[: rng.integers(2, 4)]
        x, *others = split(rng, arrays, (*axes, rng.choice([0, None]))[: len(arrays)], device)
        y = ops.linear(x, *others)
        even = (0, *np.cumsum([len(part) for part in np.array_split(arrays[1], n)]))
        assert (y.dtype, y.axis, y.bounds) == ((dtype, 0, x.bounds) if axes[0] == 0 else (dtype, 1, even))
        assert_close(whole(y), reference.linear(*arrays))


@pytest.mark.parametrize("axes", EACH_WAY)
@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1)])
def test_axes_shorter_than_the_job(axes, shape, device):
    arrays = operands(0, *shape)
    y = ops.linear(*split(np.random.default_rng(0), arrays, (*axes, None), device))
    assert_close(whole(y), reference.linear(*arrays))


@pytest.mark.parametrize("axes", EACH_WAY)
def test_bulky_chunks(axes, device, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_BULKY_BYTES", 1)
    arrays = operands(0, 30, 20, 50)
    y = ops.linear(*split(np.random.default_rng(1), arrays, (*axes, 0), device))
    assert_close(whole(y), reference.linear(*arrays))


def test_it_is_onnx_gemm(device):
    x, weight, bias = operands(0, 9, 70, 33)
    y = ops.linear(ops.shard(x, 1, device=device), weight, bias)
    assert_close(whole(y), reference.onnx("Gemm", {"x": x, "w": weight, "b": bias}, transB=1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_partial_sums_are_not_rounded(dtype, me, n, device):
    """The first PE's and the last's are beyond float16, and cancel but for what bfloat16 would drop."""
    terms = [300 * (me == 0) - 300 * (me == n - 1), 1]
    x = ops.from_local(np.array([terms], dtype), 1, device=device)
    y = ops.linear(x, np.array([[300, 1] * n], dtype))
    assert whole(y).item() == n


def test_whole_operands_may_have_any_strides(device, xp):
    x, weight, bias = operands(0, 12, 10, 16)
    for axis in (0, 1):
        views = xp.asarray(weight.T.copy()).T[::2], xp.asarray(bias)[::-2]
        y = ops.linear(ops.shard(x, axis, device=device), *views)
        assert_close(whole(y), reference.linear(x, weight[::2], bias[::-2]))


@pytest.mark.parametrize("axes", EACH_WAY)
def test_a_team_and_out(axes, me, device):
    shmem.zeros(0, device=device)
    row, column = shmem.TEAM_WORLD.split_2d(2)
    with row, column:
        arrays = operands(me % 2, 7, 9, 11)
        inputs = split(np.random.default_rng(0), arrays, (*axes, 0), device, column)
        out = ops.linear(*inputs[:2])
        assert ops.linear(*inputs, out=out) is out and out.team is column
        assert_close(whole(out), reference.linear(*arrays))


@pytest.mark.parametrize("axes", EACH_WAY)
def test_no_pe_holds_all_of_what_travels(axes, eager, n, device, xp):
    shape = {(0, 0): (n, 4096, 256), (1, 0): (4096, n, 256), (1, 1): (4096, 256, 300)}[axes]
    x, weight = (
        ops.shard(a, axis, device=device) for a, axis in zip(operands(0, *shape), axes, strict=False)
    )
    out = ops.linear(x, weight)
    peak, _ = Meter(device, xp)(lambda: ops.linear(x, weight, out=out))
    assert peak < (3.5 if axes == (1, 1) else 1.5) * 4096 * 256 * 4 / n


@pytest.mark.gpu
@pytest.mark.parametrize("axes", EACH_WAY)
def test_a_graph_replays_it(axes, eager):
    import cupy

    arrays = operands(0, 24, 32, 2048, np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, *others = split(np.random.default_rng(1), arrays, (*axes, 0), "cuda")
        ops.linear(x, *others)
        stream.begin_capture()
        y = ops.linear(x, *others)
        graph = stream.end_capture()
        for factor in (-1, 1):
            x.local[...] *= -1
            graph.launch(stream)
            assert_close(whole(y), reference.linear(factor * arrays[0], *arrays[1:]))


@pytest.mark.large
def test_pytorch_tensors(device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(24, 16, dtype=torch.bfloat16), torch.randn(5, 24, dtype=torch.bfloat16)
    expected = reference.linear(*(a.detach().double().numpy() for a in (x, layer.weight, layer.bias)))
    layer.to(device if torch.cuda.is_available() else "cpu").requires_grad_(False)
    assert_close(whole(ops.linear(ops.shard(x, 1, device=device), layer.weight, layer.bias)), expected)
    assert_close(whole(ops.linear(x, ops.shard(layer.weight, device=device), layer.bias)), expected)


@pytest.mark.parametrize(
    ("weight", "bias", "error", "message"),
    [
        (np.ones((16, 16), np.float32), None, TypeError, "x is float64, but weight is float32"),
        (np.ones((16, 16)), np.ones(16, int), TypeError, "x is float64, but bias is int64"),
        (None, None, TypeError, "weight must be an array"),
        (np.ones(16), None, ValueError, r"\[out, in\].*\(16,\)"),
        (np.ones((16, 15)), None, ValueError, "16 features.*takes 15"),
        (np.ones((16, 16)), np.ones((1, 16)), ValueError, r"bias has shape \(1, 16\).*\(16,\)"),
        (np.ones((15, 16)), None, ValueError, r"out has.*\(16, 16\).*\(16, 15\)"),
    ],
)
def test_bad_arguments_write_nothing(weight, bias, error, message, device):
    x, out = (ops.shard(np.full((16, 16), value), 1, device=device) for value in (1.0, 0.0))
    with pytest.raises(error, match=message):
        ops.linear(x, weight, bias, out=out)
    assert not out.gather().any()


def test_it_needs_a_split_operand_and_an_output_apart(device):
    ones = np.ones((16, 16))
    with pytest.raises(TypeError, match="x or weight must be a ShardedArray"):
        ops.linear(ones, ones)
    x, weight = (ops.shard(ones, device=device) for _ in range(2))
    for name, out in (("x", x), ("weight", weight)):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            ops.linear(x, weight, out=out)
        assert (whole(out) == 1).all()

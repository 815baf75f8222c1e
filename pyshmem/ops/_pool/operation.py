"""Pooling of a split array, as in ONNX."""

import math

from pyshmem._base.observers import operation
from pyshmem._base.types import Integers
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import fetch_rows
from pyshmem.ops._layout import Layout, even_layout
from pyshmem.ops._local.arrays import accumulator, check_floats
from pyshmem.ops._pool import cpu, gpu
from pyshmem.ops._sharding.operands import OperationCall
from pyshmem.ops._sharding.sharded import ShardedArray, check_sharded, sharded_output
from pyshmem.ops._window.geometry import AutoPad, check_rank, integers, resolve_windows
from pyshmem.ops._window.stencil import apply_stencil
from pyshmem.ops._window.stencil_plan import plan_stencil

_MAX_EXCESS_TAPS = 1 << 16  # Each takes time, although it reads only padding.


@operation
def max_pool(
    x: ShardedArray,
    kernel_shape: Integers,
    *,
    strides: Integers | None = None,
    pads: Integers | None = None,
    dilations: Integers | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """The maximum of each window of ``kernel_shape`` over the spatial axes. Collective.

    ``x`` is ``[batch, channels, ...]``, and may be split on any axis. The attributes are those of ONNX
    MaxPool.
    """
    return _pool("max_pool", "max", x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode, out)


@operation
def average_pool(
    x: ShardedArray,
    kernel_shape: Integers,
    *,
    strides: Integers | None = None,
    pads: Integers | None = None,
    dilations: Integers | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """The mean of each window of ``kernel_shape`` over the spatial axes. Collective.

    ``x`` is ``[batch, channels, ...]``, and may be split on any axis. The attributes are those of ONNX
    AveragePool.
    """
    kind = "padded_mean" if count_include_pad else "mean"
    return _pool("average_pool", kind, x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode, out)


def _pool(
    name: str,
    kind: str,
    x: ShardedArray,
    kernel_shape: Integers,
    strides: Integers | None,
    pads: Integers | None,
    dilations: Integers | None,
    auto_pad: str,
    ceil_mode: bool,
    out: ShardedArray | None,
) -> ShardedArray:
    with OperationCall(name, x=x, out=out) as call:
        _check(x)
        if kernel_shape is None:
            raise TypeError(f"{name} needs a kernel_shape")
        kernel = integers("kernel_shape", kernel_shape, len(x.shape) - 2, minimum=1)
        if any(taps > size + _MAX_EXCESS_TAPS for taps, size in zip(kernel, x.shape[2:], strict=True)):
            raise ValueError(f"kernel_shape {kernel} exceeds x's {x.shape[2:]} by over {_MAX_EXCESS_TAPS}")
        windows = resolve_windows(
            x.shape[2:],
            kernel,
            strides=strides,
            pads=pads,
            dilations=dilations,
            auto_pad=auto_pad,
            ceil_mode=bool(ceil_mode),
        )
        plan = plan_stencil(x._layout, x.dtype.itemsize, x.shape[1], windows, call.me)
        y = sharded_output(out, plan.layout, x, x=x)
        call.agree(f"{x}, {kind}, {windows}", y.local)
        pool = cpu.pool if call.device == "cpu" else gpu.pool
        apply_stencil(y, x, plan, lambda y, x, windows: pool(y, x, windows, kind))
        return y


@operation
def global_average_pool(x: ShardedArray, *, out: ShardedArray | None = None) -> ShardedArray:
    """The mean over all spatial axes, which keep a length of 1. Collective.

    The result is split on the same axis as ``x``. If that is a spatial one, the team's first PE holds it all.
    """
    with OperationCall("global_average_pool", x=x, out=out) as call:
        _check(x)
        if not (positions := math.prod(x.shape[2:])):
            raise ValueError(f"x of shape {x.shape} has no positions to average")
        shape = (*x.shape[:2], *[1] * (len(x.shape) - 2))
        split_spatially = x.axis > 1
        layout = even_layout(shape, x.axis, call.n) if split_spatially else Layout(shape, x.axis, x.bounds)
        y = sharded_output(out, layout._replace(channels_last=x._layout.channels_last), x, x=x)
        call.agree(repr(x), y.local)

        # NumPy adds up all but the innermost axis in sequence, which would lose digits in float32.
        dtype = accumulator(x.dtype) if call.device == "cuda" else "float64"
        sums = x.local.sum(axis=tuple(range(2, len(shape))), dtype=dtype).copy(order="C")
        if split_spatially:
            sums = _plan_sums(shape[:2], sums.itemsize, call.n).run(call.team, sums[None])[0].sum(axis=0)
        if y.local.size:
            y.local[...] = (sums / positions).reshape(y.local.shape)
        return y


@plan_cache
def _plan_sums(shape: tuple[int, ...], itemsize: int, n: int) -> Exchange:
    return Exchange(fetch_rows(even_layout((n, *shape), 0, n), itemsize, [[(0, n)], *[[]] * (n - 1)]))


def _check(x: ShardedArray) -> None:
    check_sharded(x=x)
    check_floats(x=x)
    check_rank(x.shape)

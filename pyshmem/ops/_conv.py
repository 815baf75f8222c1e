"""Convolution of a split array."""

import operator
from collections.abc import Sequence
from typing import Any

import pyshmem as shmem
from pyshmem._job import agree, refusing
from pyshmem._operands import as_array
from pyshmem.ops import _conv_cpu, _conv_gpu
from pyshmem.ops._conv_plan import check_shapes, plan_conv, resolve_windows
from pyshmem.ops._exchange import fetch
from pyshmem.ops._local import check_floats, to_device
from pyshmem.ops._sharded import ShardedArray, check_sharded, sharded_output


def conv(
    x: ShardedArray,
    weight: Any,
    bias: Any = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """ONNX Conv with 1, 2 or 3 spatial axes. Collective.

    ``x`` is ``[batch, channels, ...]``, split by batch or along a spatial axis; the result is split on the
    same axis. ``weight`` is ``[filters, channels / group, ...]`` and ``bias`` is ``[filters]``: ordinary
    arrays of ``x``'s dtype, the same on every PE. ``pads`` lists all beginnings and then all ends.
    """
    with refusing("conv"):
        check_sharded(x=x)
        if isinstance(weight, ShardedArray) or isinstance(bias, ShardedArray):
            raise TypeError("weight and bias must be ordinary arrays, whole on every PE")
        weight, bias = as_array(weight), None if bias is None else as_array(bias)
        group = operator.index(group)
        check_floats(x=x, weight=weight, bias=bias)
        check_shapes(x.shape, weight.shape, None if bias is None else bias.shape, group)
        windows = resolve_windows(
            x.shape[2:],
            weight.shape[2:],
            strides=strides,
            pads=pads,
            dilations=dilations,
            auto_pad=auto_pad,
            kernel_shape=kernel_shape,
        )
        plan = plan_conv(x._layout, weight.shape[0], windows, shmem.my_pe())
        y = sharded_output(out, plan.layout, x.local, x=x.local, weight=weight, bias=bias)
    agree(f"conv({x}, weight={weight.shape}, bias={bias is not None}, group={group}, {windows})")

    weight, bias = to_device(weight, x.device), None if bias is None else to_device(bias, x.device)
    rows = fetch(x.local, x._layout, plan.needs)
    if y.local.size:
        convolve = _conv_cpu.convolve if x.device == "cpu" else _conv_gpu.convolve
        convolve(y.local, rows, weight, bias, plan.windows)
    return y

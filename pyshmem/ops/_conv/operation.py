"""Convolution of a split array."""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

from pyshmem._base.observers import operation
from pyshmem._base.types import Integers
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._conv import cpu, gpu
from pyshmem.ops._conv.filters_plan import FiltersPlan, Slab, plan_filters
from pyshmem.ops._exchange.exchange import pipeline
from pyshmem.ops._layout import along, even_layout
from pyshmem.ops._local.arrays import Array, check_floats, is_channels_last, is_dense
from pyshmem.ops._local.scratch import dense, dense_output
from pyshmem.ops._sharding.call import CollectiveCall
from pyshmem.ops._sharding.operands import OperationCall, as_operand, describe, rows_of
from pyshmem.ops._sharding.sharded import ShardedArray, check_sharded, sharded_output
from pyshmem.ops._window.geometry import AutoPad, Window, check_shapes, resolve_windows
from pyshmem.ops._window.stencil import apply_stencil
from pyshmem.ops._window.stencil_plan import plan_stencil

Convolve = Callable[[Array, Array, Array, Array | None, tuple[Window, ...]], None]


@operation
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    strides: Integers | None = None,
    pads: Integers | None = None,
    dilations: Integers | None = None,
    group: SupportsIndex = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Integers | None = None,
    tf32: bool = False,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """Convolves over 1, 2 or 3 spatial axes, with the attributes of ONNX Conv. Collective.

    ``x`` is ``[batch, channels, ...]``, ``weight`` is ``[filters, channels / group, ...]`` and ``bias`` is
    ``[filters]``. ``pads`` lists all beginnings and then all ends. With ``tf32``, a GPU may round float32
    operands to 11 bits.

    The result is split on the same axis as ``x``, and evenly if that is the channels'. If ``x`` is whole,
    ``weight`` must be sharded, and the result is split evenly by filter.
    """
    with OperationCall("conv", x=x, weight=weight, bias=bias, out=out) as call:
        if not isinstance(weight, ShardedArray):
            check_sharded(x=x)
        x, weight, bias = as_operand(x, "x"), as_operand(weight, "weight"), as_operand(bias)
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
        arguments = _description(describe(x), describe(weight), describe(bias), group, windows)
        convolve = _local_convolve(call.device, bool(tf32))
        sharded, filters = isinstance(x, ShardedArray), weight.shape[0]

        if sharded and x.axis != 1:
            plan = plan_stencil(x._layout, x.dtype.itemsize, filters, windows, call.me)
            y = sharded_output(out, plan.layout, x, x=x, weight=weight, bias=bias)
            call.agree(arguments, y.local, weight=weight, bias=bias)
            wanted = (
                tuple((0, filters * (a < b)) for a, b in plan.layout.parts)
                if isinstance(weight, ShardedArray)
                else None
            )
            weight, bias = rows_of(weight, call, wanted), _dense_bias(rows_of(bias, call), call)
            apply_stencil(y, x, plan, lambda y, x, windows: convolve(y, x, weight, bias, windows))
            return y

        layout = (
            x._layout if sharded else even_layout(x.shape, 1, call.n, is_channels_last(x) and not is_dense(x))
        )
        by_filter = plan_filters(layout, sharded, x.dtype.itemsize, filters, group, windows, call.me)
        y = sharded_output(out, by_filter.layout, x if sharded else weight, x=x, weight=weight, bias=bias)
        call.agree(
            f"{arguments}, channels_last={layout.channels_last}", y.local, x=x, weight=weight, bias=bias
        )
        _convolve_filters(call, by_filter, convolve, y.local, x, weight, bias)
        return y


@plan_cache
def _description(x: str, weight: str, bias: str, group: int, windows: tuple[Window, ...]) -> str:
    return f"{x}, weight={weight}, bias={bias}, group={group}, {windows}"


def _convolve_filters(
    call: CollectiveCall, plan: FiltersPlan, convolve: Convolve, y: Array, x: Any, weight: Any, bias: Any
) -> None:
    filters, channels_last = plan.layout.parts, plan.layout.channels_last
    weight, bias = rows_of(weight, call, filters), _dense_bias(rows_of(bias, call, filters), call)
    if not isinstance(x, ShardedArray):
        inputs = iter([[x[along(1, plan.channels)]]])
    elif plan.slabs[0].exchange is None:
        inputs = iter([[x.local]])
    else:
        inputs = pipeline(call.team, ((slab.exchange, [x.local]) for slab in plan.slabs if slab.exchange))

    def convolve_slab(slab: Slab, rows: Array) -> None:
        for filter_range in plan.ranges if y.size else ():
            mine, seen = (
                slice(*filter_range.filters),
                dense(rows[along(1, filter_range.channels)], call.device, channels_last),
            )
            with dense_output(y[:, mine][along(plan.axis, slab.outputs)], channels_last) as target:
                convolve(target, seen, weight[mine], None if bias is None else bias[mine], slab.windows)

    for slab in plan.slabs:
        convolve_slab(slab, next(inputs)[0])  # A name for the array would keep a third slab in memory.


def _dense_bias(bias: Array | None, call: CollectiveCall) -> Array | None:
    return None if bias is None else dense(bias, call.device)


def _local_convolve(device: str, tf32: bool) -> Convolve:
    if device == "cpu":
        return cpu.convolve
    return lambda y, x, weight, bias, windows: gpu.convolve(y, x, weight, bias, windows, tf32)

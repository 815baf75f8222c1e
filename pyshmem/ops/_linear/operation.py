"""A linear layer whose input, weight or both are split."""

from typing import Any

from pyshmem._base.observers import operation
from pyshmem.ops._linear import cpu, gpu
from pyshmem.ops._linear.plan import LinearPlan, Strategy, check_shapes, plan_linear
from pyshmem.ops._local.arrays import Array, accumulator, check_floats
from pyshmem.ops._local.scratch import dense
from pyshmem.ops._sharding.call import CollectiveCall
from pyshmem.ops._sharding.chunks import ChunkCallback, all_gather, all_to_all
from pyshmem.ops._sharding.operands import OperationCall, as_operand, describe, rows_of
from pyshmem.ops._sharding.sharded import ShardedArray, sharded_output

_MULTIPLY = {"cpu": cpu.multiply, "cuda": gpu.multiply}
_REDUCE_PARTIALS = {"cpu": cpu.reduce_partials, "cuda": gpu.reduce_partials}


@operation
def linear(
    x: Any, weight: Any, bias: Any = None, *, tf32: bool = False, out: ShardedArray | None = None
) -> ShardedArray:
    """A dense layer: ``x @ weight.T + bias``. Collective.

    The shapes are ``x[rows, in]``, ``weight[out, in]`` and ``bias[out]``.

    Each operand may be whole, or split on any axis, but ``x`` or ``weight`` must be split. If ``x`` is split
    by rows, the result has its bounds. Otherwise the result is split evenly by output feature. With ``tf32``,
    a GPU may round float32 operands to 11 bits.
    """
    with OperationCall("linear", x=x, weight=weight, bias=bias, out=out) as call:
        split = x if isinstance(x, ShardedArray) else weight
        if not isinstance(split, ShardedArray):
            raise TypeError("x or weight must be a ShardedArray (see ops.shard)")
        x, weight, bias, tf32 = as_operand(x, "x"), as_operand(weight, "weight"), as_operand(bias), bool(tf32)
        check_floats(x=x, weight=weight, bias=bias)
        check_shapes(x.shape, weight.shape, None if bias is None else bias.shape)
        x_layout, weight_layout = (a._layout if isinstance(a, ShardedArray) else None for a in (x, weight))
        plan = plan_linear((x.shape[0], weight.shape[0]), x_layout, weight_layout, x.dtype.itemsize, call.me)
        y = sharded_output(out, plan.layout, split, x=x, weight=weight, bias=bias)
        arguments = f"{describe(x)}, weight={describe(weight)}, bias={describe(bias)}, tf32={tf32}"
        call.agree(arguments, y.local, x=x, weight=weight, bias=bias)

        if bias is not None:
            features = None if plan.strategy is Strategy.ROWS else plan.layout.parts
            bias = dense(rows_of(bias, call, features), call.device)
        _STRATEGIES[plan.strategy](call, plan, y.local, x, weight, bias, tf32)
        return y


def _by_rows(
    call: CollectiveCall, plan: LinearPlan, y: Array, x: Any, weight: Any, bias: Array, tf32: bool
) -> None:
    def consume(features: slice, rows: Array) -> None:
        if y.size:
            _MULTIPLY[call.device](
                y[:, features], x.local, rows, None if bias is None else bias[features], tf32
            )

    _consume_whole(call, plan, weight, consume)


def _by_features(
    call: CollectiveCall, plan: LinearPlan, y: Array, x: Any, weight: Any, bias: Array, tf32: bool
) -> None:
    weight = rows_of(weight, call, plan.layout.parts)

    def consume(place: slice, rows: Array) -> None:
        if y.size:
            _MULTIPLY[call.device](y[place], rows, weight, bias, tf32)

    _consume_whole(call, plan, x, consume)


def _split_k(
    call: CollectiveCall, plan: LinearPlan, y: Array, x: Any, weight: Any, bias: Array, tf32: bool
) -> None:
    x, weight = (rows_of(operand, call, plan.k_ranges, axis=1) for operand in (x, weight))
    all_to_all(
        call,
        plan.chunks,
        accumulator(y.dtype),
        produce=lambda rows, partial: _MULTIPLY[call.device](partial, x[rows], weight, None, tf32),
        consume=lambda rows, partials: _REDUCE_PARTIALS[call.device](y[rows], partials, bias),
    )


def _consume_whole(call: CollectiveCall, plan: LinearPlan, operand: Any, consume: ChunkCallback) -> None:
    if plan.chunks:
        all_gather(call, plan.chunks, operand.local, consume)
    else:
        consume(slice(None), operand.local if isinstance(operand, ShardedArray) else rows_of(operand, call))


_STRATEGIES = {Strategy.ROWS: _by_rows, Strategy.FEATURES: _by_features, Strategy.SPLIT_K: _split_k}

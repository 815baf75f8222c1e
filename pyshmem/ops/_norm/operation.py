"""Layer norm and RMS norm of a split array."""

import math
import numbers
from typing import Any, SupportsFloat

import numpy

from pyshmem._base.observers import operation
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Layout
from pyshmem.ops._local.arrays import Array, DType, accumulator, check_floats
from pyshmem.ops._local.scratch import dense, dense_output
from pyshmem.ops._norm import cpu, gpu
from pyshmem.ops._sharding.chunks import Chunk, all_to_all, nonempty, plan_all_to_all
from pyshmem.ops._sharding.operands import OperationCall, as_operand, describe, rows_of
from pyshmem.ops._sharding.sharded import ShardedArray, check_sharded, sharded_output

_MOMENT, _MOMENTS = numpy.dtype(numpy.float64), 3  # count, mean and variance
_COMPUTE_MOMENTS = {"cpu": cpu.compute_moments, "cuda": gpu.compute_moments}
_NORMALIZE = {"cpu": cpu.normalize, "cuda": gpu.normalize}


@operation
def layer_norm(
    x: ShardedArray,
    scale: Any = None,
    bias: Any = None,
    eps: SupportsFloat = 1e-5,
    *,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """Normalises the last axis: ``(x - mean) / sqrt(variance + eps) * scale + bias``. Collective.

    That axis may be the split one. ``scale`` and ``bias`` have its length, and are whole or sharded. The
    variance is the population's. The result is split as ``x`` is.
    """
    return _norm("layer_norm", x, scale, bias, eps, out, centered=True)


@operation
def rms_norm(
    x: ShardedArray,
    scale: Any = None,
    bias: Any = None,
    eps: SupportsFloat = 1e-5,
    *,
    out: ShardedArray | None = None,
) -> ShardedArray:
    """Normalises the last axis by its RMS: ``x / sqrt(mean(x * x) + eps) * scale + bias``. Collective.

    That axis may be the split one. ``scale`` and ``bias`` have its length, and are whole or sharded. The
    result is split as ``x`` is.
    """
    return _norm("rms_norm", x, scale, bias, eps, out, centered=False)


def _norm(
    name: str,
    x: ShardedArray,
    scale: Any,
    bias: Any,
    eps: SupportsFloat,
    out: ShardedArray | None,
    centered: bool,
) -> ShardedArray:
    with OperationCall(name, x=x, scale=scale, bias=bias, out=out) as call:
        check_sharded(x=x)
        scale, bias = as_operand(scale), as_operand(bias)
        check_floats(x=x, scale=scale, bias=bias)
        for role, operand in (("scale", scale), ("bias", bias)):
            if operand is not None and operand.shape != x.shape[-1:]:
                raise ValueError(
                    f"{role} has shape {operand.shape}, but x of shape {x.shape} needs {x.shape[-1:]}"
                )
        eps = _checked_eps(eps, x.dtype)
        y = sharded_output(out, x._layout, x, x=x, scale=scale, bias=bias)
        arguments = f"{x}, scale={describe(scale)}, bias={describe(bias)}, eps={eps}"
        call.agree(arguments, y.local, scale=scale, bias=bias)

        columns = x._layout.parts if x.axis == len(x.shape) - 1 else None
        scale, bias = (
            a if a is None else dense(rows_of(a, call, columns), call.device) for a in (scale, bias)
        )
        shape = math.prod(x.local.shape[:-1]), x.local.shape[-1]
        source = dense(x.local, call.device).reshape(shape)
        compute_moments, normalize = _COMPUTE_MOMENTS[call.device], _NORMALIZE[call.device]
        with dense_output(y.local) as result:
            target = result.reshape(shape)

            def finish(rows: slice, parts: Array | None) -> None:
                normalize(target[rows], source[rows], scale, bias, eps, centered, parts)

            if chunks := plan_norm(x._layout):
                all_to_all(
                    call,
                    chunks,
                    _MOMENT,
                    lambda rows, part: compute_moments(part, source[rows], centered),
                    finish,
                )
            elif target.size:
                finish(slice(None), None)
        return y


@plan_cache
def plan_norm(x: Layout) -> tuple[Chunk, ...]:
    """The PEs that share rows exchange their moments. The plan is empty if none do."""
    sharers = nonempty(x.parts)
    if x.axis < len(x.shape) - 1 or sum(sharers) < 2:
        return ()
    wanted = [(0, _MOMENTS if shares else 0) for shares in sharers]
    return plan_all_to_all(math.prod(x.shape[:-1]), _MOMENTS, _MOMENT.itemsize, sharers, wanted)


def _checked_eps(eps: object, dtype: DType) -> float:
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 < float(eps) < math.inf:
        raise ValueError(f"eps must be positive and finite, not {eps}")
    # An eps that rounded to zero in the arithmetic would turn a constant row into NaN.
    return max(float(eps), float(numpy.finfo(accumulator(dtype)).tiny))

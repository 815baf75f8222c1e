"""Attention over split queries, keys and values."""

import math
import numbers
from typing import Any, Literal, overload

import pyshmem as shmem
from pyshmem._job import agree, refusing
from pyshmem.ops import _attention_cpu, _attention_gpu
from pyshmem.ops._attention_plan import check_layouts, plan_attention
from pyshmem.ops._exchange import fetch
from pyshmem.ops._key_ranges import KeyRanges
from pyshmem.ops._local import accumulator, check_floats, namespace
from pyshmem.ops._sharded import ShardedArray, check_sharded, sharded_output


@overload
def attention(
    q: ShardedArray,
    k: ShardedArray,
    v: ShardedArray,
    key_ranges: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: Literal[False] = False,
    out: ShardedArray | None = None,
) -> ShardedArray: ...


@overload
def attention(
    q: ShardedArray,
    k: ShardedArray,
    v: ShardedArray,
    key_ranges: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: Literal[True],
    out: ShardedArray | None = None,
) -> tuple[ShardedArray, ShardedArray]: ...


def attention(
    q: ShardedArray,
    k: ShardedArray,
    v: ShardedArray,
    key_ranges: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: ShardedArray | None = None,
) -> ShardedArray | tuple[ShardedArray, ShardedArray]:
    """``softmax(scale * q @ k.T) @ v`` for each head. Collective.

    ``q``, ``k`` and ``v`` are ``[tokens, heads, width]``, all split by tokens or all by heads. ``k`` and
    ``v`` may have another token count than ``q`` and fewer heads, and ``v`` another width. The result keeps
    the bounds of ``q``.

    ``key_ranges`` (see `KeyRanges`) limits each query to two ranges of keys, and ``causal`` further limits
    query ``i`` to keys up to ``i + keys - queries``. A query with no keys gives zeros. ``scale`` defaults to
    ``1 / sqrt(width)``. With ``return_lse``, the ``[tokens, heads]`` log-sum-exp of the scores is returned
    too.
    """
    if isinstance(key_ranges, ShardedArray):
        key_ranges = key_ranges.gather()  # senders have to know what their peers need
    with refusing("attention"):
        check_sharded(q=q, k=k, v=v)
        check_floats(q=q, k=k, v=v)
        check_layouts(q._layout, k._layout, v._layout)
        if not q.device == k.device == v.device:
            raise ValueError(f"q, k and v are on different devices: {q.device}, {k.device} and {v.device}")
        if key_ranges is not None and not isinstance(key_ranges, KeyRanges):
            key_ranges = KeyRanges(key_ranges)
        causal, scale = bool(causal), _resolve_scale(scale, q.shape[2])
        plan = plan_attention(q._layout, k.shape, key_ranges, causal, shmem.my_pe())
        layout = q._layout._replace(shape=(*q.shape[:2], v.shape[2]))
        y = sharded_output(out, layout, q.local, q=q.local, k=k.local, v=v.local)
    agree(f"attention({q}, {k}, {v}, {key_ranges}, causal={causal}, scale={scale})")

    keys, values = fetch(k.local, k._layout, plan.needs), fetch(v.local, v._layout, plan.needs)
    lse = namespace(q.device).empty(q.local.shape[:2], accumulator(q.dtype))
    if y.local.size:
        attend = _attention_cpu.attend if q.device == "cpu" else _attention_gpu.attend
        attend(y.local, lse, q.local, keys, values, plan, scale)
    return (y, ShardedArray(lse, layout._replace(shape=q.shape[:2]))) if return_lse else y


def _resolve_scale(scale: object, width: int) -> float:
    if scale is None:
        return 1 / math.sqrt(width)
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a real number, not {scale!r}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)

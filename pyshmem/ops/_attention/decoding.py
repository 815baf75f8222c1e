"""A step of decoding on a PE that has all the keys. It needs no plan and no agreement.

Those would take the host longer than the kernel takes the GPU.
"""

import functools
import math
from typing import Any, NamedTuple

from pyshmem._base.raw_arrays import gpu_empty
from pyshmem._cuda.capture import capturing, graph_allocator
from pyshmem._runtime.job import current_job
from pyshmem.ops._attention import launch, mma
from pyshmem.ops._attention.arguments import Grouping, resolve_scoring
from pyshmem.ops._attention.key_ranges import KeyRanges
from pyshmem.ops._attention.launch import ALIGNMENT, DeviceMask, Gpu, Inputs, Strided
from pyshmem.ops._attention.plan import HEADS, TOKENS, WIDTH, checked_layouts
from pyshmem.ops._layout import Layout
from pyshmem.ops._local.arrays import KERNEL_TYPES, DType, dtype_name, namespace
from pyshmem.ops._sharding.sharded import ShardedArray, sharded_output


class _Step(NamedTuple):
    forward: mma.Forward
    layout: Layout  # of the result
    lse_bytes: int


def try_step(
    q: Any, k: Any, v: Any, key_ranges: Any, scale: Any, softcap: Any, out: Any
) -> ShardedArray | None:
    """Returns None for any other call, and for bad arguments, which the general way explains."""
    if not (_is_plain(q, q) and q._layout.n_pes == 1 and _is_plain(k, q) and _is_plain(v, q)):
        return None
    cuda, addresses = namespace("cuda").cuda, (q._local.data.ptr, k._local.data.ptr, v._local.data.ptr)
    gpu = launch.describe_gpu(ordinal := q._local.data.device_id)
    if (
        not gpu
        or ordinal != cuda.runtime.getDevice()
        or (addresses[0] | addresses[1] | addresses[2]) % ALIGNMENT
    ):
        return None
    try:
        step = _prepare(gpu, q._layout, k._layout, v._layout, q._local.dtype, scale, softcap)
    except (TypeError, ValueError):
        return None
    if not step or not (mask := _mask(key_ranges, k._layout.shape[TOKENS])):
        return None
    if out is not None and not (_is_plain(out, q) and out._local.data.ptr % ALIGNMENT == 0):
        return None
    current_job().runtime.check()

    def run() -> ShardedArray:
        y = (
            ShardedArray(gpu_empty(step.layout.shape, q._local.dtype), step.layout, q._team)
            if out is None
            else sharded_output(out, step.layout, q, q=q, k=k, v=v)
        )
        scratch = cuda.alloc(step.forward.scratch_bytes + step.lse_bytes)
        lse = scratch.ptr + step.forward.scratch_bytes
        step.forward.launch(y._local.data.ptr, lse, *addresses, scratch.ptr, mask)
        return y

    if not capturing():
        return run()
    with graph_allocator():
        return run()


def _is_plain(x: Any, q: Any) -> bool:
    """Whether it is a CuPy array in C order, with the team and the dtype of ``q``."""
    return bool(
        type(x) is ShardedArray
        and x._on_gpu
        and x._tensor is None
        and not x._layout.channels_last
        and x._team is q._team
        and x._local.dtype == q._local.dtype
    )


@functools.lru_cache(maxsize=64, typed=True)
def _prepare(
    gpu: Gpu, q: Layout, k: Layout, v: Layout, dtype: DType, scale: Any, softcap: Any
) -> _Step | None:
    *_, y = layouts = checked_layouts(q, k, v)
    if q.shape[TOKENS] != 1 or 0 in k.shape or dtype.itemsize != 2 or dtype_name(dtype) not in KERNEL_TYPES:
        return None
    a, b, c, result = (Strided.dense(*(1, *layout.shape)[-4:]) for layout in layouts)
    grouping, scoring = (
        Grouping(q.shape[HEADS] // k.shape[HEADS], 0),
        resolve_scoring(scale, softcap, q.shape[WIDTH]),
    )
    inputs, lse = Inputs(gpu, dtype_name(dtype), a, b, c, grouping, scoring), Strided.dense(*result.shape[:3])
    if not inputs.suit_tensor_cores():
        return None
    return _Step(mma.Forward(inputs, result, lse), y, 4 * math.prod(lse.shape))


def _mask(key_ranges: Any, keys: int) -> DeviceMask | None:
    """A lone query is the last, so a causal mask hides nothing from it."""
    if key_ranges is None:
        return DeviceMask((0, keys, 0, 0))
    if isinstance(key_ranges, KeyRanges) and key_ranges.array.size == 4:
        key_ranges = key_ranges.array.ravel().tolist()
    if not (type(key_ranges) in (list, tuple) and [*map(type, key_ranges)] == [int] * 4):
        return None
    a, m, b, n = key_ranges
    ends = a, a + m, b, b + n
    return DeviceMask(tuple([min(max(end, 0), keys) for end in ends])) if min(m, n) >= 0 else None

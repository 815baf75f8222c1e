"""One PE's attention on the GPU: launches the kernel of ``attention.cu``."""

from weakref import WeakKeyDictionary

import numpy

from pyshmem import _kernels
from pyshmem.ops._attention_plan import AttentionPlan
from pyshmem.ops._local import KERNEL_TYPES, Array, to_device

_THREADS, _TILE_QUERIES = 256, 64  # as in attention.cu

_uploaded: WeakKeyDictionary[AttentionPlan, tuple[Array, Array]] = WeakKeyDictionary()


def attend(y: Array, lse: Array, q: Array, k: Array, v: Array, plan: AttentionPlan, scale: float) -> None:
    """Fill ``y`` and ``lse``. Arithmetic is in ``lse``'s dtype."""
    if plan not in _uploaded:
        _uploaded[plan] = to_device(plan.spans, "cuda"), to_device(plan.key_heads, "cuda")
    (queries, heads, width), (_, key_heads, value_width) = q.shape, v.shape
    columns = 64 if value_width <= 64 else 128
    defines = (f"ELEMENT={KERNEL_TYPES[str(q.dtype)]}", f"VALUE_COLUMNS={columns}")
    grid = (-(-queries // _TILE_QUERIES) * heads, -(-value_width // columns))
    sizes = map(numpy.int64, (queries, len(k), heads, key_heads, width, value_width))
    arguments = (y, lse, q, k, v, *_uploaded[plan], *sizes, numpy.float64(scale))
    _kernels.load("attention.cu", "attention", defines)(grid, (_THREADS,), arguments)

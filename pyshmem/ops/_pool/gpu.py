"""One PE's pooling on the GPU: launches the kernels of ``pool.cu``."""

import math
from typing import Any

import numpy

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import Array, DType
from pyshmem.ops._window.geometry import Window
from pyshmem.ops._window.gpu import PACK_BYTES, THREADS, both_channels_last, describe, load


def pool(y: Array, x: Array, windows: tuple[Window, ...], kind: str) -> None:
    """Fill ``y`` with each window's "max", "mean" or "padded_mean". Only the last counts the padding."""
    aligned = (y.data.ptr | x.data.ptr) % PACK_BYTES == 0
    kernel, blocks, geometry = _plan(
        y.shape, x.shape, windows, kind, x.dtype, both_channels_last(y, x), aligned, y.data.device_id
    )
    kernel((blocks,), (THREADS,), (y, x, geometry))


@plan_cache
def _plan(
    y: Shape,
    x: Shape,
    windows: tuple[Window, ...],
    kind: str,
    dtype: DType,
    channels_last: bool,
    aligned: bool,
    device: int,
) -> tuple[Any, int, numpy.void]:
    packed = channels_last and aligned and x[1] * dtype.itemsize % PACK_BYTES == 0
    pack = PACK_BYTES // dtype.itemsize if packed else 1
    packs, height = math.prod(y) // pack, y[-2] if len(windows) > 1 else 1
    if math.prod(w.taps for w in windows) < THREADS:
        rows = 1 if height < 4 else 2 if packed else 4  # windows for each thread, tuned by measurement
        name, blocks = "pool_narrow", -(-(packs // height * -(-height // rows)) // THREADS)
    else:
        name, blocks, rows = "pool_wide", packs, 1
    kernel = load("ops/pool.cu", name, dtype, channels_last, f"KIND={kind}", f"PACK={pack}", f"ROWS={rows}")
    return kernel, blocks, describe(y, x, windows)

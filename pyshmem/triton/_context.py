"""The context that a kernel takes."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl

from pyshmem._base import file_cache
from pyshmem._cuda import link
from pyshmem._cuda.gpu import current_gpu
from pyshmem._runtime.job import Job, JobLocal, current_job

# The batch area is cut into pages, and those into parts. A slot is one or more parts of a page. The first
# page holds a spare word, and for each page a word with a lock for each part. The next two hold a record for
# each part. An odd number of pages is left, so tiles that lie a power of two apart spread over them all.
BATCH_ELEMENTS = 2048
PAGE_BYTES = 32 * BATCH_ELEMENTS
PART_BYTES = PAGE_BYTES // 32
LOCK_BYTES = 64
FIRST_SLOT = 3 * PAGE_BYTES

_variants: dict[str, link.Variant] = {}


class KernelCtx(NamedTuple):
    """Triton passes a tuple's numbers by value, and keeps a kernel apart for each value of its constants."""

    handle: tuple[int, ...]
    batch_area: int
    variant_key: Any
    autotuning: Any = tl.constexpr(False)  # whether the launch is one of those that triton.autotune times


class InterpreterCtx:
    """The interpreter makes host calls, which need no handle."""


def ctx() -> KernelCtx | InterpreterCtx:
    """The argument through which a kernel communicates. It stays valid until finalize.

    Collective if the job has not used the GPU yet, unless Triton is interpreting.
    """
    job = current_job()
    if triton.knobs.runtime.interpret:
        return InterpreterCtx()
    made, latest = _made.get(job), job.runtime.device_handle()
    if latest not in made:  # Calls check their operands more quickly if the handle knows the heap's size.
        made[latest] = ctx_of(link.Handle.current(), current_gpu().batch_area)
    return made[latest]


def ctx_of(handle: link.Handle, batch_area: int) -> KernelCtx:
    variant = link.Variant.of(handle)
    key = f"{variant.route}_{file_cache.digest((variant, _own_source()))}"
    _variants[key] = variant
    # As an address, the size keeps its type when the heap grows, so Triton does not compile again.
    return KernelCtx(
        tuple(handle._replace(mapped=handle.heap + handle.mapped)), batch_area, tl.constexpr(key)
    )


def variant_of(key: str) -> link.Variant:
    return _variants[key]


@functools.cache
def _own_source() -> list[bytes]:
    """Triton's cache does not look into builtins, which all our calls are."""
    files = [*Path(__file__).parent.glob("*.py"), Path(link.__file__)]
    return [file.read_bytes() for file in sorted(files)]


def _start(job: Job) -> dict[bytes, KernelCtx]:
    """Clears the batch area's locks and records."""
    gpu = current_gpu()
    import cupy

    with cupy.cuda.Device(gpu.ordinal):
        stream = cupy.cuda.Stream(non_blocking=True)  # Another may be running a kernel that waits.
        cupy.cuda.runtime.memsetAsync(gpu.batch_area, 0, FIRST_SLOT, stream.ptr)
        stream.synchronize()
    return {}


_made = JobLocal(_start)

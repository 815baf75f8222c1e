"""Questions about the job."""

import operator
from typing import Any, SupportsIndex, cast, overload

from pyshmem._base.entry import entry
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, on_gpu, require_array
from pyshmem._base.raw_arrays import gpu_array, host_array
from pyshmem._base.types import Device, HostArray, Transport
from pyshmem._runtime.job import current_job, running_job


def query_initialized() -> bool:
    """Whether a job is running: `init` has been called, and `finalize` has not followed it."""
    return running_job() is not None


def my_pe() -> int:
    """This PE's number, from 0."""
    return current_job().me


def n_pes() -> int:
    """How many PEs the job has."""
    return current_job().n


@entry
def transport(pe: SupportsIndex, *, device: Device = "cpu") -> Transport:
    """The name of the transport that carries calls to `pe`.

    With `device="cuda"`, it allows for GPUs that lack peer access, once the job has used them.
    """
    job = current_job()
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be 'cpu' or 'cuda'")
    return cast(Transport, job.transport(job.runtime.check_pe(pe), device))


def pe_accessible(pe: SupportsIndex) -> bool:
    """Whether calls can reach `pe`."""
    return 0 <= operator.index(pe) < n_pes()


@entry
def addr_accessible(addr: Any, pe: SupportsIndex) -> bool:
    """Whether `addr` is a view of a live symmetric array, and calls can reach `pe`."""
    try:
        current_job().runtime.locate(addr)
    except (TypeError, ValueError):
        return False
    return pe_accessible(pe)


@overload
def ptr(target: HostArray, pe: SupportsIndex) -> HostArray | None: ...
@overload
def ptr(target: Array, pe: SupportsIndex) -> Array | None: ...
@observed
def ptr(target: Array, pe: SupportsIndex) -> Array | None:
    """PE `pe`'s copy of a symmetric view, as an array; None where loads and stores do not reach it."""
    job = current_job()
    pe, target = job.runtime.check_pe(pe), require_array(target, "target")
    offset = job.runtime.locate(target)
    device = "cuda" if on_gpu(target) else "cpu"
    if pe != job.me and job.transport(pe, device) != "direct":
        return None
    if pe == job.me or not target.size:
        return target[...]

    reaches = [(extent - 1) * stride for extent, stride in zip(target.shape, target.strides, strict=True)]
    before, span = -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + target.itemsize
    # Owned by our own view, so that the address is not used again while either lives.
    address = job.heaps[device].memory.base_on(pe) + offset - before
    view = target, address, span, target.shape, target.dtype, before, target.strides
    return gpu_array(*view, target.device.id) if on_gpu(target) else host_array(*view)

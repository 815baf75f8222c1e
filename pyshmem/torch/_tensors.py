"""Symmetric tensors: every PE has one of the same shape at the same place in its heap.

The constructors are collective over the whole job, and follow PyTorch's: the default dtype and device are its
own. A tensor's memory is used again once every PE has dropped all its views of it.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

import torch

import pyshmem as shmem
from pyshmem._runtime.job import agree, checking_arguments, current_job
from pyshmem.torch._gpu_start import check_device, start_on
from pyshmem.torch._session import Session

Size = SupportsIndex | Sequence[SupportsIndex]
Device: TypeAlias = torch.device | str | int | None


def empty(
    *sizes: Size,
    size: Sequence[SupportsIndex] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A symmetric tensor whose elements are not set. Collective."""
    return _create("empty", _either(sizes, size), None, dtype, device, requires_grad)


def zeros(
    *sizes: Size,
    size: Sequence[SupportsIndex] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A symmetric tensor of zeros. Collective."""
    return _create("zeros", _either(sizes, size), 0.0, dtype, device, requires_grad)


def ones(
    *sizes: Size,
    size: Sequence[SupportsIndex] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A symmetric tensor of ones. Collective."""
    return _create("ones", _either(sizes, size), 1.0, dtype, device, requires_grad)


def full(
    size: Sequence[SupportsIndex],
    fill_value: complex | SupportsFloat,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A symmetric tensor of `fill_value`, which may differ between PEs. Collective."""
    return _create("full", (size,), fill_value, dtype, device, requires_grad)


def _either(sizes: tuple[Size, ...], size: Sequence[SupportsIndex] | None) -> tuple[Size, ...]:
    """With both, PyTorch refuses the result."""
    return sizes if size is None else (size, *sizes)


def _create(
    call: str,
    size: tuple[Size, ...],
    value: Any,
    dtype: torch.dtype | None,
    device: Device,
    requires_grad: bool,
) -> torch.Tensor:
    job, session, place = current_job(), Session.running(), _resolve(device)
    with session.allocating(place) if session else contextlib.nullcontext():
        with checking_arguments(call):
            # PyTorch reads the arguments, and so gives its own errors.
            element = (
                torch.empty((), dtype=dtype, device="cpu")
                if value is None
                else torch.full((), value, dtype=dtype, device="cpu")
            )
            like = torch.empty(*size, dtype=element.dtype, device="meta", requires_grad=requires_grad)
            if place.type == "cuda":
                check_device(place, start_on(job, place))
        description = f"{call}({tuple(like.shape)}, {like.dtype}, device={place.type!r})"
        agree(description)
        # An empty tensor has no address, so its array has an element to spare.
        memory = torch.from_dlpack(shmem.empty(max(like.nbytes, like.itemsize), "uint8", device=place.type))
        storage = memory.untyped_storage()
        storage._pyshmem_tensor = True  # Calls on it need no ordering with CuPy's stream.
        tensor = torch.empty(0, dtype=like.dtype, device=place).set_(storage, 0, like.shape, like.stride())
        if value is not None:
            tensor.copy_(element)
            if tensor.is_cuda:
                torch.cuda.current_stream(place).synchronize()
            agree(description)  # No put may arrive before its target has been filled.
    return tensor.requires_grad_(requires_grad)


def _resolve(device: Device) -> torch.device:
    place = torch.get_default_device() if device is None else torch.device(device)
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"a symmetric tensor is on the CPU or a CUDA GPU, not on {place}")
    return torch.device("cuda", torch.cuda.current_device()) if place == torch.device("cuda") else place

"""PyTorch's tensors as operands. Nothing here imports PyTorch: a program that has tensors has done that."""

import sys
from typing import Any

import numpy

from pyshmem._base.raw_arrays import gpu_array, host_array

NUMPY_DTYPES: dict[Any, numpy.dtype[Any]] = {}  # by each of PyTorch's dtypes that has been seen


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_behind(operand: Any) -> Any:
    """Returns the operand if it is a tensor, the tensor behind a sharded array, or else None."""
    return operand if is_tensor(operand) else getattr(operand, "_tensor", None)


def view_of(tensor: Any) -> Any:
    """Returns the tensor's memory as a NumPy or CuPy array. Raises unless that memory holds its values."""
    torch = sys.modules["torch"]
    _check_kind(torch, tensor)
    dtype = numpy_dtype(tensor.dtype)
    if tensor._is_zerotensor():  # Autograd's zeros have no memory until they are given some.
        if tensor._is_view():
            return view_of(torch.zeros_like(tensor))
        tensor.data = torch.zeros_like(tensor)
    try:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError as error:
        raise TypeError(f"the tensor has no memory of its own, as inside torch.func: {error}") from None
    shape, offset = tuple(tensor.shape), tensor.storage_offset() * dtype.itemsize
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    if 0 in shape:
        offset = 0
    elif offset + sum([(n - 1) * step for n, step in zip(shape, strides, strict=True)]) >= size:
        raise ValueError(f"the tensor of shape {shape} has lost its memory: its storage has {size} bytes")
    if not tensor.is_cuda:
        return host_array(storage, address, size, shape, dtype, offset, strides)
    reserve(tensor)
    return gpu_array(storage, address, size, shape, dtype, offset, strides, tensor.get_device())


def is_traced() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(sys.modules["torch"].jit.is_tracing() or (proxies and proxies.get_proxy_mode()))


def _check_kind(torch: Any, tensor: Any) -> None:
    if is_traced():
        raise RuntimeError(
            "a trace by torch.jit.trace or make_fx would leave this call out; torch.compile does not"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} is more than its memory: pass the plain tensor within it")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"the memory of a {kind} tensor is not its values: pass a dense one")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"a tensor must be on the CPU or a CUDA GPU, not on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("a tensor's memory must hold its values: call resolve_conj() or resolve_neg() first")


def numpy_dtype(dtype: Any) -> numpy.dtype[Any]:
    if dtype not in NUMPY_DTYPES:
        NUMPY_DTYPES[dtype] = _find_numpy_dtype(dtype)
    return NUMPY_DTYPES[dtype]


def _find_numpy_dtype(dtype: Any) -> numpy.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if hasattr(numpy, name):
        return numpy.dtype(name)
    import ml_dtypes  # Few programs need it, so none pays for it at start-up.

    if "float" not in name or not hasattr(ml_dtypes, name):
        raise TypeError(f"NumPy has no dtype like {dtype}: view the tensor as integers")
    found: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, name))
    return found


def reserve(tensor: Any) -> None:
    """Keeps PyTorch from giving the memory to another stream's work while the current one may be using it."""
    if tensor.is_cuda:
        tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.get_device()))


def check_unmoved(tensor: Any, address: int) -> None:
    """Raises if a tensor has moved from the address that pyshmem kept for repeated use."""
    if tensor.data_ptr() != address and tensor.numel():
        raise ValueError(
            f"the tensor of shape {tuple(tensor.shape)} has left the memory that pyshmem was given, "
            "as by resize_, share_memory_ or assignment to .data; pass it anew"
        )


def refuse_gradient(tensor: Any, role: str) -> None:
    torch = sys.modules["torch"]
    backward = tensor.requires_grad and torch.is_grad_enabled()
    if backward or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{role} requires gradients, which pyshmem.ops does not compute, so it would silently get none; "
            "make the call under torch.no_grad(), or pass its .detach()"
        )


def note_write(operand: Any) -> None:
    """Bumps a tensor's version, so that autograd refuses to use the values that it saved of it."""
    if (tensor := tensor_behind(operand)) is not None:
        sys.modules["torch"].autograd.graph.increment_version(tensor)

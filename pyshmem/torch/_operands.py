"""A call's tensors, in the form in which the core takes them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from pyshmem._base.tensors import is_traced

_R = TypeVar("_R")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
INTEGER_DTYPES = {*_INTEGERS.values(), torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64}
FLOAT_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CORE_DTYPES = {*INTEGER_DTYPES, *FLOAT_DTYPES, torch.complex64, torch.complex128}

_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active


class Operands:
    """Contiguous tensors that stand for a call's outputs and inputs, which are all on one device.

    Each shares the memory of the caller's tensor if it can. Otherwise it is a temporary, which `load` fills
    and `store` copies back.
    """

    __slots__ = ("_loads", "_stores", "inputs", "outputs")

    def __init__(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._loads: list[tuple[torch.Tensor, torch.Tensor]] = []  # each temporary, and what it stands for
        self.outputs = [self._take(tensor, device) for tensor in outputs]
        self._stores = self._loads.copy()
        for _, output in self._stores:
            if any(step == 0 and n > 1 for n, step in zip(output.shape, output.stride(), strict=True)):
                raise ValueError(
                    "elements of an output share memory, as after expand, so it cannot be written"
                )
        self.inputs = self.outputs if inputs is outputs else [self._take(t, device) for t in inputs]

    def around(self, collective: Callable[[], None]) -> Callable[[], None]:
        """Returns the collective together with the copies that it needs."""
        if not self._loads:
            return collective

        def with_copies() -> None:
            self.load()
            collective()
            self.store()

        return with_copies

    def load(self) -> None:
        for temporary, tensor in self._loads:
            copy(temporary, tensor)

    def store(self) -> None:
        for temporary, tensor in self._stores:
            copy(tensor, temporary)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Keeps PyTorch from using their memory again before the stream's work so far is done."""
        for tensor in {*self.outputs, *self.inputs, *(tensor for _, tensor in self._loads)}:
            tensor.record_stream(stream)

    def _take(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if type(tensor) is not torch.Tensor:
            tensor = _unwrap(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError("this call takes dense tensors, not sparse, nested or quantized ones")
        if tensor.device != device:
            raise ValueError(f"a call's tensors must be on one device, not on {device} and {tensor.device}")
        is_contiguous, is_zero = tensor.is_contiguous(), tensor._is_zerotensor()
        if not is_zero:  # Autograd's zeros have no memory.
            _check_memory(tensor, is_contiguous)
        # The core bumps a target's version, and other backends do not. This alias has a version of its own.
        tensor = tensor.data
        if is_contiguous and not (is_zero or tensor.is_conj() or tensor.is_neg()):
            return tensor
        temporary = tensor.new_empty(tensor.shape)
        self._loads.append((temporary, tensor))
        return temporary


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `Operands` would take a real tensor as it is, and nothing is tracing the program."""
    return (
        type(tensor) is torch.Tensor
        and not (_is_tracing() or _dispatch_modes() or _is_transformed())
        and tensor.layout is torch.strided
        and not (
            tensor.is_nested
            or tensor.is_neg()
            or tensor.is_conj()
            or tensor.is_quantized
            or tensor._is_zerotensor()
        )
        and tensor.is_contiguous()
        and tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= tensor.untyped_storage().nbytes()
    )


def is_abstract(tensor: torch.Tensor) -> bool:
    """Whether it has a shape but no values. As on other backends, a call on such a tensor does nothing."""
    if (_is_tracing() or _dispatch_modes()) and is_traced():
        raise RuntimeError(
            "a trace by torch.jit.trace or make_fx would leave this call out; torch.compile does not"
        )
    return tensor.is_meta or (type(tensor) is not torch.Tensor and isinstance(tensor, FakeTensor))


def outside_transforms(function: Callable[..., _R], *arguments: Any) -> _R:
    """Calls `function` on the tensors that torch.func has wrapped, which are in lists among `arguments`."""
    with temporarily_clear_interpreter_stack():
        # One list that is passed twice stays one, which marks a call as in place.
        plain = {id(each): list(map(_untracked, each)) for each in arguments if isinstance(each, list)}
        return function(*(plain.get(id(each), each) for each in arguments))


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # The caller may have been in this mode, and only it can write such tensors.
        target.copy_(source)


def movable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or its bits as integers if the core does not know its dtype."""
    return tensor if tensor.dtype in _CORE_DTYPES else tensor.view(_INTEGERS[tensor.itemsize])


def _check_memory(tensor: torch.Tensor, is_contiguous: bool) -> None:
    try:
        size = tensor.untyped_storage().nbytes()
    except RuntimeError:
        raise TypeError("the tensor has no memory of its own, as inside torch.vmap") from None
    if is_contiguous:
        span = tensor.numel()
    else:
        span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + span) * tensor.itemsize > size and tensor.numel():
        raise ValueError(
            f"the tensor of shape {tuple(tensor.shape)} has lost its memory: its storage has {size} bytes"
        )


def _untracked(value: Any) -> Any:
    while isinstance(value, torch.Tensor) and _functorch.is_gradtrackingtensor(value):
        value = _functorch.get_unwrapped(value)
    return value


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} is more than its memory: pass the plain tensor within it")
    return tensor

"""Which CUDA stream a call belongs to.

All of pyshmem works on CuPy's current stream. Where PyTorch has another, a call runs on one of the two, which
is CuPy's current one for as long as the call uses CuPy. It follows the other's earlier work, and the other's
later work follows it.

The default stream is both libraries', so a call on another stream is ordered with it too. There are two
exceptions. CuPy does not use private tensors, so calls on those let PyTorch's streams overlap. And a CuPy
program may be using one of its two streams to end the other's wait.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pyshmem import _core
from pyshmem._base.operands import runs_on_gpu
from pyshmem._base.tensors import is_tensor, tensor_behind

_CUPY, _TORCH = 1, 2  # in a set of libraries, as in stream_scope.h
RELAXED_CAPTURE = 2  # from cuda.h
_MAX_AXES = 64

_waits: dict[int, Any] = {}  # by stream, an event that follows its latest wait for a value or a semaphore


def stream_pointer(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("ptr", "cuda_stream"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"stream must be a CuPy or PyTorch stream, not {type(stream).__name__}")


class ForeignStream:
    """Any library's stream, or its address, in the forms that CuPy and the core take."""

    def __init__(self, pointer: int, owner: object = None) -> None:
        self.ptr, self._owner = pointer, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def join(ordinal: int, touched: int | tuple[Any, Any]) -> Callable[[], None] | None:
    """Begins a call in a program that has imported PyTorch, and returns what ends it. The core calls this.

    `ordinal` is negative until the job has a GPU. `touched` is the set of libraries whose memory the call
    touches on the GPU, or else its arguments and keywords.
    """
    if not _torch_in_use():
        return None
    torch = sys.modules["torch"]
    if ordinal < 0:
        ordinal = torch.cuda.current_device()
    torch_stream = torch._C._cuda_getCurrentRawStream(ordinal)  # The public way builds an object.
    get_cupy_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    if not torch_stream and not (get_cupy_stream and get_cupy_stream(ordinal).ptr):
        return None
    libraries = touched if isinstance(touched, int) else _libraries_among(*touched)
    if not libraries:
        return None
    from cupy import cuda

    if not (torch_stream or libraries & _TORCH) and any(
        map(_is_waiting, (0, cuda.get_current_stream(ordinal).ptr))
    ):
        return None
    with contextlib.ExitStack() as scope:
        scope.enter_context(cuda.Device(ordinal))
        _choose(scope, cuda, _as_cupy_stream(torch_stream), cuda.get_current_stream(), libraries)
        return scope.pop_all().close


@contextlib.contextmanager
def only_stream(stream: Any) -> Iterator[None]:
    """Makes a CuPy stream both libraries' current one, so that calls on it are ordered with no other."""
    with contextlib.ExitStack() as scope:
        scope.enter_context(stream)
        if _torch_in_use():
            cuda = sys.modules["torch.cuda"]
            scope.enter_context(cuda.stream(cuda.ExternalStream(stream.ptr, stream.device_id)))
        yield


def note_wait(pointer: int) -> None:
    """Records that a wait has just been enqueued on the stream at `pointer`."""
    if not _torch_in_use():
        return
    from cupy import cuda

    if not (pointer and _as_cupy_stream(pointer).is_capturing()):
        _waits[pointer] = _as_cupy_stream(pointer).record(cuda.Event(disable_timing=True))


def _is_waiting(pointer: int) -> bool:
    if (event := _waits.get(pointer)) is not None and event.done:
        _waits.pop(pointer, None)
    return pointer in _waits


def _torch_in_use() -> bool:
    # Another thread may still be importing torch.cuda.
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def _libraries_among(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    operands = [*arguments, *keywords.values()]
    if isinstance(bindings := keywords.get("bindings"), dict | list | tuple):
        operands += bindings.values() if isinstance(bindings, dict) else bindings
    # Index arrays come in a tuple, with at most one for each axis.
    operands += [item for obj in operands if type(obj) is tuple and len(obj) <= _MAX_AXES for item in obj]
    if any(getattr(tensor_behind(obj), "is_cuda", False) for obj in operands):
        return _CUPY | _TORCH
    return _CUPY * any(map(_is_on_gpu, operands))


def _is_on_gpu(obj: Any) -> bool:
    return getattr(obj, "_on_gpu", False) is True or (not is_tensor(obj) and runs_on_gpu(obj, None))


def _choose(
    scope: contextlib.ExitStack, cuda: Any, torch_stream: Any, cupy_stream: Any, libraries: int
) -> None:
    captured = [stream for stream in (torch_stream, cupy_stream) if stream.ptr and stream.is_capturing()]
    chosen = captured[0] if captured else torch_stream if torch_stream.ptr else cupy_stream
    other = cupy_stream if chosen is torch_stream else torch_stream
    if captured:
        # PyTorch's captures forbid all allocation, though what pyshmem allocates outlives the graph.
        scope.callback(_core.exchange_capture_mode, _core.exchange_capture_mode(RELAXED_CAPTURE))
    if chosen.ptr != cupy_stream.ptr:
        scope.enter_context(chosen)
    unused = other is cupy_stream and not cupy_stream.ptr and not libraries & _CUPY
    # A graph runs later, so it has no order with work outside it.
    if other.ptr != chosen.ptr and not unused and len(captured) != 1:
        behind, ahead = (other, other) if other.ptr else _default_stream_proxies(cuda.runtime.getDevice())
        _order_after(cuda, chosen, behind)
        scope.callback(_order_after, cuda, ahead, chosen)


def _order_after(cuda: Any, later: Any, earlier: Any) -> None:
    later.wait_event(earlier.record(cuda.Event(disable_timing=True)))


@functools.cache
def _default_stream_proxies(ordinal: int) -> tuple[Any, Any]:
    """Returns two blocking streams: the first follows the default stream, which follows the second.

    If the default stream itself waited for each call, calls on any two streams would wait for each other
    through it, and PEs that made them in different orders would hang.
    """
    import cupy

    return cupy.cuda.Stream(), cupy.cuda.Stream()


@functools.lru_cache(maxsize=256)
def _as_cupy_stream(pointer: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(ForeignStream(pointer))

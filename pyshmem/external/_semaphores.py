"""Vulkan's semaphores on CUDA streams."""

import functools
import weakref
from typing import Any, Literal, Self, SupportsIndex

from pyshmem._base.entry import entry
from pyshmem._base.streams import note_wait, stream_pointer
from pyshmem.external._imports import Imports, check_origin, integer, release_unused

Kind = Literal["binary", "timeline"]


class _SemaphoreRef:
    """The driver keeps a semaphore for as long as this lives."""

    def __init__(self, imports: Imports, key: int) -> None:
        self.imports, self.key = weakref.ref(imports), key
        imports.hold(self, functools.partial(imports.runtime.destroy_semaphore, key))


class Semaphore:
    """The result of `import_semaphore`. It stays open until `close` or finalize.

    `wait` and `signal` return at once, and a CUDA graph can capture them. `value` is a timeline's, and None
    for a binary semaphore. `stream` is the current one by default.
    """

    _on_gpu = True

    def __init__(self, reference: _SemaphoreRef, kind: Kind) -> None:
        self._kind = kind
        self._reference: _SemaphoreRef | None = reference

    @entry
    def wait(self, value: SupportsIndex | None = None, *, stream: Any = None) -> None:
        """Holds the stream's later work back. If that outlasts the job's timeout, the job fails."""
        imports, reference, value = self._check(value)
        if imports.runtime.wait_semaphore(reference.key, value, _pointer(stream)):
            imports.captured.add(reference)
        note_wait(_pointer(stream))

    @entry
    def signal(self, value: SupportsIndex | None = None, *, stream: Any = None) -> None:
        """Signals once the stream's earlier work is done. A timeline's values must increase."""
        imports, reference, value = self._check(value)
        if imports.runtime.signal_semaphore(reference.key, value, _pointer(stream)):
            imports.captured.add(reference)

    def close(self) -> None:
        """Refuses further calls. Those already enqueued or captured still take effect."""
        self._reference = None
        release_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, value: SupportsIndex | None) -> tuple[Imports, _SemaphoreRef, int]:
        """Raises what `wait` and `signal` would for this value, and enqueues nothing."""
        reference = self._reference
        if reference is None or (imports := reference.imports()) is None:
            raise ValueError("the semaphore is closed")
        if self._kind == "binary" and value is not None:
            raise ValueError(f"a binary semaphore takes no value, but was given {value!r}")
        if self._kind == "timeline" and value is None:
            raise ValueError("a timeline semaphore needs a value")
        imports.runtime.check()
        return imports, reference, 0 if value is None else integer("value", value, 0, 2**64 - 1)


def _pointer(stream: Any) -> int:
    if stream is not None:
        return stream_pointer(stream)
    import cupy

    return int(cupy.cuda.get_current_stream().ptr)


def import_semaphore(fd: SupportsIndex, kind: Kind, *, uuid: bytes | None = None) -> Semaphore:
    """The `VkSemaphore` behind an opaque descriptor, which stays the caller's to close.

    `uuid`, if given, is that of the Vulkan device, which must be this PE's GPU.
    """
    if kind not in ("binary", "timeline"):
        raise ValueError(f"kind is {kind!r}; it must be 'binary' or 'timeline'")
    fd = check_origin(fd, uuid)
    imports = Imports.current()
    imports.release_unused()
    return Semaphore(_SemaphoreRef(imports, imports.runtime.import_semaphore(fd, kind == "timeline")), kind)

"""C entry points to the device header, which Triton and Numba link into their kernels.

Each is an instance of a template in kernels/link/. It is compiled when a kernel first needs it, and kept on
disk under a name that covers all that went into it. That needs NVRTC, but no GPU.
"""

import functools
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy

from pyshmem._base import jit
from pyshmem._base.atomics import AtomicForm
from pyshmem._base.file_cache import cached_file, digest
from pyshmem._cuda.gpu import device_ctx

Form = Literal["ptx", "ltoir"]
Route = Literal["direct", "mixed", "queued"]

HANDLE_WORDS = 9
# The oldest that NVRTC 13 knows. The header is the same for all, and the kernel's compiler finishes the job.
_ARCH = "compute_75"
_NUMBERS = {"i1": "signed char", "i2": "short", "i4": "int", "i8": "i64", "f4": "float", "f8": "double"}


class Handle(NamedTuple):
    """A `DeviceHandle`, by its words."""

    state: int
    rings: int
    peer_offsets: int
    heap: int
    stride: int
    mapped: int
    me_and_pes: int
    fence_scope_and_needs_flush: int
    ring_mask: int

    @staticmethod
    def current() -> "Handle":
        """Collective if the job has not used the GPU yet."""
        *words, last = device_ctx()["words"].tolist()
        return Handle._make([*words, last & 0xFFFFFFFF])  # The rest is padding.

    @property
    def route(self) -> Route:
        return "direct" if not self.rings else "mixed" if self.peer_offsets else "queued"

    @property
    def needs_flush(self) -> bool:
        return self.fence_scope_and_needs_flush >> 32 != 0


class Variant(NamedTuple):
    """All that a kernel's entry points depend on. It belongs in the key of a cached kernel."""

    route: Route
    flushes: bool
    options: tuple[str, ...]  # NVRTC's, which carry a hash of the headers

    @staticmethod
    def of(handle: Handle) -> "Variant":
        options = *jit.kernel_options(), "-DPYSHMEM_LINKED", f"-I{Path(__file__).parents[1] / 'kernels'}"
        return Variant(handle.route, handle.needs_flush, options)

    @property
    def paths(self) -> str:
        """The arguments of `context` in calls.cuh."""
        return f"Route::{self.route.title()}, {int(self.flushes)}"

    @property
    def checking(self) -> bool:
        return "-DPYSHMEM_CHECK" in self.options


class Entry(NamedTuple):
    """A function of the handle's words and `arity` more, which returns a word."""

    variant: Variant
    instance: str  # such as put<Block, Unit<4>>
    arity: int

    @property
    def symbol(self) -> str:
        return f"pyshmem_{self.instance.partition('<')[0]}_{digest(self._identity())}"

    def code(self, form: Form) -> bytes:
        return _code(self, form)

    def _identity(self) -> tuple[object, ...]:
        return self.variant.paths, self.variant.options, self.instance, self.arity

    def source(self, form: Form) -> str:
        """As PTX, the function's body is meant to be inlined, so its words are in the caller's registers."""
        words = [f"word{i}" for i in range(HANDLE_WORDS + self.arity)]
        context = f"context<{self.variant.paths}>({{{', '.join(words[:HANDLE_WORDS])}}})"
        call = f"{self.instance}({', '.join([context, *words[HANDLE_WORDS:]])})"
        declared = [f"u64 {word}" for word in words]
        if form == "ltoir":
            function = f"u64 {self.symbol}({', '.join(declared)}) {{ return {call}; }}"
        else:
            reads = "".join(f'u64 {word}; asm("mov.b64 %0, {word};" : "=l"({word}));' for word in words)
            function = f'void {self.symbol}() {{ {reads} asm("mov.b64 result, %0;" : : "l"({call})); }}'
        return f"""#include "link/batches.cuh"
#include "link/tiles.cuh"
namespace pyshmem::link {{
static_assert(sizeof(HandleWords) == {8 * HANDLE_WORDS});
extern "C" __device__ {function}
}}"""


def unit(itemsize: int) -> str:
    """The C++ type that moves elements of this size."""
    return f"Unit<{itemsize}>"


def number(dtype: numpy.dtype[Any]) -> str:
    return unit(dtype.itemsize) if dtype.kind == "u" else _NUMBERS[f"{dtype.kind}{dtype.itemsize}"]


def word(dtype: numpy.dtype[Any] | None, shown: object, *, bitwise: bool = False) -> str:
    """The C++ type of an atomic's or a wait's word. `shown` names the dtype in an error."""
    if dtype is None or dtype.itemsize not in (4, 8) or dtype.kind not in ("iu" if bitwise else "iuf"):
        raise TypeError(f"it takes 32- and 64-bit integers{'' if bitwise else ' and floats'}, not {shown}")
    return number(dtype)


def atomic_arguments(form: AtomicForm, dtype: numpy.dtype[Any] | None, shown: object) -> str:
    return f"Atomic::{form.op.name}, {int(form.fetching)}, {word(dtype, shown, bitwise=form.op.is_bitwise)}"


@functools.cache
def _code(entry: Entry, form: Form) -> bytes:
    from cuda.bindings import nvrtc

    flags = [f"-arch={_ARCH}", "-rdc=true", *entry.variant.options]
    if form == "ltoir":  # Unless it is optimised now, that is done again for each new kernel.
        flags += ["-dlto", "-gen-opt-lto"]
    name = f"{digest((nvrtc.nvrtcVersion()[1:], entry.source(form), flags))}.{form}"
    return cached_file(name, functools.partial(_compile, entry, flags, form)).read_bytes()


def _compile(entry: Entry, flags: list[str], form: Form) -> bytes:
    from cuda.bindings import nvrtc

    def output(kind: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return bytes(buffer)

    _, program = nvrtc.nvrtcCreateProgram(entry.source(form).encode(), b"entry.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            raise RuntimeError(f"{entry.instance} does not compile:\n{output('ProgramLog').decode()}")
        return output("LTOIR") if form == "ltoir" else output("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)

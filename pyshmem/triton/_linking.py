"""Links entry points of the device header into a Triton kernel, with no compiler but NVRTC.

Triton links LLVM modules. So an entry point's PTX becomes the inline assembly of a function in one, and the
header's slow paths, which are out of line, become its module-level assembly.
"""

import collections
import contextvars
import functools
import re
from typing import Any, NamedTuple

import triton.language as tl

from pyshmem._base import file_cache
from pyshmem._cuda import link
from pyshmem.triton._context import KernelCtx, variant_of
from pyshmem.triton._program import Tensor, constant

# These follow NVRTC's layout. A function is its declaration or its definition.
_FUNCTION = re.compile(r"^\.func\s+(?:\(.*?\)\s*)?([\w$]+)[^{;]*(?:;|\{.*?^\})", re.M | re.S)
_CONSTANT = re.compile(r"^\.(?:global|const) (?:\.align \d+ )?\.\w+ ([\w$]+).*", re.M)
_NAME = re.compile(r"[\w$]+")

# Only that decorator refuses what would hang, such as warp specialization.
in_our_jit = contextvars.ContextVar("in_our_jit", default=False)
_instances: dict[str, str] = {}  # by entry point
_defined: dict[str, set[str]] = {}  # by entry point, the slow paths that it calls


class _Ptx(NamedTuple):
    body: str  # the entry point's
    functions: list[tuple[str, str]]  # the others' names and text
    constants: list[str]


class Entries:
    """Generates calls of the entry points, with a kernel's context."""

    def __init__(self, ctx: Any, semantic: Any) -> None:
        if not isinstance(ctx, tl.tuple) or tuple(ctx.type.fields or ()) != KernelCtx._fields:
            raise TypeError("the first argument must be the kernel's context, from pyshmem.triton.ctx()")
        if not in_our_jit.get():
            raise TypeError("a kernel that communicates needs pyshmem.triton.jit in place of triton.jit")
        self._semantic, self._options = semantic, semantic.builder.options
        if self._options.backend_name != "cuda" or self._options.num_ctas != 1:
            raise ValueError("a kernel that communicates needs an NVIDIA GPU, and num_ctas=1")
        self.variant = variant_of(constant(ctx.variant_key))
        given = link.Handle._make(map(self.word, ctx.handle))
        self.handle = given._replace(mapped=semantic.sub(given.mapped, given.heap, False))

    def word(self, given: Tensor) -> Tensor:
        """A pointer's address, or a number's bits, as an int64."""
        tensor = self._semantic.to_tensor(constant(given))
        if tensor.dtype.is_floating():
            tensor = self._semantic.bitcast(
                tensor, tl.core.get_int_dtype(tensor.dtype.primitive_bitwidth, False)
            )
        return self._semantic.cast(tensor, tl.int64)

    def has_called(self, instance: str) -> bool:
        """Whether the kernel's code so far has an entry point whose instance begins so."""
        return any(_instances.get(symbol, "").startswith(instance) for symbol, _ in self._options.extern_libs)

    def call(self, instance: str, *arguments: Tensor) -> Tensor:
        """Every thread makes the call, on scalars."""
        entry = link.Entry(self.variant, instance, len(arguments))
        _add_library(self._options, entry)
        words: list[Tensor] = [*self.handle, *map(self.word, arguments)]
        overloads = {tuple(word.dtype for word in words): (entry.symbol, tl.int64)}
        return tl.core.extern_elementwise("", "", words, overloads, is_pure=False, _semantic=self._semantic)


@tl.core.builtin  # type: ignore[untyped-decorator]
def call_entry(ctx: Any, instance: Any, *arguments: Tensor, _semantic: Any = None) -> Tensor:
    """`Entries.call`, for functions in Triton's language."""
    return Entries(ctx, _semantic).call(constant(instance), *arguments)


def _add_library(options: Any, entry: link.Entry) -> None:
    """Which entry points a kernel needs is known only now, after its options were fixed."""
    libraries = dict(options.extern_libs)
    if entry.symbol in libraries:
        return
    ptx, _instances[entry.symbol] = _parse(entry), entry.instance
    _defined[entry.symbol] = {name for name, _ in ptx.functions}
    shared = {name for symbol in libraries for name in _defined.get(symbol, ())}
    outside = "\n".join([*ptx.constants, *(text for name, text in ptx.functions if name not in shared)])
    module = _module(entry, ptx.body, outside)
    path = file_cache.cached_file(f"{file_cache.digest(module)}.ll", functools.partial(str.encode, module))
    object.__setattr__(options, "extern_libs", (*libraries.items(), (entry.symbol, str(path))))


@functools.cache
def _parse(entry: link.Entry) -> _Ptx:
    text = re.sub(r"//.*|^\.(weak|visible) ", "", entry.code("ptx").decode(), flags=re.M)
    # Each entry point numbers its constants from the start, so their names need a prefix.
    uses = collections.Counter(_NAME.findall(text))
    used = {found[1] for found in _CONSTANT.finditer(text) if uses[found[1]] > 1}
    text = _NAME.sub(lambda name: entry.symbol + name[0] if name[0] in used else name[0], text)
    functions = [(found[1], found[0]) for found in _FUNCTION.finditer(text)]
    own = dict(functions)[entry.symbol]
    return _Ptx(
        own[own.index("{") :],
        [function for function in functions if function[0] != entry.symbol],
        [found[0] for found in _CONSTANT.finditer(text) if found[1].startswith(entry.symbol)],
    )


def _quoted(ptx: str) -> str:
    """Triton puts a `.loc` before each line of inline assembly, so no statement may span two."""
    return '"' + " ".join(ptx.split()).replace("; ", r";\0A").replace('"', r"\22") + '"'


def _module(entry: link.Entry, body: str, outside: str) -> str:
    numbers = range(link.HANDLE_WORDS + entry.arity)
    words = ", ".join(f"i64 %word{i}" for i in numbers)
    # The body's own registers hide the kernel's, so the operands are copied first.
    reads = "".join(f".reg .b64 word{i}; mov.b64 word{i}, ${i + 1};\n" for i in numbers)
    body = re.sub(r"\bret;", "bra returned;", body).replace("$", "$$")
    inline = _quoted(f"{{ .reg .b64 result;\n{reads}{body}\nreturned: mov.b64 $0, result; }}")
    call = f'call i64 asm sideeffect {inline}, "=l,{"l," * len(numbers)}~{{memory}}"({words})'
    return f"""target triple = "nvptx64-nvidia-cuda"
module asm {_quoted(outside)}

define i64 @{entry.symbol}({words}) alwaysinline convergent {{
  %result = {call} convergent
  ret i64 %result
}}
"""

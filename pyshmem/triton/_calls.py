"""The calls that a kernel can make."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pyshmem import _core
from pyshmem._base.atomics import ATOMICS, AtomicOp
from pyshmem._cuda import link
from pyshmem.triton._compiled import CompiledProgram
from pyshmem.triton._interpreted import InterpretedProgram
from pyshmem.triton._program import Program, Tensor, constant, element_type, word_dtype

_P = ParamSpec("_P")
_R = TypeVar("_R")

_EFFECTS = {
    AtomicOp.Fetch: "reads {}",
    AtomicOp.Swap: "stores `value` in {}",
    AtomicOp.CompareSwap: "stores `value` in {}, if it equals `cond`",
    AtomicOp.Add: "adds `value` to {}",
    AtomicOp.And: "clears the bits that `value` lacks in {}",
    AtomicOp.Or: "sets the bits of `value` in {}",
    AtomicOp.Xor: "flips the bits of `value` in {}",
    AtomicOp.Min: "stores `value` in {}, if it is less",
    AtomicOp.Max: "stores `value` in {}, if it is greater",
}


def _builtin(function: Callable[Concatenate[Program, _P], _R]) -> Callable[Concatenate[Any, _P], _R]:
    """Makes a function of a Program into a call that takes the kernel's context."""

    def call(ctx: Any, *args: Any, _semantic: Any = None, _generator: Any = None, **keywords: Any) -> _R:
        program = CompiledProgram(ctx, _semantic, _generator) if _semantic else InterpretedProgram(ctx)
        return function(program, *args, **keywords)

    # Triton's compiler passes these two to a builtin whose signature has them.
    signature = inspect.signature(function)
    hidden = [inspect.signature(call).parameters[name] for name in ("_semantic", "_generator")]
    vars(functools.update_wrapper(call, function)).update(
        __signature__=signature.replace(parameters=[*signature.parameters.values(), *hidden]),
        __triton_builtin__=True,
    )
    return call  # type: ignore[return-value]


@_builtin
def my_pe(ctx: Program) -> Tensor:
    """This PE's number, from 0."""
    return ctx.my_pe()


@_builtin
def n_pes(ctx: Program) -> Tensor:
    """How many PEs the job has."""
    return ctx.n_pes()


@_builtin
def ok(ctx: Program) -> Tensor:
    """Whether the job is still healthy. It reads host memory, so keep it out of inner loops."""
    return ctx.order("ok")


@_builtin
def store(ctx: Program, pointer: Tensor, value: Tensor, pe: Tensor, mask: Tensor = None) -> None:
    """Stores a block of values in PE `pe`'s copy of symmetric memory. They have arrived after `quiet`."""
    ctx.store(ctx.elements(pointer, pe, mask, value))


@_builtin
def load(ctx: Program, pointer: Tensor, pe: Tensor, mask: Tensor = None, other: Tensor = None) -> Tensor:
    """Loads a block from PE `pe`'s copy of symmetric memory. Masked elements give `other`, or else 0."""
    loaded = ctx.load(ctx.elements(pointer, pe, mask, 0 if constant(other) is None else other))
    return ctx.semantic.cast(loaded, element_type(pointer))


def _atomic(name: str) -> Callable[..., Tensor]:
    form = ATOMICS[name]

    def apply(
        ctx: Program, pointer: Tensor, cond: Tensor, value: Tensor, pe: Tensor, mask: Tensor = None
    ) -> Tensor:
        elements = ctx.elements(pointer, pe, mask, value, cond)
        link.atomic_arguments(form, word_dtype(elements.pointer), element_type(pointer))
        return ctx.atomic(name, form, elements)

    def with_value(ctx: Program, pointer: Tensor, value: Tensor, pe: Tensor, mask: Tensor = None) -> Tensor:
        return apply(ctx, pointer, 0, value, pe, mask)

    def alone(ctx: Program, pointer: Tensor, pe: Tensor, mask: Tensor = None) -> Tensor:
        return apply(ctx, pointer, 0, int(form.increments), pe, mask)

    function: Any = (alone, with_value, apply)[len(form.operands)]
    function.__name__ = function.__qualname__ = name
    effect = "adds 1 to {}" if form.increments else _EFFECTS[form.op]
    words = effect.format("each of PE `pe`'s words at a block of pointers")
    result = "Returns the old values, and 0 where masked." if form.fetching else "It is complete after quiet."
    function.__doc__ = f"Atomically {words}. {result}"
    return _builtin(function)


atomic_fetch, atomic_compare_swap = _atomic("atomic_fetch"), _atomic("atomic_compare_swap")
atomic_set, atomic_swap = _atomic("atomic_set"), _atomic("atomic_swap")
atomic_inc, atomic_fetch_inc = _atomic("atomic_inc"), _atomic("atomic_fetch_inc")
atomic_add, atomic_fetch_add = _atomic("atomic_add"), _atomic("atomic_fetch_add")
atomic_and, atomic_fetch_and = _atomic("atomic_and"), _atomic("atomic_fetch_and")
atomic_or, atomic_fetch_or = _atomic("atomic_or"), _atomic("atomic_fetch_or")
atomic_xor, atomic_fetch_xor = _atomic("atomic_xor"), _atomic("atomic_fetch_xor")
atomic_min, atomic_fetch_min = _atomic("atomic_min"), _atomic("atomic_fetch_min")
atomic_max, atomic_fetch_max = _atomic("atomic_max"), _atomic("atomic_fetch_max")


def _transfer(name: str, doc: str) -> Callable[..., None]:
    def plain(ctx: Program, target: Tensor, source: Tensor, count: Tensor, pe: Tensor) -> None:
        ctx.transfer(name, *ctx.operands(target, source, count), ctx.integer(pe, "pe"))

    def signalled(
        ctx: Program,
        target: Tensor,
        source: Tensor,
        count: Tensor,
        signal: Tensor,
        value: Tensor,
        sigop: Any,
        pe: Tensor,
    ) -> None:
        then = ctx.signal_of(signal, value, sigop)
        ctx.transfer(name, *ctx.operands(target, source, count), ctx.integer(pe, "pe"), then)

    function: Any = signalled if "signal" in name else plain
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return _builtin(function)


put = _transfer("put", "Copies `count` elements to PE `pe`'s `target`. Both operands are symmetric.")
put_nbi = _transfer(
    "put_nbi", "Starts a copy of `count` elements to PE `pe`. Change the source only after quiet."
)
get = _transfer("get", "Copies `count` elements from PE `pe`'s `source`. Both operands are symmetric.")
get_nbi = _transfer(
    "get_nbi", "Starts a copy of `count` elements from PE `pe`. They have arrived after quiet."
)
put_signal = _transfer("put_signal", "Copies `count` elements to PE `pe`, and then updates its `signal`.")
put_signal_nbi = _transfer(
    "put_signal_nbi",
    "Starts a copy to PE `pe`, whose `signal` follows the data. Change the source only after quiet.",
)


@_builtin
def signal(ctx: Program, signal: Tensor, value: Tensor, sigop: Any, pe: Tensor) -> None:
    """Sets or adds to PE `pe`'s `signal`. To announce earlier stores and puts with it, call fence first."""
    ctx.signal(ctx.signal_of(signal, value, sigop), ctx.integer(pe, "pe"))


def _wait(name: str, ctx: Program, ivar: Tensor, cmp: Any, value: Tensor) -> Tensor:
    ivar = ctx.pointer(ivar, "variable")
    link.word(word_dtype(ivar), element_type(ivar))
    return ctx.wait(name, ivar, _core.comparison(constant(cmp)), ctx.comparand(value, element_type(ivar)))


@_builtin
def wait_until(ctx: Program, ivar: Tensor, cmp: Any, value: Tensor) -> Tensor:
    """Waits until `ivar cmp value` holds on this PE. Returns false if the job has failed instead."""
    return _wait("wait_until", ctx, ivar, cmp, value)


@_builtin
def test(ctx: Program, ivar: Tensor, cmp: Any, value: Tensor) -> Tensor:
    """Whether `ivar cmp value` holds on this PE. It is false once the job has failed."""
    return _wait("test", ctx, ivar, cmp, value)


@_builtin
def fence(ctx: Program) -> None:
    """Makes the program's earlier stores, puts and atomics reach each PE before its later ones."""
    ctx.order("fence")


@_builtin
def quiet(ctx: Program) -> Tensor:
    """Waits until the program's earlier calls are complete. Returns false if the job has failed instead."""
    return ctx.order("quiet")


@_builtin
def barrier_all(ctx: Program) -> Tensor:
    """Completes the program's calls, and then waits for all PEs. One program of each PE calls it."""
    return ctx.order("barrier_all")

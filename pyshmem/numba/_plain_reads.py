"""Keeps a function's own reads of symmetric arrays current.

Numba assumes that nothing else changes an array. It compiles a global one in as a copy, and lets LLVM move a
load out of a loop that waits for it to change. Neither has a hook, so its methods are wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, event
from numba.core.base import BaseContext
from numba.core.errors import TypingError
from numba.core.lowering import Lower

from pyshmem._runtime.job import running_job
from pyshmem.numba._context import CtxType
from pyshmem.numba._host_api import INT, LONG, NULL, HostApi
from pyshmem.numba._wait_loops import WaitLoop, wait_loops

_TIGHT_TURNS = 1024  # A peer's store is often under a microsecond away, and a call would add to that.
_TURNS_PER_FENCE = 256  # On the GPU a fence takes about a microsecond, too long for each turn of work.
_NEVER = -(2**63)
_LOOP_WAIT = ir.ArrayType(LONG, 3)  # room for the core's `LoopWait`


def register() -> None:
    _refuse_symmetric_constants(BaseContext)
    _before_lowering(Lower, _mend_on_the_cpu)
    _cache_apart(caching.Cache)
    event.register("numba:compiler_lock", _GpuWatch())


class _GpuWatch(event.Listener):  # type: ignore[misc]
    """Importing numba.cuda is slow, so that is left to the program."""

    def on_start(self, _: object) -> None:
        if "numba_cuda" in sys.modules and hasattr(sys.modules.get("numba.cuda"), "jit"):
            _register_on_the_gpu()

    def on_end(self, _: object) -> None:
        pass


@functools.cache
def _register_on_the_gpu() -> None:
    """Numba itself refers to a global array in GPU memory by its address."""
    from numba.cuda import dispatcher, lowering, target

    _refuse_symmetric_constants(target.CUDATargetContext)
    _before_lowering(lowering.Lower, _mend_on_the_gpu)
    _cache_apart(dispatcher.CUDACache)


def _refuse_symmetric_constants(context: Any) -> None:
    make = context.make_constant_array

    @functools.wraps(make)
    def checked(self: Any, builder: Any, kind: Any, array: Any) -> Any:
        if isinstance(array, numpy.ndarray) and _is_symmetric(array):
            raise TypingError(
                f"a symmetric array of shape {array.shape} and dtype {array.dtype} is a global or is in "
                "a closure, so Numba would compile in a copy that never changes: pass it as an argument"
            )
        return make(self, builder, kind, array)

    context.make_constant_array = checked


def _is_symmetric(array: numpy.ndarray[Any, Any]) -> bool:
    """Another PE's copy counts too."""
    job = running_job()
    if not job or not array.size:
        return False
    heap, address = job.heaps["cpu"].memory, array.ctypes.data
    return any(heap.maps(pe) and 0 <= address - heap.base_on(pe) < heap.stride for pe in range(job.n))


def _before_lowering(lower: Any, mend: Callable[[Any, WaitLoop], None]) -> None:
    """`pre_lower` would not do, since it also runs for the function that creates a generator."""
    lower_body = lower.lower_function_body

    @functools.wraps(lower_body)
    def mended(self: Any) -> Any:
        for loop in wait_loops(self.func_ir.blocks, self.fndesc.typemap):
            mend(self, loop)
        return lower_body(self)

    lower.lower_function_body = mended


def _cache_apart(cache: Any) -> None:
    """Another program's code may never see a change, and ours would make that program import pyshmem."""
    key = cache._index_key
    cache._index_key = functools.wraps(key)(lambda *arguments: (*key(*arguments), "pyshmem"))


def _insert(lower: Any, method: str, places: list[Any], generate: Callable[[Any], object]) -> None:
    """Generates code ahead of these blocks or statements, in this one function."""
    original = getattr(lower, method)

    def with_code(place: Any) -> None:
        if any(place is each for each in places):
            generate(place)
        original(place)

    setattr(lower, method, with_code)


def _fence(lower: Any, loop: WaitLoop, generate: Callable[[], object]) -> None:
    """Each turn reads anew, and what follows the loop sees all that came before the value that ended it."""
    blocks = [lower.blocks[label] for label in (loop.header, *loop.exits)]
    _insert(lower, "lower_block", blocks, lambda _: generate())


def _mend_on_the_cpu(lower: Any, loop: WaitLoop) -> None:
    if not loop.scans:  # A fence would keep it from being vectorised.
        _fence(lower, loop, lambda: lower.builder.fence("acquire"))
    if loop.polls:
        _make_a_wait(lower, loop)


def _make_a_wait(lower: Any, loop: WaitLoop) -> None:
    """After its first turns, the loop pauses as `wait_until` does, and so has the job's deadline."""
    builder, api = lower.builder, HostApi(lower.context, lower.builder)
    turns, wait = cgutils.alloca_once_value(builder, LONG(0)), api.on_stack(_LOOP_WAIT(None))
    addresses = cgutils.alloca_once_value(builder, ir.ArrayType(NULL.type, len(loop.polls))(None))

    def note(index: int, name: str, _: object) -> None:
        kind, value = lower.typeof(name), lower.loadvar(name)
        if isinstance(kind, types.Optional):
            kind, value = kind.type, lower.context.make_helper(builder, kind, value).data
        array = lower.context.make_array(kind)(lower.context, builder, value)
        address = cgutils.gep_inbounds(builder, addresses, 0, index)
        builder.store(builder.bitcast(array.data, NULL.type), address)

    def pause(_: object) -> None:
        count = builder.add(builder.load(turns), LONG(1))
        builder.store(count, turns)
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", count, LONG(_TIGHT_TURNS))):
            arrays = builder.bitcast(addresses, NULL.type), INT(len(loop.polls))
            with builder.if_then(builder.icmp_signed("!=", api.call("pause_loop", wait, *arrays), INT(0))):
                builder.store(LONG(_NEVER), turns)

    def end(_: object) -> None:
        # Unsigned, `_NEVER` is above the limit too.
        with cgutils.if_unlikely(
            builder, builder.icmp_unsigned(">", builder.load(turns), LONG(_TIGHT_TURNS))
        ):
            api.call_unchecked("end_loop", wait)
        builder.store(LONG(0), turns)

    def post_lower(finish: Callable[[], None] = lower.post_lower) -> None:
        """An exception leaves the loop by a return."""
        for block in list(lower.function.blocks):
            if isinstance(block.terminator, ir.Ret):
                with builder.goto_block(block):
                    api.call_unchecked("end_loop", wait)
        finish()

    for index, (statement, name) in enumerate(loop.polls):
        _insert(lower, "lower_inst", [statement], functools.partial(note, index, name))
    _insert(lower, "lower_inst", [lower.blocks[loop.header].body[0]], pause)
    _insert(lower, "lower_block", [lower.blocks[label] for label in loop.exits], end)
    lower.post_lower = post_lower


def _mend_on_the_gpu(lower: Any, loop: WaitLoop) -> None:
    if loop.polls and any(isinstance(each, CtxType) for each in lower.fndesc.argtypes):
        raise TypingError(
            "this loop only waits for an array to change, and would go on after the job has failed or timed "
            "out: use ctx.wait_until or, for an array that is not symmetric, poll with cuda.atomic",
            loc=loop.polls[0][0].loc,
        )
    builder, signature = lower.builder, ir.FunctionType(ir.VoidType(), [])
    fence = functools.partial(builder.asm, signature, "fence.acq_rel.sys;", "~{memory}", [], True)
    if not loop.works:
        return _fence(lower, loop, fence)
    turns = cgutils.alloca_once_value(builder, INT(0))

    def fence_now_and_then(_: object) -> None:
        builder.store(count := builder.add(builder.load(turns), INT(1)), turns)
        is_due = builder.icmp_unsigned("==", builder.urem(count, INT(_TURNS_PER_FENCE)), INT(0))
        with cgutils.if_unlikely(builder, is_due):
            fence()

    _insert(lower, "lower_inst", [lower.blocks[loop.header].body[0]], fence_now_and_then)
    _insert(lower, "lower_block", [lower.blocks[label] for label in loop.exits], lambda _: fence())

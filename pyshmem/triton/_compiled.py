"""A program on the GPU. Its methods run while Triton compiles the kernel, and generate the calls."""

from typing import Any

import triton.language as tl

from pyshmem import _core
from pyshmem._base.atomics import AtomicForm, AtomicOp
from pyshmem._cuda import link
from pyshmem.triton import _elements
from pyshmem.triton._linking import Entries
from pyshmem.triton._program import (
    Elements,
    Program,
    Signal,
    Tensor,
    element_type,
    itemsize,
    word_dtype,
)


class CompiledProgram(Program):
    def __init__(self, ctx: Any, semantic: Any, generator: Any) -> None:
        super().__init__(semantic)
        self._ctx, self._generator, self._entries = ctx, generator, Entries(ctx, semantic)
        self._variant = self._entries.variant
        self._own_atomics = self._variant.route == "direct" and not self._variant.checking
        self._scope = f"Program<{int(semantic.builder.options.num_warps == 1)}>"

    def my_pe(self) -> Tensor:
        return self.semantic.cast(self._entries.handle.me_and_pes, tl.int32)

    def n_pes(self) -> Tensor:
        high = self.semantic.lshr(self._entries.handle.me_and_pes, self._entries.word(32))
        return self.semantic.cast(high, tl.int32)

    def store(self, elements: Elements) -> None:
        self._access("Put", elements)

    def load(self, elements: Elements) -> Tensor:
        return self._access("Get", elements)

    def atomic(self, name: str, form: AtomicForm, elements: Elements) -> Tensor:
        dtype = element_type(elements.pointer)
        # Triton's minimum and maximum of floats treat NaNs in another way.
        is_tritons = form.op not in (AtomicOp.Min, AtomicOp.Max) or dtype.is_int()
        if is_tritons and self._own_atomics:
            old = self._run(_elements.direct_atomic, elements, form.op.name, form.fetching)
        else:
            instance = f"atomic_batch<{link.atomic_arguments(form, word_dtype(elements.pointer), dtype)}>"
            old = self._run(_elements.in_batches, elements, instance, form.fetching, len(form.operands) == 2)
        return old if form.fetching else None

    def transfer(
        self,
        name: str,
        target: Tensor,
        source: Tensor,
        count: Tensor,
        pe: Tensor,
        signal: Signal | None = None,
    ) -> None:
        then = (signal.pointer, signal.value, signal.op.value) if signal else ()
        instance = f"{name}<{self._scope}, {link.unit(itemsize(target))}>"
        if name == "get":
            self._hold_back_loads()
        self._entries.call(instance, target, source, count, *then, pe)

    def signal(self, signal: Signal, pe: Tensor) -> None:
        if self._own_atomics:  # Triton can hoist the checks of its own code out of a loop.
            instruction = (
                "st.relaxed.sys.global" if signal.op is _core.SignalOp.SET else "red.relaxed.sys.global.add"
            )
            self._run(
                _elements.direct_signal, self.elements(signal.pointer, pe, None, signal.value), instruction
            )
        else:
            self._entries.call(f"signal<{self._scope}>", signal.pointer, signal.value, signal.op.value, pe)

    def wait(self, name: str, ivar: Tensor, cmp: _core.Cmp, value: Tensor) -> Tensor:
        word = link.word(word_dtype(ivar), element_type(ivar))
        return self._synchronising(f"{name}<Synchronised<{self._scope}>, {word}>", ivar, cmp.value, value)

    def order(self, name: str) -> Tensor:
        return self._synchronising(f"{name}<Synchronised<{self._scope}>>")

    def _synchronising(self, instance: str, *arguments: Tensor) -> Tensor:
        self._hold_back_loads()
        return self.semantic.not_equal(self._entries.call(instance, *arguments), self._entries.word(0))

    def _hold_back_loads(self) -> None:
        """Triton would start a loop's loads early, ahead of a wait, unless it sees a barrier."""
        self.semantic.debug_barrier()

    def _access(self, direction: str, elements: Elements) -> Tensor:
        instance = f"transfer_batch<core::Direction::{direction}, {link.unit(itemsize(elements.pointer))}>"
        route, loading = self._variant.route, direction == "Get"
        if route == "queued" or self._variant.checking or (route == "mixed" and elements.pe.type.is_block()):
            return self._run(_elements.in_batches, elements, instance, loading, False)
        if route == "mixed":
            return self._run(_elements.mixed_access, elements, instance, loading)
        return self._run(_elements.direct_access, elements, loading)

    def _run(self, function: Any, elements: Elements, *constants: object) -> Tensor:
        return self._generator.call_JitFunction(
            function, [self._ctx, *elements, *map(tl.constexpr, constants)], {}
        )

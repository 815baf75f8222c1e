"""A program on the GPU. Its methods run while Triton compiles the kernel, and generate the calls."""

from typing import Any

import triton.language as tl

from pyshmem import _core
from pyshmem._base.atomics import AtomicForm, AtomicOp
from pyshmem._cuda import link
from pyshmem.triton import _elements, _staged
from pyshmem.triton._linking import Entries
from pyshmem.triton._program import (
    Elements,
    Program,
    Signal,
    Tensor,
    constant,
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
        self._refuse_autotuning(name)
        dtype = element_type(elements.pointer)
        # Triton's minimum and maximum of floats treat NaNs in another way.
        is_tritons = form.op not in (AtomicOp.Min, AtomicOp.Max) or dtype.is_int()
        if is_tritons and self._own_atomics:
            old = self._run(_elements.direct_atomic, elements, form.op.name, form.fetching)
        else:
            instance = f"atomic_batch<{link.atomic_arguments(form, word_dtype(elements.pointer), dtype)}>"
            old = self._run(_staged.in_batches, elements, instance, form.fetching, len(form.operands) == 2)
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
        if signal:
            self._refuse_autotuning(name)
        self._complete_descriptor_stores()
        if name == "get":
            self._hold_back_loads()
        self._entries.call(instance, target, source, count, *then, pe)
        if name == "get":
            self._order_descriptor_loads()

    def signal(self, signal: Signal, pe: Tensor) -> None:
        self._refuse_autotuning("signal")
        if self._own_atomics:  # Triton can hoist the checks of its own code out of a loop.
            instruction = (
                "st.relaxed.sys.global" if signal.op is _core.SignalOp.SET else "red.relaxed.sys.global.add"
            )
            self._run(
                _elements.direct_signal, self.elements(signal.pointer, pe, None, signal.value), instruction
            )
        else:
            name = "unfenced_signal" if self._puts_tiles() else "signal"
            self._entries.call(f"{name}<{self._scope}>", signal.pointer, signal.value, signal.op.value, pe)

    def wait(self, name: str, ivar: Tensor, cmp: _core.Cmp, value: Tensor) -> Tensor:
        self._refuse_autotuning(name)
        word = link.word(word_dtype(ivar), element_type(ivar))
        met = self._synchronising(f"{name}<Synchronised<{self._scope}>, {word}>", ivar, cmp.value, value)
        self._order_descriptor_loads()
        return met

    def order(self, name: str) -> Tensor:
        if name == "barrier_all":
            self._refuse_autotuning(name)
        if name != "ok":
            self._complete_descriptor_stores()
        entry = "quiet" if name == "fence" and self._puts_tiles() else name
        healthy = self._synchronising(f"{entry}<Synchronised<{self._scope}>>")
        if name in ("quiet", "barrier_all"):
            self._order_descriptor_loads()
        return healthy

    def _puts_tiles(self) -> bool:
        """The engine joins the tiles of many programs only if no fenced WQE comes between them.

        So in such a kernel, a fence waits for the program's calls to complete.
        """
        return self._entries.has_called("transfer_tile<core::Direction::Put")

    def _refuse_autotuning(self, call: str) -> None:
        if constant(self._ctx.autotuning):
            raise ValueError(
                f"triton.autotune cannot tune a kernel that calls {call}, since it launches it a different "
                "number of times on each PE; tune it without that call, and give all PEs the same config"
            )

    def _synchronising(self, instance: str, *arguments: Tensor) -> Tensor:
        self._hold_back_loads()
        return self.semantic.not_equal(self._entries.call(instance, *arguments), self._entries.word(0))

    def _hold_back_loads(self) -> None:
        """Triton would start a loop's loads early, ahead of a wait, unless it sees a barrier."""
        self.semantic.debug_barrier()

    def _complete_descriptor_stores(self) -> None:
        """Triton waits only until a descriptor's store has read its source, not until it has landed."""
        self._on_hopper_and_later("cp.async.bulk.wait_group 0;")

    def _order_descriptor_loads(self) -> None:
        """A tensor descriptor's loads go through the async proxy, which an acquire alone does not order."""
        self._on_hopper_and_later("fence.proxy.async.global;")

    def _on_hopper_and_later(self, ptx: str) -> None:
        """Before Hopper, a descriptor's loads and stores are plain ones."""
        if int(self.semantic.builder.options.arch.removeprefix("sm")) >= 90:
            tl.inline_asm_elementwise(ptx, "=r,~{memory}", [], tl.int32, False, 1, _semantic=self.semantic)

    def _access(self, direction: str, elements: Elements) -> Tensor:
        arguments = f"<core::Direction::{direction}, {link.unit(itemsize(elements.pointer))}>"
        route, loading = self._variant.route, direction == "Get"
        # The checker has to see each run, since a tile's rows may lie in different arrays.
        if self._variant.checking:
            return self._run(_staged.in_batches, elements, f"transfer_batch{arguments}", loading, False)
        if route == "queued":
            return self._run(_staged.queued_access, elements, arguments, loading)
        if route == "mixed":
            return self._run(_elements.mixed_access, elements, arguments, loading)
        return self._run(_elements.direct_access, elements, loading)

    def _run(self, function: Any, elements: Elements, *constants: object) -> Tensor:
        return self._generator.call_JitFunction(
            function, [self._ctx, *elements, *map(tl.constexpr, constants)], {}
        )

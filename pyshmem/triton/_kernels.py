"""Kernels that take symmetric arrays as they take tensors, compiled or interpreted."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy
import triton
import triton.language as tl
from triton.runtime import autotuner, interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction, mangle_type

from pyshmem._base.errors import Error
from pyshmem._base.operands import address_of
from pyshmem.triton import _own_accesses
from pyshmem.triton._context import KernelCtx
from pyshmem.triton._linking import in_our_jit
from pyshmem.triton._turns import Grid
from pyshmem.triton._wait_loops import refuse_stale_waits


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`triton.jit`, for a kernel that makes this module's calls. It takes arrays as pointers too."""
    if fn is None:
        return functools.partial(jit, **options)
    return (_Interpreted if triton.knobs.runtime.interpret else _Compiled)(fn, **options)


class _Pointer:
    """A NumPy or CuPy array, in the form in which Triton takes a tensor."""

    __slots__ = ("_address", "dtype")

    def __init__(self, array: Any) -> None:
        self._address, self.dtype = address_of(array), array.dtype
        if self._address % array.itemsize:
            raise ValueError(f"an array of dtype {array.dtype} at {self._address:#x} is misaligned")

    def data_ptr(self) -> int:
        return self._address


def _converted(convert: Callable[[Any], Any], args: Any, keywords: Any) -> tuple[list[Any], dict[str, Any]]:
    def each(given: Any) -> Any:
        return tuple(map(each, given)) if type(given) is tuple else convert(given)

    return list(map(each, args)), {name: each(given) for name, given in keywords.items()}


class _Compiled(JITFunction):  # type: ignore[misc]
    def run(self, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        convert = _for_autotuning if _is_timed_by_autotuner(sys._getframe(1)) else _for_gpu
        arguments, keywords = _converted(convert, args, keywords)
        return super().run(*arguments, grid=grid, warmup=warmup, **keywords)

    def create_binder(self) -> Any:
        refuse_stale_waits(self.fn)
        # A peer may change what a `tl.const` pointer points to. Versions after 3.6 put such a pointer in an
        # address space of its own, which has no casts, and whose loads need not see other PEs' stores.
        for parameter in self.params:
            parameter.is_const = False
        made = super().create_binder()
        self.compile = _compile
        return made


def _compile(source: Any, *, options: dict[str, Any], **keywords: Any) -> Any:
    context = contextvars.copy_context()
    context.run(in_our_jit.set, True)
    kernel = context.run(triton.compile, source, options=options, **keywords)
    # The warps that it adds would never come to the barriers in our calls.
    if kernel.metadata.num_warps != options["num_warps"]:
        raise ValueError("a kernel that communicates cannot use warp specialization")
    return kernel


def _for_gpu(given: Any) -> Any:
    kind = type(given)
    if kind is numpy.ndarray:
        raise TypeError("a compiled kernel takes arrays on the GPU; NumPy's need TRITON_INTERPRET=1")
    return _Pointer(given) if kind.__name__ == "ndarray" else given


def _is_timed_by_autotuner(caller: FrameType) -> bool:
    """`triton.heuristics`, which is in the same module, may come between."""
    while caller.f_globals is vars(autotuner) and caller.f_back:
        if caller.f_code.co_qualname.startswith("Autotuner._bench"):
            return True
        caller = caller.f_back
    return False


def _for_autotuning(given: Any) -> Any:
    return given._replace(autotuning=tl.constexpr(True)) if isinstance(given, KernelCtx) else _for_gpu(given)


class _Interpreted(interpreter.InterpretedFunction):  # type: ignore[misc]
    def run(self, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        refuse_stale_waits(self.fn)
        if warmup:
            return
        executor = interpreter.GridExecutor(self.rewrite(), self.arg_names, grid, self.pre_run_hooks)
        executor.fn = _WholeGrid(executor.fn)
        arguments, keywords = _converted(_for_interpreter, args, keywords)
        try:
            with _own_accesses.followed():
                executor(*arguments, **keywords)
        except InterpreterError as wrapper:
            cause: BaseException | None = wrapper
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            if isinstance(cause, Error):
                raise cause from None
            raise


class _WholeGrid:
    """Stands in for a kernel's function, which the interpreter inspects and then calls for each program."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self.__name__, self.__globals__ = kernel, kernel.__name__, kernel.__globals__
        self.__signature__ = inspect.signature(kernel)

    def __call__(self, **arguments: Any) -> None:
        builder = interpreter.interpreter_builder
        if not any(builder.grid_idx):
            Grid(functools.partial(self._kernel, **arguments), builder.grid_dim).run()


def _patch_tensor(
    tensor: Any, scope: Any, patch: Callable[[Any, Any], None] = interpreter._patch_lang_tensor
) -> None:
    """Triton 3.6 cannot interpret a loop up to a scalar, such as `n_pes`, under NumPy 2.4 or later."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


if triton.__version__.startswith("3.6."):
    interpreter._patch_lang_tensor = _patch_tensor


def _for_interpreter(given: Any) -> Any:
    """The interpreter would copy a tensor's storage onto itself afterwards, while peers may be writing it."""
    is_tensor = isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))
    if isinstance(given, numpy.ndarray):
        given = _Pointer(given)
    elif type(given).__name__ == "ndarray" or (is_tensor and not given.is_cpu):
        raise TypeError("under TRITON_INTERPRET=1, a kernel that communicates takes arrays on the CPU")
    elif not is_tensor:
        return given
    dtype = tl.str_to_ty(mangle_type(given), None)
    return tl.tensor(interpreter.TensorHandle(numpy.array([given.data_ptr()], numpy.uint64), dtype), dtype)

"""What a kernel's calls do, whether it is compiled or interpreted, and the checks that they share."""

import abc
from typing import Any, NamedTuple, TypeAlias

import numpy
import triton.language as tl

from pyshmem import _core
from pyshmem._base.atomics import AtomicForm

Tensor: TypeAlias = Any  # a tl.tensor, or a number that Triton can make one of


class Elements(NamedTuple):
    """The operands of a call on a block of pointers. All have one shape, but `pe` may be a scalar."""

    pointer: Tensor
    pe: Tensor
    mask: Tensor
    value: Tensor  # for a load, what masked elements give
    cond: Tensor


class Signal(NamedTuple):
    pointer: Tensor
    value: Tensor
    op: _core.SignalOp


def constant(given: Any) -> Any:
    while isinstance(given, tl.constexpr):
        given = given.value
    return given


def element_type(pointer: Tensor) -> Any:
    return pointer.dtype.element_ty


def itemsize(pointer: Tensor) -> int:
    return max(int(element_type(pointer).primitive_bitwidth) // 8, 1)


def word_dtype(pointer: Tensor) -> numpy.dtype[Any] | None:
    """NumPy's dtype for what it points to, if atomics and waits take that."""
    dtype = element_type(pointer)
    if itemsize(pointer) not in (4, 8):
        return None
    kind = "f" if dtype.is_floating() else "i" if dtype.is_int_signed() else "u"
    return numpy.dtype(f"{kind}{itemsize(pointer)}")


class Program(abc.ABC):
    """One program of a kernel. The abstract methods take operands that the others have returned."""

    def __init__(self, semantic: Any) -> None:
        self.semantic = semantic

    def pointer(self, given: Tensor, role: str, *, scalar: bool = True) -> Tensor:
        if not isinstance(given, tl.tensor) or not given.dtype.is_ptr() or element_type(given).is_block():
            raise TypeError(f"the {role} must be a pointer{'' if scalar else ', or a block of pointers'}")
        if element_type(given) == tl.int1:  # Triton stores these as bytes.
            given = self.semantic.cast(given, tl.pointer_type(tl.int8))
        elif given.dtype.const:  # Triton would mix up a function's results for the two kinds of pointer.
            given = self.semantic.cast(given, tl.pointer_type(element_type(given)))
        return self._scalar(given, role) if scalar else given

    def number(self, given: Tensor, dtype: Any, role: str) -> Tensor:
        return self._scalar(self._cast(given, dtype), role)

    def comparand(self, given: Tensor, dtype: Any) -> Tensor:
        """A cast that changed the value would make a wait end too early, or never."""
        if dtype.is_int():
            number, kind = constant(given), self.semantic.to_tensor(given).dtype
            if isinstance(number, int):
                fits = dtype.get_int_min_value() <= number <= dtype.get_int_max_value()
            else:
                fits = kind.is_int() and kind.primitive_bitwidth <= dtype.primitive_bitwidth
            if not fits:
                raise TypeError(
                    f"a variable of dtype {dtype} cannot be compared with this value of dtype {kind}"
                )
        return self.number(given, dtype, "the value")

    def integer(self, given: Tensor, role: str, *, scalar: bool = True) -> Tensor:
        tensor = self.semantic.to_tensor(given)
        if not tensor.dtype.is_int():
            raise TypeError(f"{role} must be an integer, not {tensor.dtype}")
        return self.number(tensor, tl.int64, role) if scalar else self.semantic.cast(tensor, tl.int64)

    def elements(
        self, pointer: Tensor, pe: Tensor, mask: Tensor, value: Tensor, cond: Tensor = 0
    ) -> Elements:
        pointer = self.pointer(pointer, "pointer", scalar=False)
        mask = self.semantic.to_tensor(True if constant(mask) is None else mask)
        if mask.dtype != tl.int1:
            raise TypeError(f"the mask must be boolean, not {mask.dtype}")
        pe = self.integer(pe, "pe", scalar=False)
        others = [mask, *(self._cast(each, element_type(pointer)) for each in (value, cond))]
        for other in (pe, *others):
            pointer, _ = self.semantic.broadcast_impl_value(pointer, other)
        pe = self.semantic.broadcast_impl_value(pointer, pe)[1] if pe.type.is_block() else pe
        return Elements(
            pointer, pe, *(self.semantic.broadcast_impl_value(pointer, each)[1] for each in others)
        )

    def operands(self, target: Tensor, source: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        target, source = self.pointer(target, "target"), self.pointer(source, "source")
        if element_type(target) != element_type(source):
            raise TypeError(
                f"the source has dtype {element_type(source)} and the target {element_type(target)}"
            )
        return target, source, self.integer(count, "count")

    def signal_of(self, pointer: Tensor, value: Tensor, op: Any) -> Signal:
        pointer = self.pointer(pointer, "signal")
        if element_type(pointer) not in (tl.uint64, tl.int64):
            raise TypeError(f"a signal has dtype uint64 or int64, not {element_type(pointer)}")
        if not isinstance(constant(op), _core.SignalOp):
            raise TypeError(f"sigop must be SIGNAL_SET or SIGNAL_ADD, not {constant(op)}")
        return Signal(pointer, self.integer(value, "a signal's value"), constant(op))

    def _cast(self, given: Tensor, dtype: Any) -> Tensor:
        if isinstance(number := constant(given), int | float) and dtype == tl.float64:
            return self.semantic.full([], number, dtype)  # Triton would round it to float32 first.
        tensor = self.semantic.to_tensor(given)
        # Triton cannot cast an integer to float8, and its interpreter casts one to bfloat16 wrongly.
        if tensor.dtype.is_int() and (dtype.is_fp8() or dtype.is_bf16()):
            tensor = self.semantic.cast(tensor, tl.float32)
        return self.semantic.cast(tensor, dtype)

    @staticmethod
    def _scalar(given: Tensor, role: str) -> Tensor:
        if given.type.is_block():
            raise TypeError(f"this call acts once for the program, so {role} must be a scalar, not a block")
        return given

    @abc.abstractmethod
    def my_pe(self) -> Tensor: ...

    @abc.abstractmethod
    def n_pes(self) -> Tensor: ...

    @abc.abstractmethod
    def store(self, elements: Elements) -> None: ...

    @abc.abstractmethod
    def load(self, elements: Elements) -> Tensor: ...

    @abc.abstractmethod
    def atomic(self, name: str, form: AtomicForm, elements: Elements) -> Tensor: ...

    @abc.abstractmethod
    def transfer(
        self,
        name: str,
        target: Tensor,
        source: Tensor,
        count: Tensor,
        pe: Tensor,
        signal: Signal | None = None,
    ) -> None: ...

    @abc.abstractmethod
    def signal(self, signal: Signal, pe: Tensor) -> None: ...

    @abc.abstractmethod
    def wait(self, name: str, ivar: Tensor, cmp: _core.Cmp, value: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def order(self, name: str) -> Tensor:
        """Makes one of the calls without operands, and returns whether the job is healthy."""

"""The blocking atomic calls, for the compilers that generate them."""

import enum
from typing import NamedTuple


class AtomicOp(enum.IntEnum):
    """As `Atomic` in <pyshmem/constants.h>."""

    Fetch = 0
    Swap = enum.auto()
    CompareSwap = enum.auto()
    Add = enum.auto()
    And = enum.auto()
    Or = enum.auto()
    Xor = enum.auto()
    Min = enum.auto()
    Max = enum.auto()

    @property
    def is_bitwise(self) -> bool:
        return self in (AtomicOp.And, AtomicOp.Or, AtomicOp.Xor)


class AtomicForm(NamedTuple):
    op: AtomicOp
    fetching: bool
    operands: tuple[str, ...] = ("value",)  # the parameters between the target and the PE

    @property
    def increments(self) -> bool:
        return self.op is AtomicOp.Add and not self.operands


ATOMICS = {
    "atomic_fetch": AtomicForm(AtomicOp.Fetch, True, ()),
    "atomic_set": AtomicForm(AtomicOp.Swap, False),
    "atomic_swap": AtomicForm(AtomicOp.Swap, True),
    "atomic_compare_swap": AtomicForm(AtomicOp.CompareSwap, True, ("cond", "value")),
    "atomic_inc": AtomicForm(AtomicOp.Add, False, ()),
    "atomic_fetch_inc": AtomicForm(AtomicOp.Add, True, ()),
    **{
        f"atomic{'_fetch' * fetching}_{op.name.lower()}": AtomicForm(op, fetching)
        for op in AtomicOp
        if op >= AtomicOp.Add
        for fetching in (False, True)
    },
}

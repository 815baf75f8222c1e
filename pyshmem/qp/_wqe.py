"""Work-queue entries, as the engine reads them."""

from dataclasses import dataclass
from typing import Literal

from pyshmem import _core


@dataclass(frozen=True)
class Wqe:
    """A decoded work-queue entry. Fields that its operation lacks are None, and numbers are unsigned."""

    op: str
    """nop, write, write_imm, read, fetch_add, compare_swap, masked_fetch_add or masked_compare_swap; or one
    that only the engine knows: strided_write, strided_read, typed_atomic, posted_write or indexed."""
    index: int
    """The index of the WQE's first 64-byte block, modulo 65536."""
    blocks: int
    qpn: int
    signaled: bool
    fence: bool
    length: int
    raddr: int | None
    rkey: int | None
    laddr: int | None
    lkey: int | None
    inline: bytes | None
    immediate: int | None
    operand: int | None
    """An atomic's addend or new value."""
    compare: int | None
    mask: int | None
    """For a masked swap, the bits to replace; for a masked add, the bits whose carries are dropped."""
    compare_mask: int | None
    dc_key: int | None
    dctn: int | None
    strides: tuple[int, int, int, int] | None = None
    """For a strided transfer's remote side: bytes in a run, runs in a plane, and the pitch of each."""
    atomic: str | None = None
    """What a typed atomic does: fetch, swap, compare_swap, add, and, or, xor, min or max."""
    dtype: str | None = None
    """The type of a typed atomic's word."""


def decode_wqe(data: bytes | bytearray | memoryview, transport: Literal["RC", "DCI"] = "RC") -> Wqe:
    """Runs the engine's parser on one WQE of an "RC" or "DCI" queue pair. Raises ValueError if malformed."""
    if transport not in ("RC", "DCI"):
        raise ValueError(f"transport is {transport!r}; it must be 'RC' or 'DCI'")
    return Wqe(**_core.decode_wqe(memoryview(data).tobytes(), transport == "DCI"))

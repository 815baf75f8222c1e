"""A kernel's context, as the host passes it and as Numba types it."""

from collections.abc import Iterator

from numba import types

from pyshmem._base.file_cache import digest
from pyshmem._cuda.link import HANDLE_WORDS, Handle, Variant


class CtxType(types.UniTuple):  # type: ignore[misc]
    """Numba passes a tuple's members by value, and keeps a kernel apart for each name of a type."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(types.uint64, HANDLE_WORDS)
        self.variant = variant
        self.name = f"pyshmem.Ctx({variant.route}, {digest(variant)})"

    def __unliteral__(self) -> "CtxType":
        return self

    @property
    def key(self) -> Variant:
        return self.variant

    @property
    def mangling_args(self) -> tuple[str, tuple[str, ...]]:
        return "pyshmem_Ctx", (digest(self.variant),)


class KernelCtx:
    """It is no tuple, since Numba would then take it for any other of that length."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._numba_type_ = handle, CtxType(Variant.of(handle))

    def __len__(self) -> int:
        return HANDLE_WORDS

    def __iter__(self) -> Iterator[int]:
        return iter(self._handle)

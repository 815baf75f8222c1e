"""The suite's entry, which can be imported without either compiler."""

from collections.abc import Iterator

import numpy

from ..harness.cases import Context, TableSpec
from ..harness.optional import tables_if_installed


def tables(ctx: Context) -> Iterator[TableSpec]:
    if ctx.device == "cpu":
        yield from tables_if_installed(ctx, "compilers.njit", "numba")
    else:
        yield from tables_if_installed(ctx, "compilers.triton_kernels", "torch", "triton")
        vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 dropped it.
        yield from tables_if_installed(ctx, "compilers.numba_kernels", "numba_cuda", "numba.cuda")

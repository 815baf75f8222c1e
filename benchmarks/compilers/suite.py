"""The suite's entries, which need neither compiler, so that `pyshmem bench all` runs without them."""

import importlib
import sys
from collections.abc import Iterator

import numpy

from ..harness.cases import Context, TableSpec
from ..harness.peers import UnavailableError, import_modules
from ..harness.world import ORIGIN


def tables(ctx: Context) -> Iterator[TableSpec]:
    if ctx.device == "cpu":
        yield from _tables(ctx, "njit", "numba")
    else:
        yield from _tables(ctx, "triton_kernels", "torch", "triton")
        vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 dropped it.
        yield from _tables(ctx, "numba_kernels", "numba_cuda", "numba.cuda")


def _tables(ctx: Context, module: str, *needed: str) -> Iterator[TableSpec]:
    try:
        import_modules(*needed)
    except UnavailableError as error:
        if ORIGIN:
            print(
                f"pyshmem bench: part of the suite kernels needs {needed[-1]}, but {error}", file=sys.stderr
            )
        return
    yield from importlib.import_module(f".{module}", __package__).tables(ctx)

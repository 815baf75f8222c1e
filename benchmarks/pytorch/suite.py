"""The suite's entry, which does not need PyTorch, so that `pyshmem bench all` runs without it."""

import sys
from collections.abc import Iterator

from ..harness.cases import Context, TableSpec
from ..harness.peers import UnavailableError, import_modules
from ..harness.world import ORIGIN


def tables(ctx: Context) -> Iterator[TableSpec]:
    try:
        import_modules("torch")
    except UnavailableError as error:
        if ORIGIN:
            print(f"pyshmem bench: the suite torch needs PyTorch, but {error}", file=sys.stderr)
        return
    from . import backend

    yield from backend.tables(ctx)

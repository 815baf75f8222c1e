"""The suites' entries, which do not need PyTorch, so that `pyshmem bench all` runs without it."""

import importlib
import sys
from collections.abc import Iterator
from functools import partial

from ..harness.cases import Context, TableSpec
from ..harness.peers import UnavailableError, import_modules
from ..harness.world import ORIGIN


def _tables(suite: str, module: str, ctx: Context) -> Iterator[TableSpec]:
    try:
        import_modules("torch")
    except UnavailableError as error:
        if ORIGIN:
            print(f"pyshmem bench: the suite {suite} needs PyTorch, but {error}", file=sys.stderr)
        return
    yield from importlib.import_module(f".{module}", __package__).tables(ctx)


tables = partial(_tables, "torch", "backend")
gradients = partial(_tables, "gradients", "gradients")
training = partial(_tables, "training", "training")

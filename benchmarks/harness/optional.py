"""Tables that need a package which pyshmem does not, so that `pyshmem bench all` runs without it."""

import importlib
import sys
from collections.abc import Iterator

from .cases import Context, TableSpec
from .peers import UnavailableError, import_modules
from .world import ORIGIN


def tables_if_installed(ctx: Context, module: str, *needed: str) -> Iterator[TableSpec]:
    """Yields the `tables` of a module of the benchmarks, or says which of `needed` it lacks."""
    try:
        import_modules(*needed)
    except UnavailableError as error:
        if ORIGIN:
            print(f"pyshmem bench: tables that need {needed[-1]} are left out: {error}", file=sys.stderr)
        return
    yield from importlib.import_module(f"..{module}", __package__).tables(ctx)

"""The suites' entries, which can be imported without PyTorch."""

from collections.abc import Iterator

from ..harness.cases import Context, TableSpec
from ..harness.optional import tables_if_installed


def tables(ctx: Context) -> Iterator[TableSpec]:
    return tables_if_installed(ctx, "pytorch.backend", "torch")


def gradients(ctx: Context) -> Iterator[TableSpec]:
    return tables_if_installed(ctx, "pytorch.gradients", "torch")


def training(ctx: Context) -> Iterator[TableSpec]:
    return tables_if_installed(ctx, "pytorch.training", "torch")

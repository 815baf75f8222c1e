"""The rule for access by index."""

import math
from typing import Any

import numpy

from pyshmem._api.index_operands import Items
from pyshmem._base.operands import Array, as_array, as_source, on_gpu
from pyshmem._check import records
from pyshmem._check.call import ObservedCall
from pyshmem._check.checker import Checker
from pyshmem._check.regions import Region, regions_of
from pyshmem._check.transfers import issue

_MAX_ITEMS = 1024  # that are all followed
# Of more, so many are followed. That finds a missing barrier, whose race involves most of them.
_SAMPLE = 64


def access(checker: Checker, call: ObservedCall) -> Any:
    stamp = checker.log.stamp()
    result = call.run()
    for parameter in ("indices", "cond", "values", "pe"):
        if (operand := call.array(parameter)) is not None:
            checker.touch(call.site, regions_of(operand), writing=False)
    table = as_array(call.given["source" if call.name == "get_at" else "target"])
    mode = {"get_at": records.READ, "put_at": records.WRITE}.get(call.name, records.UPDATE)
    followed, complete = _followed(call, table, result, mode)
    ranks = _possible_ranks(call) if not complete else list(followed)
    issued, observed = [], []
    for rank in ranks:
        pe, rows, rest = call.pes()[rank], followed.get(rank, set()), [] if complete else regions_of(table)
        accesses = checker.accesses(
            records.HINT, records.ON_DELIVERY, pe, rest if mode != records.READ else []
        )
        for how, row in rows:
            writing = how in records.WRITING
            accesses += checker.accesses(
                how, records.ON_DELIVERY if writing else records.ON_RETURN, pe, [row]
            )
            if pe == checker.job.me:
                checker.touch(call.site, [row], writing)
        if accesses:
            issued.append(issue(checker, call, stamp, pe, accesses))
        if result is not None and mode == records.UPDATE:
            observed += checker.observations(pe, rest or [row for _, row in rows], None)
    checker.note(issued + observed, polling=False)
    return result


def _possible_ranks(call: ObservedCall) -> list[int]:
    ranks = as_array(call.given["pe"])
    return list(range(len(call.pes()))) if on_gpu(ranks) else numpy.unique(ranks).tolist()


def _followed(
    call: ObservedCall, table: Array, result: Any, mode: int
) -> tuple[dict[int, set[tuple[int, Region]]], bool]:
    """Returns the rows to follow by rank, each with its mode, and whether the call named no others."""
    indices, pe = call.given["indices"], call.given["pe"]
    if any(
        on_gpu(as_array(given)) for given in (*(indices if isinstance(indices, tuple) else [indices]), pe)
    ):
        return {}, False
    items = Items(table, indices, pe)
    count = math.prod(items.shape)
    chosen = numpy.arange(count) if count <= _MAX_ITEMS else numpy.arange(_SAMPLE) * count // _SAMPLE
    places, ranks = (numpy.broadcast_to(of, items.shape).flat[chosen] for of in (items.places, items.ranks))
    modes = [mode] * len(chosen)
    if "cond" in call.given:
        if on_gpu(table) or on_gpu(cond := as_source(call.given["cond"], table.dtype)):
            return {}, False
        # A swap that fails only reads, and a row is followed as a whole.
        bits = f"u{table.itemsize}"
        swapped = as_array(result).view(bits) == cond.view(bits)
        whole = swapped.all(axis=tuple(range(len(items.shape), swapped.ndim)))
        modes = numpy.where(numpy.ravel(whole)[chosen], mode, records.FETCH).tolist()
    leading = table.shape[: items.axes]
    followed: dict[int, set[tuple[int, Region]]] = {}
    for place, rank, how in zip(places.tolist(), ranks.tolist(), modes, strict=True):
        row = table[(*map(int, numpy.unravel_index(place % math.prod(leading), leading)), ...)]
        followed.setdefault(rank, set()).update((how, region) for region in regions_of(row))
    return followed, count <= _MAX_ITEMS

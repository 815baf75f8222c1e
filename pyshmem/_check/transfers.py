"""The rules for puts, gets, atomics and waits."""

import numbers
from collections.abc import Sequence
from typing import Any

from pyshmem import _core
from pyshmem._base.entry import caller
from pyshmem._base.operands import Array, as_array, as_source, on_gpu
from pyshmem._check.call import ObservedCall
from pyshmem._check.checker import Checker
from pyshmem._check.records import (
    FETCH,
    ISSUE,
    ON_DELIVERY,
    ON_QUIET,
    ON_RETURN,
    READ,
    SIGNAL,
    UPDATE,
    WRITE,
    Access,
    Condition,
    Record,
)
from pyshmem._check.regions import Region, element_of, regions_of
from pyshmem._check.statements import drops_waits_result
from pyshmem._core import Cmp

_MAX_ELEMENTS = 1024  # of a wait on many, that are followed one by one
_MAX_CONDITIONS = 64  # of a wait on many, that are noted with their elements


def put(checker: Checker, call: ObservedCall) -> None:
    stamp = checker.log.stamp()
    call.run()
    target, source, signal = as_array(call.given["target"]), call.array("source"), call.array("signal")
    me, pe, nbi = checker.job.me, call.pe(), call.name.endswith("_nbi")
    count = _count(call, call.given["source"] if source is None else source, target)
    written, read = regions_of(target, count), [] if source is None else regions_of(source, count)
    value = _word(target, call.given["source"]) if count == 1 else None
    accesses = checker.accesses(WRITE, ON_DELIVERY, pe, written, value)
    accesses += checker.accesses(READ, ON_DELIVERY if nbi else ON_RETURN, me, read)
    if signal is not None:
        value = _word(signal, call.given["value"])
        known = (value, None) if call.given["sigop"] is _core.SignalOp.SET else (None, value)
        accesses += checker.accesses(SIGNAL, ON_DELIVERY, pe, regions_of(signal), *known)
        written += regions_of(signal)
    checker.touch(call.site, read, writing=False)
    if pe == me:
        checker.touch(call.site, written, writing=True)
    if nbi and not (pe == me and any(a.overlaps(b) for a in read for b in written)):
        _add_pending(checker, call, source, read, is_result=False)
    checker.log.add(issue(checker, call, stamp, pe, accesses))


def get(checker: Checker, call: ObservedCall) -> None:
    stamp = checker.log.stamp()
    call.run()
    target, source = as_array(call.given["target"]), as_array(call.given["source"])
    me, pe, nbi = checker.job.me, call.pe(), call.name.endswith("_nbi")
    count, ends = _count(call, source, target), ON_QUIET if nbi else ON_RETURN
    written, read = regions_of(target, count), regions_of(source, count)
    checker.touch(call.site, written, writing=True)
    if pe == me:
        checker.touch(call.site, read, writing=False)
    if nbi:
        _add_pending(checker, call, target, written, is_result=True)
    accesses = checker.accesses(READ, ends, pe, read) + checker.accesses(WRITE, ends, me, written)
    checker.log.add(issue(checker, call, stamp, pe, accesses))


def atomic(checker: Checker, call: ObservedCall) -> Any:
    stamp = checker.log.stamp()
    old = call.run()
    target = as_array(call.given["signal" if "signal" in call.given else "target"])
    fetch, pe = call.array("fetch"), call.pe()
    word, seen, expected = regions_of(target), _word(target, old), _word(target, call.given.get("cond"))
    failed_swap = seen is not None and expected is not None and seen != expected
    reading = failed_swap or call.name in ("atomic_fetch", "atomic_fetch_nbi")
    value = _word(target, call.given["value"]) if call.name.endswith("_set") else None
    adds = "_add" in call.name or "_inc" in call.name
    increment = _word(target, call.given.get("value", 1)) if adds else None
    ends = ON_RETURN if reading and fetch is None else ON_DELIVERY  # An update is seen by its own fetch.
    accesses = checker.accesses(FETCH if reading else UPDATE, ends, pe, word, value, increment)
    if pe == checker.job.me:
        checker.touch(call.site, word, writing=not reading)
        checker.note_flags(word if reading else ())
    if (operand := call.array("value")) is not None:
        checker.touch(call.site, regions_of(operand), writing=False)
    if fetch is not None:
        checker.touch(call.site, regions_of(fetch), writing=True)
        _add_pending(checker, call, fetch, regions_of(fetch), is_result=True)
        accesses += checker.accesses(WRITE, ON_QUIET, checker.job.me, regions_of(fetch))
        if on_gpu(fetch):
            checker.log.suspend_race_detection()  # What it will see is yet to be written.
    noted = [issue(checker, call, stamp, pe, accesses)]
    if old is not None:
        noted += checker.observations(pe, word, None if seen is None else Condition(Cmp.EQ.value, seen))
    if fetch is not None:
        checker.observe_at_quiet(checker.context(call.given.get("ctx")), checker.observations(pe, word, None))
    checker.note(noted, polling=reading)
    return old


def wait(checker: Checker, call: ObservedCall) -> Any:
    """The rule for a wait or a test on one variable."""
    result = call.run()
    variable = as_array(call.given["ivar" if "ivar" in call.given else "signal"])
    checker.touch(call.site, regions_of(variable), writing=False)
    checker.note_flags(regions_of(variable))
    if call.given.get("stream") is not None:
        checker.log.suspend_race_detection()
    elif result is not False:
        value_known = "signal" in call.given and not ("cmp" in call.given and drops_waits_result(caller()))
        cmp, value = ("==", result) if value_known else (call.given["cmp"], call.given["value"])
        _observe(checker, regions_of(variable), _awaited(variable, 0, cmp, value))
    return result


def wait_for_many(checker: Checker, call: ObservedCall) -> Any:
    result = call.run()
    variables = as_array(call.given["ivars"])
    checker.note_flags(regions_of(variables))
    met: Sequence[int]
    if "_all" in call.name:
        met = range(0 if result is False else variables.size)
    else:
        met = result if isinstance(result, list) else [] if result is None else [result]
    all_met = "_all" not in call.name or call.given.get("status") is None
    values = as_source(call.given.get("values", call.given.get("value")), variables.dtype)
    if len(met) <= _MAX_CONDITIONS and all_met and not on_gpu(values):
        observations = []
        for i in met:
            condition = _awaited(variables, i, call.given["cmp"], values.item(i % values.size))
            observations += checker.observations(checker.job.me, [element_of(variables, i)], condition)
        if observations:
            checker.note(observations, polling=True)
    else:
        few = len(met) <= _MAX_ELEMENTS and len(met) < variables.size
        _observe(checker, [element_of(variables, i) for i in met] if few else regions_of(variables), None)
    return result


def _observe(checker: Checker, regions: list[Region], condition: Condition | None) -> None:
    if regions and (observations := checker.observations(checker.job.me, regions, condition)):
        checker.note(observations, polling=True)


def issue(checker: Checker, call: ObservedCall, stamp: int, pe: int, accesses: list[Access]) -> Record:
    return stamp, ISSUE, call.site, checker.context(call.given.get("ctx")), pe, accesses


def _add_pending(
    checker: Checker, call: ObservedCall, array: Array, regions: list[Region], is_result: bool
) -> None:
    with checker.lock:
        for region in regions:
            checker.buffers.add_pending(
                call.site, checker.context(call.given.get("ctx")), call.pe(), array, region, is_result
            )


def _count(call: ObservedCall, source: Any, target: Array) -> int:
    """How many elements moved."""
    if (size := call.size()) is not None:
        return size
    if isinstance(source, numbers.Number):
        return int(target.size)
    source = as_source(source, target.dtype)
    return int(source.size if source.ndim else target.size)


def _word(variable: Array, value: Any) -> int | None:
    """Returns `value` if it has the same bits in the variable's signed and unsigned dtypes, or else None."""
    plain = variable.dtype.kind in "iu" and isinstance(value, numbers.Integral)
    return int(value) if plain and 0 <= int(value) < 1 << 8 * variable.itemsize - 1 else None


def _awaited(variables: Array, index: int, cmp: Any, value: Any) -> Condition | None:
    """What a wait has just found true of that element."""
    if (bound := _word(variables, value)) is None:
        return None
    cmp = _core.comparison(cmp)
    if cmp in (Cmp.GE, Cmp.GT, Cmp.NE) and not on_gpu(variables):
        least, reached = bound + (cmp is not Cmp.GE), variables.item(index)
        if reached >= least:
            return Condition(cmp.value, bound, least, reached, variables.dtype.kind == "u")
    return Condition(cmp.value, bound)

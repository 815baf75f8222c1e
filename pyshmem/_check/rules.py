"""What each public call means for order. A rule makes its call, and notes what that did."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from pyshmem import _core
from pyshmem._api import indexed as indexed_calls
from pyshmem._api import waits
from pyshmem._api.contexts import Ctx
from pyshmem._api.teams import TEAM_WORLD, Team
from pyshmem._base.observers import OPERATIONS
from pyshmem._base.operands import Array, as_array, as_source, exports_memory, on_gpu, require_array
from pyshmem._check import indexed, records, transfers
from pyshmem._check.call import ObservedCall
from pyshmem._check.checker import Checker
from pyshmem._check.regions import regions_of
from pyshmem._check.report import called_from
from pyshmem._check.snapshots import Snapshots
from pyshmem._runtime import gather

Rule = Callable[[Checker, ObservedCall], Any]


def _fence(checker: Checker, call: ObservedCall) -> None:
    stamp = checker.log.stamp()
    call.run()
    checker.log.add((stamp, records.FENCE, checker.context(call.given.get("ctx"))))


def _quiet(checker: Checker, call: ObservedCall) -> None:
    ctx = call.given.get("ctx")
    if not isinstance(ctx, Ctx | None) or (call.name == "Ctx.destroy" and checker.job.runtime.reported):
        call.run()
        return
    stamp, context = checker.log.stamp(), checker.context(ctx)
    checker.quiet(call.site, context, call.run, blocking=call.given.get("stream") is None)
    checker.log.add((stamp, records.QUIET, context))


def _pe_quiet(checker: Checker, call: ObservedCall) -> None:
    ctx = call.given.get("ctx")
    try:
        ranks = list(call.given["pes"])  # It may be an iterator.
    except (KeyError, TypeError):
        call.run()
        return
    if "pes" in call.keywords:
        call.keywords["pes"] = ranks
    else:
        call.args = (ranks, *call.args[1:])
    if not isinstance(ctx, Ctx | None):
        call.run()
        return
    pes = {pe for rank, pe in enumerate(call.pes()) if rank in ranks}
    stamp, context = checker.log.stamp(), checker.context(ctx)
    checker.quiet(call.site, context, call.run, pes=pes)
    checker.log.add((stamp, records.QUIET, context, sorted(pes)))


def _barrier(checker: Checker, call: ObservedCall) -> None:
    if call.given.get("stream") is None:
        checker.barrier(call.site, call.run)
        return
    checker.log.add((checker.log.stamp(), records.QUIET, None))
    checker.sync(range(checker.job.n), lambda: checker.quiet(call.site, None, call.run, blocking=False))


def _sync_team(checker: Checker, call: ObservedCall, team: Any) -> Any:
    team = TEAM_WORLD if team is None else team
    if not isinstance(team, Team) or not team or checker.job.runtime.reported:
        return call.run()
    return checker.sync(team._member().pes, call.run)


def _sync(checker: Checker, call: ObservedCall) -> Any:
    return _sync_team(checker, call, call.given.get("team"))


def _team_of(checker: Checker, call: ObservedCall) -> Any:
    if len(call.args) + len(call.keywords) != 1 or "pes" not in call.given:
        return call.run()
    pes = [operator.index(pe) for pe in call.given["pes"]]  # It may be an iterator.
    run = functools.partial(call.function, pes)
    return checker.sync(pes, run) if checker.job.me in pes else run()


def _alltoallv(checker: Checker, call: ObservedCall) -> Any:
    entered = checker.log.latest
    received = _sync(checker, call)
    source, target = (require_array(call.given[role], role) for role in ("source", "target"))
    if on_gpu(as_array(received)):  # Reading the counts would make the host wait.
        return received
    read = regions_of(source[: int(as_array(call.given["counts"]).sum())])
    written = regions_of(target[: int(received.sum())])
    checker.touch(call.site, read, writing=False)
    checker.touch(call.site, written, writing=True)
    if not on_gpu(target):
        checker.note_operands(entered, call.site, read, written)
    return received


def _collective(checker: Checker, call: ObservedCall) -> None:
    if called_from(gather):  # The GPU is starting, which on other PEs may happen within an allocation.
        call.run()
        return
    entered = checker.log.latest
    _sync(checker, call)
    source, target, team = (
        call.array("source"),
        require_array(call.given["target"], "target"),
        call.given.get("team") or TEAM_WORLD,
    )
    sent, received = _collective_counts(call, source, target, team.n_pes())
    sends = source is not None and call.given.get("root", team.my_pe()) == team.my_pe()
    read = regions_of(source, sent) if sends else []
    written = regions_of(target, received)
    checker.touch(call.site, read, writing=False)
    checker.touch(call.site, written, writing=True)
    if not on_gpu(target):  # On a stream, the call may have yet to run.
        unchanged = _core.COLLECTIVES[call.name].rooted and read == written
        checker.note_operands(entered, call.site, read, [] if unchanged else written)


def _collective_counts(
    call: ObservedCall, source: Array | None, target: Array, members: int
) -> tuple[int, int]:
    """How many elements of the source and of the target take part; for collect's target, at least."""
    shape = _core.COLLECTIVES[call.name]
    sources = members if shape.block_per_receiver else 1
    targets = members if shape.block_per_sender else 1
    if (block := call.size()) is None:
        values = as_source(call.given["source"], target.dtype) if source is None else source
        block = values.size // sources
    return block * sources, block * targets


def _operation(checker: Checker, call: ObservedCall) -> Any:
    """The rule for the operations of pyshmem.ops."""
    operands = [*((None, operand) for operand in call.args), *call.keywords.items()]
    teams = (operand.team for _, operand in operands if hasattr(operand, "bounds"))
    result = _sync_team(checker, call, next(teams, call.keywords.get("team")))
    for name, operand in operands if checker.buffers else ():
        if exports_memory(local := getattr(operand, "local", operand)):
            checker.touch(call.site, regions_of(as_array(local)), writing=name == "out")
    return result


def _dispatcher_call(checker: Checker, call: ObservedCall) -> Any:
    """The rule for dispatch and combine. With `wait=False`, they promise no order between the PEs."""
    waits = call.keywords.get("wait", True)
    result = _sync_team(checker, call, call.args[0].team) if waits else call.run()
    for operand in (*call.args, *call.keywords.values()) if checker.buffers else ():
        if exports_memory(operand):
            checker.touch(call.site, regions_of(as_array(operand)), writing=False)
    return result


def _not_collective(checker: Checker, call: ObservedCall) -> Any:
    """The call concerns this PE alone, and orders nothing."""
    return call.run()


def _allocate(checker: Checker, call: ObservedCall) -> Any:
    array = _sync_team(checker, call, None)
    if (initial := call.array("obj")) is not None:
        checker.touch(call.site, regions_of(initial), writing=False)
    with checker.lock:
        for region in regions_of(array):
            checker.arrays.add(region, call.site)
    if on_gpu(array) and checker.buffers.snapshots is None:
        checker.buffers.snapshots = Snapshots()
    return array


def _ptr(checker: Checker, call: ObservedCall) -> Any:
    view = call.run()
    if view is None or not view.size or call.given["pe"] == checker.job.me:
        return view
    anchor = require_array(call.given["target"], "target").view()  # which the result and its views keep alive
    checker.track_peer_view(anchor)
    return call.function(anchor, call.given["pe"])


def _untracked(checker: Checker, call: ObservedCall) -> Any:
    """The call may complete others and synchronise PEs in ways that no rule follows."""
    checker.log.suspend_race_detection()
    with checker.lock:
        checker.buffers.forget()
    return call.run()


def _rules() -> dict[str, tuple[Rule, tuple[str, ...]]]:
    """Returns each call's rule, with the names of the positional parameters that the rule reads."""
    on_many = [
        f"{verb}_{which}{form}"
        for verb in ("wait_until", "test")
        for which in ("all", "any", "some")
        for form in ("", "_vector")
    ]
    by_signature: list[tuple[Rule, Any, list[str]]] = [
        (transfers.put, _core, ["put", "put_nbi", "put_signal", "put_signal_nbi"]),
        (transfers.get, _core, ["get", "get_nbi"]),
        (transfers.atomic, _core, _core.ATOMICS),
        (indexed.access, indexed_calls, list(_core.INDEXED)),
        (transfers.wait, _core, ["wait_until", "test", "signal_wait_until", "signal_fetch"]),
        (transfers.wait_for_many, waits, on_many),
        (_fence, _core, ["fence"]),
        (_quiet, _core, ["quiet"]),
        (_pe_quiet, _core, ["pe_quiet"]),
        (_sync, _core, ["sync", "sync_all"]),
        (_collective, _core, list(_core.COLLECTIVES)),
    ]
    by_hand: list[tuple[Rule, tuple[str, ...], str]] = [
        (_quiet, ("ctx",), "Ctx.destroy"),
        (_barrier, (), "barrier_all free"),
        (_sync, ("team",), "Team.split Team.split_strided Team.split_2d Team.destroy"),
        (_team_of, ("pes",), "Team.of"),
        (_alltoallv, ("target", "source", "counts", "team"), "alltoallv"),
        (_dispatcher_call, (), "Dispatcher.dispatch Dispatcher.combine"),
        (_allocate, (), "empty zeros ones full new_signal"),
        (_allocate, ("obj",), "array"),
        (_not_collective, (), "ShardedArray.with_local dry_run"),
        (_ptr, ("target", "pe"), "ptr"),
        (_untracked, (), "CommandBuffer.submit CommandBuffer.end QueuePair.__init__"),
    ]
    return {
        name: (rule, tuple(inspect.signature(getattr(module, name)).parameters))
        for rule, module, names in by_signature
        for name in names
    } | {name: (rule, parameters) for rule, parameters, names in by_hand for name in names.split()}


_RULES = _rules()


def rule_for(name: str) -> tuple[Rule | None, tuple[str, ...]]:
    """Returns the rule and its parameters. A call that is made of other calls has no rule."""
    return _RULES.get(name) or (_operation if name in OPERATIONS else None, ())

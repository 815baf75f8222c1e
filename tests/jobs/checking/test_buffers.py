"""One PE's operands of _nbi calls, touched before quiet."""

import weakref

import numpy
import pytest

import pyshmem as shmem
from pyshmem import ops
from pyshmem._check import buffers
from tests.jobs.checking.helpers import finds, wrong_and_fixed


@pytest.fixture
def a(device):
    return shmem.zeros(8, "int64", device=device)


@wrong_and_fixed
@pytest.mark.parametrize("ending", ["quiet", "barrier_all", "free", "destroy"])
def test_a_source_is_changed(a, xp, right, ending, fixed):
    source, ctx = xp.arange(8), shmem.Ctx() if ending == "destroy" else None
    end = {"free": lambda: shmem.free(a), "destroy": ctx and ctx.destroy}.get(ending)  # B
    shmem.put_nbi(a, source, right, ctx=ctx)  # A
    shmem.quiet(ctx) if fixed else shmem.fence(ctx)
    source[5] = -1
    with finds("a source was changed before quiet", unless=fixed):
        (end or getattr(shmem, ending))()  # B


@wrong_and_fixed
def test_only_the_elements_that_travel_count(a, device, xp, right, fixed):
    source, signal = xp.arange(24).reshape(4, 6), shmem.new_signal(device=device)
    shmem.put_signal_nbi(a, source[::-1, ::2], right, signal, 1, shmem.SIGNAL_SET, size=5)  # A
    source[:, 1::2] = source[:2] = source[2, 4 if fixed else 2] = -1
    with finds("a source was changed", unless=fixed):
        shmem.quiet()  # B


@wrong_and_fixed
def test_a_source_is_refilled_for_another_put(a, right, fixed):
    source = numpy.zeros(4, "int64")
    shmem.put_nbi(a[:4], source, right)  # A
    if fixed:
        shmem.quiet()
    source[:] = 1
    with finds("a source was changed", unless=fixed):
        shmem.put_nbi(a[4:], source, right)  # B
    shmem.quiet()


@wrong_and_fixed
def test_a_source_is_overwritten_by_a_get(a, xp, right, fixed):
    source = xp.zeros(4, "int64")
    shmem.put_nbi(a[:4], source, right)  # A
    if fixed:
        shmem.quiet()
    with finds("a source was overwritten before quiet", unless=fixed):
        shmem.get(source, a[4:], right)  # B


@wrong_and_fixed
def test_pe_quiet_frees_only_what_goes_to_those_pes(a, me, right, fixed):
    own, shared = numpy.zeros(2, "int64"), numpy.zeros(2, "int64")
    shmem.put_nbi(a[:2], own, me)
    for place, pe in ((a[2:4], me), (a[4:6], right)):
        shmem.put_nbi(place, shared, pe)  # A
    shmem.pe_quiet([me])
    if fixed:
        shmem.pe_quiet([right])
    own[:] = shared[:] = 1
    with finds("a source was changed", unless=fixed):
        shmem.quiet()  # B


USES = {
    "put": lambda a, result, pe: shmem.put(a[4:], result, pe),  # B
    "iput": lambda a, result, pe: shmem.iput(a[4:], result, pe),  # B
    "sum_reduce": lambda a, result, pe: shmem.sum_reduce(numpy.empty(4, "int64"), result),  # B
    "add_at": lambda a, result, pe: shmem.atomic_add_at(a, [4, 5, 6, 7], result, pe),  # B
    "array": lambda a, result, pe: shmem.array(result),  # B
    "shard": lambda a, result, pe: ops.shard(result),  # B
    "get": lambda a, result, pe: shmem.get(result[1:2], a[:1], pe),  # B
    "broadcast": lambda a, result, pe: shmem.broadcast(result, [1, 2, 3, 4], 0),  # B
}


@wrong_and_fixed
@pytest.mark.parametrize("use", USES)
def test_a_result_is_used(a, xp, right, use, fixed):
    result, ctx = xp.zeros(4, "int64"), shmem.Ctx()
    shmem.get_nbi(result, a[:4], right, ctx=ctx)  # A
    shmem.quiet(ctx if fixed else None)
    verb = "overwritten" if use in ("get", "broadcast") else "used"
    with finds(f"a result was {verb} before quiet", unless=fixed):
        USES[use](a, result, right)
    ctx.destroy()


@wrong_and_fixed
def test_two_fetches_share_a_result(a, right, fixed):
    old = numpy.zeros(2, "int64")
    shmem.atomic_fetch_add_nbi(old[:1], a[:1], 1, right)  # A
    with finds("a result was overwritten", unless=fixed):
        shmem.atomic_fetch_nbi(old[fixed : fixed + 1], a[:1], right)  # B


def test_what_is_allowed(a, xp, me, right):
    both, values = xp.zeros(8, "int64"), [1, 2]
    shmem.get_nbi(both[::2], a[:4], right)
    shmem.put_nbi(a[4:], both[1::2], right)
    shmem.put_nbi(a[4:], both[1::2], right)
    shmem.barrier_all()
    shmem.put_nbi(a, values, right)
    shmem.put(a[2:4], both[:2], right)
    values[0] = both[0] = 5
    shmem.barrier_all()
    shmem.put_nbi(a[1:], a[:-1], me)


def test_a_source_is_changed_and_dropped(a, right):
    source = numpy.zeros(8, "int64")
    shmem.put_nbi(a, source, right)  # A
    source[0] = 1
    del source
    with finds("a source was changed before quiet"):
        shmem.quiet()  # B


def test_few_temporaries_are_kept_and_none_is_taken_for_what_has_its_address(a, right, monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_HELD", 4 * 64)  # two steps' worth
    sources = []
    for step in range(20):
        source = numpy.full(8, step)
        shmem.put_nbi(a[:4], source[:4], right)
        shmem.get_nbi(numpy.empty(8, "int64")[:4], a[4:], right)
        sources.append(weakref.ref(source))
        del source
    if shmem.transport(right) == "direct" and isinstance(a, numpy.ndarray):
        assert sum(source() is not None for source in sources) == 2
    source = numpy.zeros(8, "int64")
    shmem.put_nbi(a[:4], source[:4], right)  # A
    source[0] = 1
    with finds("a source was changed before quiet"):
        shmem.quiet()  # B


def test_bad_arguments_keep_their_errors(a):
    for call, error in [
        (lambda: shmem.put(a, 1, -1), ValueError),
        (lambda: shmem.put(a), TypeError),
        (lambda: shmem.quiet(3), TypeError),
        (lambda: shmem.sync("team"), TypeError),
        (lambda: shmem.sync_all(1), TypeError),
        (lambda: shmem.free(a[1:]), ValueError),
        (lambda: shmem.ptr([1], 0), TypeError),
    ]:
        with pytest.raises(error):
            call()

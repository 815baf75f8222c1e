"""Calls from two PEs on the same bytes, and each way of ordering them."""

import threading
import time

import numpy
import pytest

import pyshmem as shmem
from pyshmem import ops, qp
from tests.jobs.checking.helpers import assert_watching, barrier_finds_race, wrong_and_fixed

SET, ADD = shmem.SIGNAL_SET, shmem.SIGNAL_ADD


@pytest.fixture
def a(device):
    return shmem.zeros(12, "int64", device=device)


@pytest.fixture
def flags(device):
    return shmem.zeros(4, "uint64", device=device)


def read(array, pe, ctx=None):
    shmem.get(numpy.empty(array.shape, array.dtype), array, pe, ctx=ctx)  # B


def test_the_words(a, me):
    if me == 0:
        shmem.put(a[2:4], 1, 2)
    elif me == 1:
        shmem.atomic_inc(a[3:4], 2)
    with pytest.raises(shmem.RaceError) as caught:
        shmem.barrier_all()
    lines = [line.partition(" at /")[0] for line in str(caught.value).splitlines()]
    assert lines == [
        "nothing orders two calls on PE 2's copy of the array from zeros",
        "  PE 0 writes bytes 16 to 31 in put",
        "    shmem.put(a[2:4], 1, 2)",
        "  PE 1 atomically updates bytes 24 to 31 in atomic_inc",
        "    shmem.atomic_inc(a[3:4], 2)",
    ]


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ("put(a[::2], 1, 2)", "put(a[1::2], 1, 2)", True),
        ("put(a[::2], 1, 2)", "put(a[1::3], 1, 2)", False),
        ("put(a, 1, 2)", "put(a, 1, 0)", True),
        ("put(a, [1, 2], 2)", "put(a[2:], 1, 2)", True),
        ("put(a, [1, 2, 3], 2)", "put(a[2:], 1, 2)", False),
        ("put(a.reshape(3, 4).T, 1, 2, size=4)", "put(a[5:8], 1, 2)", True),
        ("put(a.reshape(3, 4).T, 1, 2, size=5)", "put(a[5:8], 1, 2)", False),
        ("iput(a, [1, 2, 3], 2, tst=4)", "iput(a[1:], [1, 2, 3], 2, tst=4)", True),
        ("iput(a, [1, 2, 3], 2, tst=4)", "iget(b, a[2:], 2, sst=3)", False),
        ("get(b, a, 2)", "get_nbi(b, a, 2)", True),
        ("put(a, 1, 1)", "put(b, a, 2)", False),  # a symmetric source
        ("get(b, a, 1)", "get(a, b, 2)", False),  # a symmetric target
        ("atomic_add(a[:1], 1, 2)", "atomic_swap(a[:1], 1, 2)", True),
        ("atomic_fetch(a[:1], 2)", "get(b, a, 2)", True),
        ("atomic_fetch(a[:1], 2)", "put(a, 1, 2)", False),
        ("atomic_add(a[:1], 1, 2)", "get(b, a, 2)", False),
        ("atomic_add_at(a, [1, -1], 1, [2, 0])", "put(a[2:], 1, 2)", True),
        ("atomic_add_at(a, [1, -1], 1, [0, 2])", "put(a[2:], 1, 2)", False),
        ("put_at(a.reshape(4, 3), [0, 2], 1, 2)", "get_at(a, [3, 5, -1], 2)", True),
        ("put_at(a.reshape(4, 3), [0, 2], 1, 2)", "get_at(a, [3, 8, -1], 2)", False),
        ("get_at(a, [1, 2] * 5000, 2)", "put(a[3:], 1, 2)", True),
        ("get_at(a, [1, 2] * 5000, 2)", "put(a, 1, 2)", False),
        ("atomic_xor_at(a, [1], 1, 2)", "atomic_swap_at(a, [1], 1, 2)", True),
        ("atomic_compare_swap_at(a, [1], 5, 1, 2)", "get(b, a, 2)", True),
        ("ibput(a, 1, 2, tst=4, bsize=2)", "ibget(b, a[2:], 2, 4, 4, 2)", True),
        ("ibput(a, 1, 2, tst=4, bsize=3)", "ibget(b, a[2:], 2, 4, 4, 2)", False),
    ],
)
def test_what_conflicts(a, device, me, first, second, apart):
    names = {**vars(shmem), "a": a, "b": shmem.zeros(12, "int64", device=device)}
    if me < 2:
        exec(compile("\n" * me + (first, second)[me], "case", "exec"), names)
    if not apart:
        with pytest.raises(shmem.RaceError, match=r"PE 0 .* at case:1\n  PE 1 .* at case:2$"):
            shmem.barrier_all()


MEETINGS = {
    "sync_all": lambda xp: shmem.sync_all(),
    "sum_reduce": lambda xp: shmem.sum_reduce(xp.zeros(1), xp.ones(1)),
    "allocation": lambda xp: shmem.zeros(1),
    "split": lambda xp: shmem.TEAM_WORLD.split_strided().destroy(),
    "Team.of": lambda xp: shmem.Team.of(iter([1, 2, 0])),
    "split by color": lambda xp: shmem.TEAM_WORLD.split(None),
    "alltoallv": lambda xp: shmem.alltoallv(xp.zeros(3), xp.ones(3), [1, 1, 1]),
    "operation": lambda xp: ops.shard(numpy.ones(3)).gather(),
}


@wrong_and_fixed
@pytest.mark.parametrize("meeting", MEETINGS)
def test_a_meeting_completes_nothing(a, xp, me, meeting, fixed):
    if me == 0:
        shmem.put(a, 1, 2)  # A
        shmem.quiet() if fixed else shmem.fence()
    MEETINGS[meeting](xp)
    if me == 1:
        read(a, 2)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_team_orders_its_members(a, me, fixed):
    with shmem.TEAM_WORLD.split_strided(2, -1, 2) as team:
        if me == 2:
            with team.create_ctx() as ctx:
                shmem.put(a, 1, 1, ctx=ctx)  # A
        if team:
            team.sync()
        if me == (1 if fixed else 0):
            read(a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_pe_quiet_completes_no_other_pes_calls(a, me, fixed):
    if me == 0:
        shmem.put(a, 1, 2)  # A
        shmem.pe_quiet(iter([1, 2 if fixed else 0]))
    shmem.sync_all()
    if me == 1:
        read(a, 2)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
@pytest.mark.parametrize("count", [1, 2000])
def test_a_fetch_by_index_sees_a_flag(a, flags, me, count, fixed):
    if me == 0:
        shmem.put(a, 1, 2)  # A
        if fixed:
            shmem.quiet()
        shmem.atomic_inc(flags[1:2], 1)
    elif me == 1:
        while not shmem.atomic_fetch_add_at(flags, [1] * count, 0, 1).any():
            time.sleep(0.001)
        read(a, 2)
    barrier_finds_race(unless=fixed)


RAISE = {
    "atomic": lambda flag, pe: shmem.atomic_set(flag, 1, pe),
    "put": lambda flag, pe: shmem.put(flag, 1, pe),
    "signal": lambda flag, pe: shmem.put_signal(flag, 0, pe, flag, 1, ADD, size=0),
    "add_at": lambda flag, pe: shmem.atomic_add_at(flag, [0], 1, pe),
    "put_at": lambda flag, pe: shmem.put_at(flag, [0] * 2000, 1, pe),
    "signal_set": lambda flag, pe: shmem.signal_set(flag, 1, pe),
    "signal_add": lambda flag, pe: shmem.signal_add(signal=flag, value=1, pe=pe),
}
LOOK = {
    "wait_until": lambda flags: shmem.wait_until(flags[1:2], "==", 1) is None,
    "test": lambda flags: shmem.test(flags[1:2], ">", 0),
    "signal_fetch": lambda flags: shmem.signal_fetch(flags[1:2]),
    "wait_until_any": lambda flags: shmem.wait_until_any(flags, "!=", 0) == 1,
    "test_some": lambda flags: shmem.test_some(flags, "==", 1),
    "test_all": lambda flags: shmem.test_all_vector(flags, "==", numpy.array([0, 1, 0, 0], "uint64")),
}


@wrong_and_fixed
@pytest.mark.parametrize(
    ("how", "look"), [*((how, "wait_until") for how in RAISE), *(("put", look) for look in list(LOOK)[1:])]
)
def test_a_flag_needs_a_fence(a, flags, me, how, look, fixed):
    if me == 0:
        shmem.put(a, 1, 1)  # A
        if fixed:
            shmem.fence()
        RAISE[how](flags[1:2], 1)
        shmem.quiet()
    elif me == 1:
        while not LOOK[look](flags):
            pass
        shmem.put(flags[1:2], 0, 1)
        read(a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_an_nbi_fetch_sees_what_is_written_before_its_quiet(a, flags, me, fixed):
    if me == 0:
        time.sleep(0.05)
        shmem.put(a, 1, 1)  # A
        if fixed:
            shmem.fence()
        shmem.atomic_set(flags[:1], 1, 1)
    elif me == 1:
        shmem.atomic_fetch_nbi(numpy.zeros(1, flags.dtype), flags[:1], 1)
        while not flags[0]:  # A plain load orders nothing.
            time.sleep(0.001)
        shmem.quiet()
        read(a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_third_pe_needs_a_quiet(a, flags, me, fixed):
    if me == 0:
        shmem.put(a, 1, 1)  # A
        shmem.quiet() if fixed else shmem.fence()
        shmem.atomic_set(flags[:1], 1, 2)
    elif me == 2:
        shmem.wait_until(flags[:1], "==", 1)
        read(a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_signal_announces_its_own_data_and_can_be_passed_on(a, flags, me, fixed):
    if me == 0:
        shmem.put(a[:6], 1, 1)  # A
        shmem.put_signal(a[6:], 1, 1, flags[:1], 1, SET)
    else:
        shmem.signal_wait_until(flags[:1], "==", 1)
        shmem.atomic_set(flags[:1], 1, 2) if me == 1 else read(a[6:] if fixed else a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_buffer_is_reused_after_an_acknowledgement(a, flags, me, fixed):
    for step in range(1, 6):
        if me == 0:
            shmem.put_signal(a, step, 1, flags[:1], step, SET)  # A
            shmem.wait_until(flags[1:2], ">=", step)
        elif me == 1:
            shmem.wait_until(flags[:1], ">=", step)
            shmem.get_nbi(numpy.empty(12, "int64"), a, 1)  # B
            if fixed:
                shmem.quiet()
            shmem.atomic_set(flags[1:2], step, 0)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_the_last_element_is_no_flag(a, me, fixed):
    if me == 0:
        shmem.put(a, 1, 1)  # A
    elif me == 1:
        shmem.wait_until_all(a if fixed else a[-1:], "==", 1)
        read(a, 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_atomics_hand_over(a, flags, me, fixed):
    if me == 0:
        shmem.put(a, 1, 2)  # A
        if fixed:
            shmem.fence()
        shmem.atomic_inc(flags[:1], 2)
    elif me == 1:
        while shmem.atomic_compare_swap(flags[:1], 1, 2, 2) != 1:
            pass
        read(a, 2)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_lock_completes_the_default_context(a, me, fixed):
    lock, ctx = shmem.Lock(), shmem.Ctx()
    for _ in range(3):
        with lock:
            if me == 0:
                shmem.put(a, 1, 2, ctx=None if fixed else ctx)  # A
            elif me == 1:
                read(a, 2)
        shmem.sync_all()
    barrier_finds_race(unless=fixed)
    ctx.destroy()


def test_free_reports_too_and_a_new_array_is_a_new_place(device, me):
    for turn in range(6):
        a = shmem.zeros(12, "int64", device=device)
        if me == turn % 3:
            shmem.put(a, 1, 2)
        del a
    a = shmem.zeros(1, device=device)
    shmem.barrier_all()
    shmem.put(a, 1, 0)
    with pytest.raises(shmem.RaceError):
        shmem.free(a)


@wrong_and_fixed
def test_a_command_buffer_on_the_cpu_is_followed(me, fixed):
    a, commands = shmem.zeros(4), shmem.CommandBuffer(device="cpu")
    if me == 0:
        commands.put(a, 1, 2)
    if fixed:
        commands.collective("sync")
    commands.end()
    commands.submit().wait()  # A
    if me == 1:
        read(a, 2)
    barrier_finds_race(unless=fixed)


@pytest.mark.parametrize("door", ["ptr", "queue pair"])
def test_silence_where_pes_may_have_synchronised_unseen(me, door):
    a, flag = shmem.zeros(4), shmem.zeros(1, "int64")
    if me == 0:
        shmem.put(a, 1, 2)
        shmem.quiet()
        if door == "queue pair":
            with qp.QueuePair(1) as pair:
                pair.put_nbi(flag, 1)
        elif (view := shmem.ptr(flag, 1)) is not None:
            view[0] = 1
            del view
        else:
            shmem.put(flag, 1, 1)
    elif me == 1:
        shmem.wait_until(flag, "==", 1)
        read(a, 2)
    assert_watching()


def test_a_thread_may_wait_across_a_barrier(me):
    a, flag = shmem.zeros(4), shmem.zeros(1, "int64")
    thread = threading.Thread(target=lambda: (shmem.wait_until(flag, "==", 1), read(a, 1)))
    if me == 1:
        thread.start()
    shmem.barrier_all()
    if me == 0:
        shmem.put(a, 1, 1)
        shmem.fence()
        shmem.put(flag, 1, 1)
    shmem.barrier_all()
    if me == 1:
        thread.join()
    assert_watching()

"""A beginner's mistakes with NumPy and collectives. Each is found whichever of its two sides comes first."""

import contextlib
import time

import numpy
import pytest

import pyshmem as shmem
from tests.jobs.checking.helpers import barrier_finds_race, finds, wrong_and_fixed

SET, ADD = shmem.SIGNAL_SET, shmem.SIGNAL_ADD


@pytest.fixture
def a():
    return shmem.zeros(6, "int64")


@pytest.fixture
def flag():
    return shmem.new_signal()


@pytest.fixture(params=[0, 1], ids=["0-late", "1-late"])
def delay(request, me):
    return lambda: time.sleep(0.01 if me == request.param else 0)


def test_the_words(a, me):
    if me == 0:
        shmem.put(a[2:4], 1, 1)
    elif me == 1:
        a[[0, 3]].sum()
    with pytest.raises(shmem.RaceError) as caught:
        shmem.barrier_all()
    assert [line.partition(" at /")[0] for line in str(caught.value).splitlines()] == [
        "nothing orders two calls on PE 1's copy of the array from zeros",
        "  PE 0 writes bytes 16 to 31 in put",
        "    shmem.put(a[2:4], 1, 1)",
        "  PE 1 reads some of bytes 0 to 31 in NumPy",
        "    a[[0, 3]].sum()",
    ]


@wrong_and_fixed
def test_no_barrier_before_reading(a, right, delay, fixed):
    delay()
    shmem.put(a, 1, right)  # A
    if fixed:
        shmem.barrier_all()
    str(a)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
@pytest.mark.parametrize("instead", ["quiet", "sync_all"])
def test_half_a_barrier_before_reading(a, right, instead, fixed):
    shmem.put(a, 1, right)  # A
    for half in ("quiet", "sync_all") if fixed else (instead,):
        getattr(shmem, half)()
    numpy.array(a)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_reading_before_the_wait(a, flag, me, delay, fixed):
    delay()
    if me == 0:
        shmem.put_signal(a, 1, 1, flag, 1, SET)  # A
    elif me == 1:
        if fixed:
            shmem.wait_until(flag, "==", 1)
        numpy.empty(6)[:] = a  # B
        shmem.wait_until(flag, "==", 1)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_no_fence_before_the_flag(a, flag, me, delay, fixed):
    delay()
    if me == 0:
        shmem.put(a, 1, 1)  # A
        if fixed:
            shmem.fence()
        shmem.atomic_set(flag, 1, 1)
    elif me == 1:
        shmem.wait_until(flag, "==", 1)
        a.sum()  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_no_quiet_before_telling_a_third_pe(a, flag, me, fixed):
    if me == 0:
        shmem.put(a, 1, 1)  # A
        shmem.quiet() if fixed else shmem.fence()
        shmem.atomic_set(flag, 1, 2)
    else:
        shmem.wait_until(flag, "==", 1)
        shmem.atomic_set(flag, 1, 1) if me == 2 else a.tolist()  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_polling_with_a_plain_load(flag, me, fixed):
    if me == 0:
        shmem.put(flag, 1, 1)  # A
    elif me == 1:
        while not (shmem.test(flag, "==", 1) if fixed else flag[0]):  # B
            time.sleep(0.001)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_zeroing_what_a_peer_may_have_put_to(a, right, delay, fixed):
    """The stores may change no byte."""
    delay()
    a[:] = 0  # A
    if fixed:
        shmem.barrier_all()
    shmem.put(a, 0, right)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_no_barrier_between_filling_and_a_peers_get(a, me, right, delay, fixed):
    delay()
    a.fill(me)  # A
    if fixed:
        shmem.barrier_all()
    shmem.get(numpy.empty(6, "int64"), a, right)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_changing_what_a_peer_may_still_get(a, right, delay, fixed):
    delay()
    shmem.get(numpy.empty(6, "int64"), a, right)  # A
    if fixed:
        shmem.sync_all()
    a += 1  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_adding_to_ones_own_counter_without_an_atomic(a, me, delay, fixed):
    delay()
    if me or fixed:
        shmem.atomic_inc(a[:1], 0)  # A
    else:
        a[0] += 1  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_reading_a_counter_before_all_have_added(a, me, delay, fixed):
    delay()
    shmem.atomic_inc(a[:1], 0)  # A
    if fixed:
        shmem.barrier_all()
    int(a[0])  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_resetting_a_flag_that_may_be_raised_again(flag, me, fixed):
    if me == 0:
        shmem.atomic_inc(flag, 1)
    elif me == 1:
        shmem.wait_until(flag, ">=", 1)
    shmem.sync_all()
    if me == 1:
        flag[0] = 0  # A
    if fixed:
        shmem.sync_all()
    if me == 0:
        shmem.atomic_inc(flag, 1)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
@pytest.mark.parametrize("cure", ["second barrier", "second buffer"])
def test_one_barrier_a_step(right, cure, fixed):
    buffers = shmem.zeros((2, 4))

    def step(buffer):
        shmem.put(buffer, 1, right)  # A
        shmem.barrier_all()
        buffer.mean()  # B
        if fixed and cure == "second barrier":
            shmem.barrier_all()

    with finds("nothing orders two calls", unless=fixed):
        for number in range(4):
            step(buffers[number % 2 if fixed and cure == "second buffer" else 0])


def bare_signal_wait(flag, value):
    shmem.signal_wait_until(flag, ">=", value)


WAITS = {
    "wait_until": lambda flag, value: shmem.wait_until(flag, ">", value - 1),
    "wait_until_all": lambda flag, value: shmem.wait_until_all(flag, ">=", value),
    "signal_wait_until": bare_signal_wait,
}


@wrong_and_fixed
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("sigop", [SET, ADD], ids=["set", "add"])
def test_a_producer_does_not_wait_for_its_consumer(a, flag, me, delay, wait, sigop, fixed):
    delay()
    for step in range(1, 4):
        if me == 0:
            shmem.put_signal(a, step, 1, flag, step if sigop is SET else 1, sigop)  # A
            shmem.fence()
            if fixed:
                WAITS[wait](flag, step)
        elif me == 1:
            WAITS[wait](flag, step)
            a.copy()  # B
            if fixed:
                shmem.atomic_set(flag, step, 0)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_waiting_for_one_of_two_senders(a, flag, me, delay, fixed):
    delay()
    if me == 1:
        shmem.wait_until(flag, ">=", 2 if fixed else 1)
        a.sum()  # A
    else:
        shmem.put_signal(a[me : me + 1], 1, 1, flag, 1, ADD)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_stencil_reaches_into_the_halo_too_soon(right, fixed):
    u = shmem.zeros((5, 6))
    shmem.put(u[:, 0], 1, right)  # A
    first = 2 if fixed else 1
    u[:, first:-1] = u[:, first - 1 : -2] + u[:, first + 1 :]  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_plain_update_outside_the_lock(a, me, fixed):
    lock = shmem.Lock()
    with lock if me or fixed else contextlib.nullcontext():
        if me == 0:
            a[0] += 1  # A
        elif me == 1:
            shmem.put(a[:1], 7, 0)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
@pytest.mark.parametrize("where", ["private", "symmetric"])
def test_no_quiet_before_reading_a_get(a, right, where, fixed):
    result = (numpy if where == "private" else shmem).zeros(8, "int64")
    earlier_view = result[5:]
    shmem.get_nbi(result[:6], a, right)  # A
    shmem.quiet() if fixed else shmem.fence()
    with finds("a result was used before quiet", unless=fixed):
        earlier_view.max()  # B


@wrong_and_fixed
def test_no_quiet_before_reading_a_fetch(a, right, fixed):
    old = numpy.zeros((), "int64")
    shmem.atomic_fetch_add_nbi(old, a[:1], 1, right)  # A
    if fixed:
        shmem.quiet()
    with finds("a result was used before quiet", unless=fixed):
        int(old)  # B


@wrong_and_fixed
def test_a_source_is_reused_before_quiet(a, right, fixed):
    source = numpy.ones(6, "int64")
    shmem.put_nbi(a, source, right)  # A
    if fixed:
        shmem.quiet()
    source *= 2
    with finds("a source was changed before quiet", unless=fixed):
        shmem.quiet()  # B


@wrong_and_fixed
def test_a_bytearray_is_reused_before_quiet(right, fixed):
    source = bytearray(4)
    shmem.put_nbi(shmem.zeros(4, "uint8"), source, right)  # A
    if fixed:
        shmem.quiet()
    source[0] = 1
    with finds("a source was changed before quiet", unless=fixed):
        shmem.quiet()  # B


# Each with the last element of `source`, and of `target`, that it uses on PE 1.
COLLECTIVES = {
    "sum_reduce": (lambda target, source: shmem.sum_reduce(target, source, size=2), 1, 1),  # B
    "broadcast": (lambda target, source: shmem.broadcast(target[:3], source[:3], 1), 2, 2),  # B
    "fcollect": (lambda target, source: shmem.fcollect(target, source[:1]), 0, 2),  # B
    "alltoall": (lambda target, source: shmem.alltoall(target, source, size=1), 2, 2),  # B
    "reduce_scatter": (lambda target, source: shmem.reduce_scatter(target[:1], source[:3]), 2, 0),  # B
    "sum_inscan": (lambda target, source: shmem.sum_inscan(target, source, size=2), 1, 1),  # B
    "alltoallv": (lambda target, source: shmem.alltoallv(target, source, [0, 1, 1]), 1, 2),  # B
}


@wrong_and_fixed
@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("case", ["source before", "source after", "target before", "target after"])
def test_a_put_meets_a_collectives_operand(a, me, name, case, fixed):
    """The twin puts to the next element, which the collective leaves alone."""
    (collective, last_read, last_written), target = COLLECTIVES[name], shmem.zeros(6, "int64")
    place = a[last_read + fixed :] if "source" in case else target[last_written + fixed :]
    if "after" in case:
        collective(target, a)
    if me == 0:
        shmem.put(place, 1, 1)  # A
    if "before" in case:
        collective(target, a)
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_quiet_does_not_order_a_put_before_a_reduction(a, right, fixed):
    shmem.put(a, 1, right)  # A
    shmem.barrier_all() if fixed else shmem.quiet()
    shmem.sum_reduce(numpy.empty(6, "int64"), a)  # B
    barrier_finds_race(unless=fixed)


@wrong_and_fixed
def test_a_peers_target_is_fetched_as_soon_as_a_collective_returns(a, right, fixed):
    shmem.sum_reduce(a, numpy.ones(6, "int64"))  # A
    if fixed:
        shmem.sync_all()
    shmem.get(numpy.empty(6, "int64"), a, right)  # B
    barrier_finds_race(unless=fixed)


def test_a_broadcast_in_place_leaves_the_roots_array_alone(a):
    shmem.broadcast(a, a, 0)
    shmem.get(numpy.empty(6, "int64"), a, 0)


def test_a_load_of_a_signal_that_is_waited_on_is_no_race(flag, me):
    if me:
        shmem.atomic_inc(flag, 0)
    else:
        shmem.wait_until(flag, ">=", 1)
        assert flag[0] >= 1


def test_a_read_between_two_equal_waits_follows_the_first(a, flag, me):
    if me == 0:
        shmem.put_signal(a, 1, 1, flag, 1, SET)
    elif me == 1:
        for _ in range(3):
            shmem.wait_until(flag, "==", 1)
            assert a.all()


def test_a_loop_may_poll_a_counter(a, me):
    shmem.atomic_inc(a[:1], 0)
    while me == 0 and a[0] < 3:
        time.sleep(0.001)


@pytest.mark.parametrize("sigop", [SET, ADD], ids=["set", "add"])
def test_a_consumer_may_read_as_much_as_its_wait_returns(a, flag, me, delay, sigop):
    delay()
    if me == 0:
        for i in range(a.size):
            shmem.put_signal(a[i : i + 1], 1, 1, flag, i + 1 if sigop is SET else 1, sigop)
            shmem.fence()
    elif me == 1:
        count = shmem.signal_wait_until(flag, ">=", 1)
        assert a[:count].all()


def test_either_signal_will_do_if_one_follows_from_the_other(a, flag, me, delay):
    delay()
    if me == 0:
        shmem.put_signal(a, 1, 1, flag, 1, ADD)
        shmem.quiet()
        shmem.atomic_inc(flag, 2)
    else:
        shmem.wait_until(flag, ">=", 1)
        shmem.atomic_inc(flag, 1) if me == 2 else a.sum()


def test_a_flag_may_be_reset_without_a_wait(a, flag, me, delay):
    if me == 0:
        shmem.atomic_set(flag, 1, 1)
        shmem.quiet()
    shmem.sync_all()
    flag[0] = 0
    shmem.sync_all()
    delay()
    if me == 0:
        shmem.put_signal(a, 1, 1, flag, 1, SET)
    elif me == 1:
        shmem.wait_until(flag, "==", 1)
        assert a.all()

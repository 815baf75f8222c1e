"""The host calls inside numba.njit."""

import contextlib
import gc
import signal
import threading
import time
import weakref

import numba
import numpy as np
import pytest
from numba import njit
from numba.experimental import jitclass
from numba.extending import overload_method, register_jitable

import pyshmem as shmem
import pyshmem.numba
from tests.jobs.kernels import atomics


@njit(nogil=True)
def put(target, source, pe, size=None):
    shmem.put(target, source, pe, size=size)


@njit
def put_nbi(target, source, pe):
    shmem.put_nbi(target, source, pe)


@njit
def get(target, source, pe):
    shmem.get(source=source, target=target, pe=pe)


@njit(nogil=True)
def fetch_add(target, value, pe):
    return shmem.atomic_fetch_add(target, value, pe)


@njit
def wait_holding_the_gil(ivar, value):
    shmem.wait_until(ivar, ">=", value)


def test_a_ring_of_signalled_puts(me, n, left):
    @njit
    def ring(inbox, arrived, read, rounds):
        me, n = shmem.my_pe(), shmem.n_pes()
        total = 0
        for i in range(1, rounds + 1):
            shmem.put_signal(
                inbox, np.full(inbox.size, 100 * i + me), (me + 1) % n, arrived, i, shmem.SIGNAL_SET
            )
            total += shmem.signal_wait_until(arrived, shmem.CMP_EQ, i) * inbox.sum()
            shmem.fence()
            shmem.atomic_inc(read, (me - 1) % n)
            shmem.wait_until(read, shmem.CMP_GE, i)
        shmem.barrier_all()
        return (
            total,
            shmem.signal_fetch(arrived),
            shmem.test(read, "eq", rounds),
            shmem.test(read, "<", rounds),
        )

    for size in (1, 40_000):
        result = ring(shmem.zeros(size, "int64"), shmem.new_signal(), shmem.zeros(1, "int32"), 20)
        assert result == (sum(i * size * (100 * i + left) for i in range(1, 21)), 20, True, False)


@pytest.mark.parametrize(
    "dtype", ["int16", np.dtype([("key", "i8"), ("tag", "u1")])], ids=["int16", "record"]
)
def test_views_move_as_numpy_assigns_them(dtype, me, left, right):
    def values(pe):
        return (
            np.random.default_rng(pe)
            .integers(256, size=(6, 9 * np.dtype(dtype).itemsize), dtype="u1")
            .view(dtype)
        )

    table, random = shmem.zeros((6, 9), dtype), np.random.default_rng(0)
    model = np.zeros((6, 9), dtype)
    for _ in range(20):
        key = tuple(slice(*sorted(random.integers(0, 7, 2))) for _ in range(2))
        step = tuple(slice(None, None, random.choice([-2, -1, 2])) for _ in range(2))
        if model[key][step].flags.forc or model[key][step].size == 0:
            continue  # Each layout would be compiled again.
        put(table[key][step], values(me)[key][step], right)
        model[key][step] = values(left)[key][step]
        shmem.barrier_all()
        fetched = np.zeros((6, 9), dtype)
        get(fetched[key][step], table[key][step], right)
        assert (table == model).all() and (fetched[key][step] == values(me)[key][step]).all()
        shmem.barrier_all()
    assert model.tobytes().strip(b"\0")


def test_numbers_prefixes_and_sizes(me, left, right):
    table = shmem.zeros(8, "int16")
    put(table, 7.0, right)
    shmem.fence()
    put(table, np.arange(3, dtype="int16") + me, right)
    put(table[4:], np.full(4, -1, "int16"), right, 2)
    shmem.barrier_all()
    assert table.tolist() == [left, left + 1, left + 2, 7, -1, -1, 7, 7]


def test_a_put_onto_its_own_source(me):
    table = shmem.array(np.arange(50_000, dtype="int16"))
    put(table[1:], table[:-1], me)
    shmem.quiet()
    assert (table[1:] == np.arange(49_999, dtype="int16")).all()


@njit
def update(table, values, old, pe):
    shmem.atomic_set(table[0, :1], values[0, 0], pe)
    shmem.atomic_add(table[1, :1], values[1, 0], pe)
    shmem.atomic_min(table[2, :1], values[2, 0], pe)
    shmem.atomic_max(table[3, :1], values[3, 0], pe)
    old[0] = shmem.atomic_swap(table[0, 1:], values[0, 1], pe)
    old[1] = shmem.atomic_fetch_add(table[1, 1:], values[1, 1], pe)
    old[2] = shmem.atomic_fetch_min(table[2, 1:], values[2, 1], pe)
    shmem.atomic_fetch_max_nbi(old[3:4], table[3, 1:], values[3, 1], pe)
    if table.dtype.kind != "f":
        shmem.atomic_and(table[4, :1], values[4, 0], pe)
        shmem.atomic_or(table[5, :1], values[5, 0], pe)
        shmem.atomic_xor(table[6, :1], values[6, 0], pe)
        old[4] = shmem.atomic_fetch_and(table[4, 1:], values[4, 1], pe)
        old[5] = shmem.atomic_fetch_or(table[5, 1:], values[5, 1], pe)
        old[6] = shmem.atomic_fetch_xor(table[6, 1:], values[6, 1], pe)
    shmem.quiet()


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32"])
def test_atomics_agree_with_numpy(dtype, me, right):
    before, values = atomics.operands(dtype, (7, 2), 1)
    table, old = shmem.array(before), before[:, 1].copy()
    old[:4] = 0
    update(table, values, old, right)
    shmem.barrier_all()
    assert (table == atomics.expected(before, values)).all() and (old == before[:, 1]).all()


def test_threads_lose_no_update_and_no_count(n):
    @njit(parallel=True)
    def count(counters, rounds):
        for _ in numba.prange(rounds):
            shmem.atomic_inc(counters[:1], 0)
            while True:
                seen = shmem.atomic_fetch(counters[1:], 0)
                if shmem.atomic_compare_swap(counters[1:], seen, seen + 1, 0) == seen:
                    break

    counters, before = shmem.zeros(2, "int64"), shmem.stats()["atomics"]
    count(counters, 200)
    shmem.barrier_all()
    assert shmem.stats()["atomics"] - before >= 600
    assert [fetch_add(counters[i : i + 1], 0, 0) for i in range(2)] == [200 * n] * 2


def wait_for(flag, cmp, value):
    shmem.wait_until(flag, cmp, value)


@overload_method(numba.types.Array, "awaited")
def awaited(flag, cmp, value):
    return wait_for


@jitclass([("flag", numba.int64[::1])])
class Channel:
    def __init__(self, flag):
        self.flag = flag

    def wait(self, cmp, value):
        shmem.wait_until(self.flag, cmp, value)


WAITS = {
    "itself": lambda: shmem.wait_until,
    "njit": lambda: njit(wait_for),
    "register_jitable": lambda: register_jitable(wait_for),
    "overload_method": lambda: njit(inline="always")(lambda flag, cmp, value: flag.awaited(cmp, value)),
    "jitclass": lambda: njit(inline="always")(lambda channel, cmp, value: channel.wait(cmp, value)),
}


@pytest.mark.parametrize("through", WAITS)
def test_a_parallel_loop_loads_only_after_its_wait(through, me):
    wait = WAITS[through]()

    @njit(parallel=True)
    def receive(inbox, flag, seen):
        for i in numba.prange(1):
            seen[i, 0] = inbox[i]
            wait(flag, shmem.CMP_GE, 1)
            seen[i, 1], seen[i, 2] = inbox[i], inbox[1]

    def send():
        shmem.put(inbox, 7, me)
        shmem.fence()
        shmem.atomic_set(flag, 1, me)

    inbox, flag, seen = shmem.zeros(2, "int64"), shmem.zeros(1, "int64"), np.zeros((1, 3), "int64")
    operands = inbox, Channel(flag) if through == "jitclass" else flag, seen
    receive.compile(tuple(map(numba.typeof, operands)))
    timer = threading.Timer(0.05, send)
    timer.start()
    receive(*operands)
    timer.join()
    assert seen[0, 1:].tolist() == [7, 7]


def test_signals_alone_and_waits_on_many(me, n):
    @njit
    def meet(flags, count, last):
        for pe in range(shmem.n_pes()):
            shmem.signal_set(flags[shmem.my_pe() : shmem.my_pe() + 1], shmem.my_pe() + 1, pe)
            shmem.signal_add(count, 2, pe)
        shmem.wait_until_all(flags, ">", 0)
        shmem.signal_wait_until(count, "==", 2 * flags.size)
        values = np.arange(1, flags.size + 1).astype(np.uint64)
        return (
            shmem.wait_until_some_vector(flags, "==", values),
            shmem.wait_until_any(flags, ">", 0, status=~last),
            shmem.wait_until_any(flags[:0], ">", 0),
            shmem.test_some(flags, "<", 1),
            shmem.test_any_vector(flags, "==", values, ~last),
            shmem.test_all(flags, "<", flags.size),
            shmem.test_all(flags, "<", flags.size, last),
        )

    result = meet(shmem.zeros(n, "uint64"), shmem.new_signal(), np.arange(n) == n - 1)
    assert result == (list(range(n)), n - 1, None, [], n - 1, False, True)
    with pytest.raises(ValueError, match=f"the status must have {n} elements, not {n + 1}"):
        meet(shmem.zeros(n, "uint64"), shmem.new_signal(), np.zeros(n + 1, bool))


def test_pending_operands_outlive_their_last_use(me, left, right):
    @njit
    def send(rows, me, pe):
        for i in range(len(rows)):
            shmem.put_nbi(rows[i], np.full(rows.shape[1], 100 * i + me), pe)

    @njit
    def fetch(target, source, pe):
        shmem.get_nbi(target, source, pe)
        shmem.quiet()

    rows = shmem.zeros((50, 4096), "int64")
    send(rows, me, right)
    shmem.barrier_all()
    assert (rows == 100 * np.arange(50)[:, None] + left).all()
    fetched = np.zeros(4096, "int64")
    fetch(fetched, rows[7], right)
    assert (fetched == 700 + me).all()
    watch = weakref.ref(fetched)
    del fetched
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("complete", [shmem.quiet, shmem.barrier_all])
def test_pythons_calls_release_a_pending_operand(complete, right):
    table, source = shmem.zeros(4096), np.ones(4096)
    put_nbi(table, source, right)
    watch = weakref.ref(source)
    del source
    complete()
    assert watch() is None


def test_a_view_of_some_fields_is_refused_but_padding_is_not(right):
    fields = [("tag", "u1"), ("key", "i8"), ("count", "i8")]
    table, ones = shmem.zeros(2, np.dtype(fields, align=True)), np.ones(2, np.dtype(fields, align=True))
    with pytest.raises(numba.TypingError, match="gaps that may hold other fields"):
        put(table[["tag", "count"]], ones[["tag", "count"]], right)
    put(table, ones, right)
    shmem.barrier_all()
    assert (table == ones).all()


def test_errors_are_pythons_own(n):
    table, freed, private = shmem.zeros(4, "int16"), shmem.zeros(4, "int16"), np.zeros(4, "int16")
    words = shmem.zeros(2, "uint32")
    put(freed, private, 0, 0)
    shmem.free(freed)
    calls = [
        (put, table, private, n),
        (put, table, private, -1),
        (put, table, private, 2**32),
        (put, private, private, 0),
        (put, freed, private, 0),
        (put, np.lib.stride_tricks.as_strided(table, (5,)), np.zeros(5, "int16"), 0),
        (put, table[:2], private, 0),
        (put, table, private, 0, 5),
        (put, table, np.zeros(4, "uint16"), 0),
        (put, table, 1.5, 0),
        (put, table, 1e6, 0),
        (fetch_add, words, 1, 0),
        (fetch_add, words[2:], 1, 0),
        (fetch_add, words[:1], -1, 0),
        (fetch_add, words[:1], 1, n),
        (fetch_add, words.view("u1")[1:5].view("uint32"), 1, 0),
        (fetch_add, table[:1], 1, 0),
    ]
    for function, *arguments in calls:
        with pytest.raises((TypeError, ValueError)) as wanted:
            function.py_func(*arguments)
        with pytest.raises(wanted.type) as raised:
            function(*arguments)
        assert str(raised.value) == str(wanted.value)
    shmem.barrier_all()
    assert not table.any() and not words.any()


def test_compiled_code_can_catch_an_error(n):
    @njit
    def succeeds(word, pe):
        try:
            shmem.atomic_inc(word, pe)
        except Exception:
            return False
        return True

    word = shmem.zeros(1, "int64")
    assert [succeeds(word, pe) for pe in (n, 0)] == [False, True]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: shmem.atomic_inc(a[0], 0), r"must be an array, such as a\[3:4\]"),
        (lambda a: shmem.put(a, a, 0.0), "pe must be an integer"),
        (lambda a: shmem.put(a, a), "missing a required argument: 'pe'"),
        (lambda a: shmem.test(a, "about", 1), "cmp must be a comparison"),
        (lambda a: shmem.signal_add(a, 1, 0), "a signal has dtype uint64, not float64"),
        (lambda a: shmem.test_all_vector(a, "==", 1), "the values must be an array"),
    ],
)
def test_wrong_types_are_refused_when_compiling(function, message):
    with pytest.raises(numba.TypingError, match=message):
        njit(function)(np.zeros(1))


@pytest.mark.parametrize("delay", [0.002, 0.1])
def test_a_wait_lets_other_threads_run(delay, me):
    word = shmem.zeros(1, "int64")
    wait_holding_the_gil(word, 0)
    timer = threading.Timer(delay, shmem.atomic_set, (word, 1, me))
    timer.start()
    wait_holding_the_gil(word, 1)
    timer.join()
    assert word[0] == 1


def test_a_signal_handler_ends_a_wait():
    word = shmem.zeros(1, "int64")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    with pytest.raises(KeyboardInterrupt):
        wait_holding_the_gil(word, 1)
    signal.signal(signal.SIGALRM, previous)


def test_a_wait_has_the_jobs_deadline(restart):
    restart(timeout=0.3)
    with pytest.raises(shmem.TimeoutError, match="wait_until"):
        wait_holding_the_gil(shmem.zeros(1, "int64"), 1)


def test_an_error_in_a_worker_thread_is_not_lost(restart, me, n):
    @njit(parallel=True)
    def stray(word, pes):
        for i in numba.prange(len(pes)):
            shmem.atomic_inc(word, pes[i])

    word = shmem.zeros(1, "int64")
    stray(word, np.zeros(2, "int64"))
    with pytest.raises(shmem.Error, match=f"ValueError: PE {n} is out of range"):
        shmem.barrier_all()
        if me == 0:
            # Numba wraps what the main thread's own share of the loop raises, once the job has failed.
            with contextlib.suppress(SystemError):
                stray(word, np.array([0, n]))
        shmem.barrier_all()


def test_finalize_ends_another_threads_calls(restart, me):
    @njit(nogil=True)
    def spin(word, pe):
        while True:
            shmem.atomic_fetch_inc(word, pe)

    def run():
        with pytest.raises(RuntimeError) as raised:
            spin(word, me)
        errors.append(raised.value)

    word, errors = shmem.zeros(1, "int64"), []
    thread = threading.Thread(target=run)
    thread.start()
    while not shmem.atomic_fetch(word, me):
        time.sleep(0.01)
    restart()
    thread.join()
    assert errors

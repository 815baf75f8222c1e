"""A function's own reads of symmetric arrays, inside numba.njit."""

import signal
import sys
import threading
import time

import numba
import numpy as np
import pytest
from numba import njit

import pyshmem as shmem
import pyshmem.numba
from pyshmem.numba import _plain_reads

TABLE = np.zeros(0)  # A test makes it symmetric.


@pytest.mark.parametrize("how", ["global", "closure", "view", "tuple", "default", "large", "peer's"])
def test_a_symmetric_array_is_not_compiled_in(how, monkeypatch, right):
    table = shmem.zeros(1 << 18 if how == "large" else 4)
    monkeypatch.setattr(sys.modules[__name__], "TABLE", table)
    view, pair, theirs = table[::2], (np.zeros(4), table), shmem.ptr(table, right)
    function = {
        "global": lambda: TABLE[0],
        "view": lambda: view[0],
        "tuple": lambda: pair[1][0],
        "default": lambda given=table: given[0],
        "peer's": lambda: theirs[0],
    }.get(how, lambda: table[0])
    if how != "peer's" or theirs is not None:
        with pytest.raises(numba.TypingError, match=r"symmetric array .* pass it as an argument"):
            njit(function)()


def test_a_private_array_is_compiled_in():
    table = np.array(shmem.full(4, 7))
    assert njit(lambda: table[1])() == 7


def one_element(flags):
    while flags[0] == 0:
        pass
    return flags[1]


def by_a_break(flags):
    turns = 0
    while True:
        turns += 1
        if flags[len(flags) - 2] > 0:
            break
    return flags[1] if turns else -1


def through_a_variable(flags):
    done = False
    while not done:
        if flags[0]:
            done = True
    return flags[1]


def by_an_inner_loop(flags):
    count = 0
    while count < 2:
        count = 0
        for i in range(2):
            count += flags[i] != 0
    return flags[1]


def by_a_reduction(flags):
    while not flags.all() or np.min(flags[:1]) == 0:
        pass
    return flags[1]


@njit
def is_set(flags):
    return flags[0] != 0


def through_a_function(flags):
    while not is_set(flags):
        pass
    return flags[1]


def with_a_bound(flags):
    for _ in range(2**62):
        if flags[0]:
            return flags[1]
    return -1


def while_writing(flags):
    own = np.zeros(1)
    while flags[0] == 0:
        own[0] += 1
    return flags[1] + (own[0] < 0)


def through_an_element(flags):
    done = np.zeros(1)
    while done[0] == 0:
        if flags[0]:
            done[0] = 1
    return flags[1]


def emptying_a_mailbox(flags):
    count = 0
    while count < 1:
        if flags[0]:
            flags[0] = 0
            count += 1
    return flags[1]


def counting_arrivals(flags):
    count = 0
    while count < 2:
        for i in range(2):
            if flags[i] > 0:
                flags[i] *= -1
                count += 1
    return -flags[1]


def counting_its_turns(flags):
    turns = 0
    for _ in range(2**62):
        if flags[0]:
            break
        turns += 1
    return flags[1] + (turns < 0)


def on_an_optional_array(flags):
    given = flags if len(flags) else None
    while given is not None and given[0] == 0:
        pass
    return flags[1]


@njit
def arrivals(flags):
    for i in range(2):
        while flags[i] == 0:
            pass
        yield flags[i]


def in_a_generator(flags):
    return list(arrivals(flags))[1]


def in_a_parallel_loop(flags):
    seen = np.zeros(1, np.int64)
    for i in numba.prange(1):
        while flags[0] == 0:
            pass
        seen[i] = flags[1]
    return seen[0]


IDLE = [one_element, by_a_break, through_a_variable, by_an_inner_loop, by_a_reduction]
IDLE += [on_an_optional_array, in_a_generator]
BUSY = [through_a_function, with_a_bound, while_writing, through_an_element, counting_its_turns]
BUSY += [emptying_a_mailbox, counting_arrivals]


@pytest.mark.parametrize("wait", [*IDLE, *BUSY, in_a_parallel_loop])
def test_a_loop_sees_a_peers_put(wait, me):
    flags = shmem.zeros(2, "int64")
    compiled = njit("int64(int64[::1])", parallel=wait is in_a_parallel_loop)(wait) if me == 0 else None
    shmem.barrier_all()
    if me == 1:
        time.sleep(0.02)
        shmem.put(flags[1:], 7, 0)
        shmem.fence()
        shmem.atomic_set(flags[:1], 1, 0)
    elif me == 0:
        assert compiled(flags) == 7


@pytest.mark.parametrize("wait", IDLE)
def test_a_loop_that_only_waits_has_the_jobs_deadline(wait, restart):
    compiled = njit("int64(int64[::1])")(wait)
    restart(timeout=0.3)
    with pytest.raises(shmem.TimeoutError, match="a symmetric array to change"):
        compiled(shmem.zeros(2, "int64"))


def test_a_signal_handler_ends_a_loop_and_other_threads_run(me):
    compiled, flags = njit("int64(int64[::1])")(one_element), shmem.zeros(2, "int64")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    with pytest.raises(KeyboardInterrupt):
        compiled(flags)
    signal.signal(signal.SIGALRM, previous)
    timer = threading.Timer(0.02, shmem.put, (flags, 7, me))
    timer.start()
    compiled(flags)
    timer.join()


def test_a_loop_on_a_private_array_has_no_deadline(restart):
    compiled, flags = njit("int64(int64[::1])", nogil=True)(one_element), np.array([0, 7])
    restart(timeout=0.3)
    timer = threading.Timer(0.8, flags.__setitem__, (0, 1))
    timer.start()
    assert compiled(flags) == 7
    timer.join()


@njit
def wait_for(flags, i):
    shmem.wait_until(flags[i : i + 1], ">", 0)


def then_a_loop(inbox, flags, order):
    total = 0
    for i in numba.prange(len(inbox)):
        wait_for(flags, i)
    for i in numba.prange(len(inbox)):
        total += inbox[order[i]]
    return total


def then_an_element(inbox, flags, order):
    for i in numba.prange(len(inbox)):
        wait_for(flags, i)
    order = order + inbox[1]
    return order[0] + order[1] - 1


@pytest.mark.parametrize("receive", [then_a_loop, then_an_element])
def test_no_read_moves_ahead_of_a_parallel_loop_that_waits(receive):
    def send():
        for i in range(2):
            time.sleep(0.02)
            inbox[i], flags[i] = 7, 1

    compiled = njit("int64(int64[::1], int64[::1], int64[::1])", parallel=True, nogil=True)(receive)
    inbox, flags = shmem.zeros(2, "int64"), shmem.zeros(2, "int64")
    (sender := threading.Thread(target=send)).start()
    total = compiled(inbox, flags, np.array([1, 0]))
    sender.join()
    assert total == 14


def search(values):
    i = 0
    while values[i] != 0:
        i += 1
    for value in values:
        if value > 3:
            break
    return i


def follow(values):
    i = 0
    while values[i] >= 0:
        i = values[i]
    while values[0] > 0:
        values[0] -= 1
    while np.random.rand() < values[1]:
        pass
    return i


def fill(values):
    for i in range(1, len(values)):
        if values[0] < 0:
            return -1
        values[i] = i
    return 0


def ascend(values):
    """Its progress passes only through a choice."""
    last = 0
    while True:
        for i in range(len(values)):
            if values[i] > last:
                break
        else:
            return last
        last = values[i]


def scan(values):
    total, table = 0, values.reshape(2, -1)
    for value in values:
        if values[0] < 0:
            raise ValueError("the first is negative")
        total += value
    for row in range(2):
        for column in range(table.shape[1]):
            if values[row] == 0:
                break
            total += table[row, column]
    return total


def compress(values):
    i, table = len(values) - 1, values.reshape(2, -1)
    while values[i] != values[values[i]]:
        values[i] = values[values[i]]
    while table[0, i] > 0:
        table[0, i] -= 3
    return i


def bubble(values):
    swapped = True
    while swapped:
        swapped = False
        for i in range(len(values) - 1):
            if values[i] > values[i + 1]:
                values[i], values[i + 1], swapped = values[i + 1], values[i], True
    return values[0]


def merge(values):
    i, j = 0, len(values) - 1
    while i < j:
        if values[i] < values[j]:
            i += 1
        else:
            j -= 1
    return i


@pytest.mark.parametrize("work", [search, follow, fill, ascend, scan, compress, bubble, merge])
def test_loops_that_work_are_left_alone(work, monkeypatch):
    mended = []
    monkeypatch.setattr(_plain_reads, "_fence", lambda lower, *_: mended.append(lower.fndesc.qualname))
    njit("int64(int64[::1])")(work)
    njit("int64(int64[::1])")(with_a_bound)
    assert mended == ["with_a_bound"]

"""Sends and receives on the CPU: random traffic, and what threads and signals may do to it."""

import concurrent.futures
import gc
import random
import signal
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from tests.jobs.pytorch.helpers import WORLD, ahead_of_others, strided
from tests.support import eventually

pytestmark = pytest.mark.only("cpu")

FRAME = 256 << 10
# Either side of what fits a slot, an inline write, a packet and a frame, and parts with such ends.
EDGES = [
    0,
    1,
    40,
    41,
    92,
    93,
    2048,
    2049,
    FRAME - 1,
    FRAME,
    FRAME + 1,
    2 * FRAME,
    2 * FRAME + 40,
    4 * FRAME + 92,
    9 * FRAME + 7,
]
NOISE = torch.randint(256, (10 * FRAME,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


class Message(NamedTuple):
    source: int
    target: int
    group: int
    tag: int
    size: int
    start: int

    def data(self):
        return NOISE[self.start : self.start + self.size]


def random_messages(rng, n, count):
    def size():
        return rng.choice(EDGES) if rng.random() < 0.3 else int(2 ** rng.uniform(0, 17))

    return [
        Message(*map(rng.randrange, (n, n, 2)), rng.randrange(-2, 3), size(), rng.randrange(FRAME // 2))
        for _ in range(count)
    ]


def shuffled_across_keys(rng, calls):
    """Calls of one kind with the same peer, group and tag keep their order, which decides their matches."""
    queues = {}
    for is_send, message in calls:
        queues.setdefault((is_send, *message[:4]), []).append((is_send, message))
    keys = [key for key, queue in queues.items() for _ in queue]
    rng.shuffle(keys)
    return [queues[key].pop(0) for key in keys]


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic(device, seed, me, n):
    groups, rng = [dist.group.WORLD, dist.new_group()], random.Random(seed * n + me)
    messages = random_messages(random.Random(seed), n, 100 * n)
    calls = [(True, m) for m in messages if m.source == me] + [(False, m) for m in messages if m.target == me]
    pending = []

    def end(work, is_send, message, tensor):
        work.get_future().wait() if rng.random() < 0.1 else work.wait()
        assert torch.equal(tensor, message.data()), message
        if is_send:
            tensor.zero_()  # The receiver would see this if the send were still reading.

    for is_send, message in shuffled_across_keys(rng, calls):
        tensor = message.data().clone() if is_send else ~message.data()
        tensor = strided(tensor) if rng.random() < 0.1 else tensor
        post, peer = (dist.isend, message.target) if is_send else (dist.irecv, message.source)
        pending.append((post(tensor, peer, groups[message.group], message.tag), is_send, message, tensor))
        if pending[index := rng.randrange(len(pending))][0].is_completed():
            end(*pending.pop(index))
    rng.shuffle(pending)
    for call in pending:
        end(*call)
    dist.destroy_process_group(groups[1])


@pytest.mark.parametrize("size", EDGES)
def test_a_source_may_change_once_its_send_has_returned(device, size, me):
    x = torch.empty(size, dtype=torch.uint8)
    for turn in range(40 if size < FRAME else 5):
        if me == 0:
            dist.send(x.copy_(NOISE[turn : turn + size]), 1)
            x.zero_()
        elif me == 1:
            dist.recv(x, 0)
            assert torch.equal(x, NOISE[turn : turn + size])


def test_threads_send_and_wait_at_once(device, left, right):
    def talk(tag):
        rng = random.Random(tag)
        for turn in range(30):
            data = NOISE[turn + tag :][: rng.choice(EDGES[:-1])]
            send = dist.isend(data, right, tag=tag)
            dist.recv(got := ~data, left, tag=tag)
            assert send.wait() and torch.equal(got, data)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(talk, range(4)))


def test_the_oldest_receive_is_matched_whether_or_not_it_names_its_source(device, me):
    got = torch.zeros(6)
    with ahead_of_others():
        if me == 0:
            works = [dist.irecv(got[i], source) for i, source in enumerate([1, None, None, 1, None, 1])]
        if me == 1:
            works = [dist.isend(torch.tensor(float(i)), 0) for i in range(6)]
    if me < 2:
        assert all(work.wait() for work in works)
    assert me or got.tolist() == list(range(6))


def test_a_dropped_message_keeps_its_memory_until_it_is_complete(device, me):
    x = NOISE.clone() if me == 0 else strided(~NOISE)
    memory = StorageWeakRef(x.untyped_storage())
    if me == 0:
        dist.isend(x, 1)
        x.set_()
        gc.collect()
        assert not memory.expired()
    WORLD.Barrier()
    if me == 0:
        assert eventually(memory.expired)
    if me == 1:
        dist.irecv(x, 0)
        assert eventually(lambda: torch.equal(x, NOISE))


def test_a_wait_that_a_signal_ends_leaves_the_message_pending(device, me):
    got = ~NOISE
    with ahead_of_others():
        if me == 0:
            receive, previous = dist.irecv(got, 1), signal.signal(signal.SIGALRM, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                receive.wait()
            signal.signal(signal.SIGALRM, previous)
        if me == 1:
            dist.send(NOISE, 0)
    assert me or (receive.wait() and torch.equal(got, NOISE))


def test_a_send_goes_on_while_a_signals_handler_interrupts_a_wait(device, me):
    """The handler waits for the rank that needs the send."""
    got = ~NOISE
    if me == 0:
        send, receive = dist.isend(NOISE, 1), dist.irecv(got, 1)
        previous = signal.signal(signal.SIGALRM, lambda *_: (WORLD.Barrier(), dist.barrier()))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        assert receive.wait() and send.wait()
        signal.signal(signal.SIGALRM, previous)
    else:
        WORLD.Barrier()
        if me == 1:
            dist.recv(got, 0)
        dist.barrier()
        if me == 1:
            dist.send(got, 0)
    assert me > 1 or torch.equal(got, NOISE)


@pytest.mark.parametrize("size", [1, FRAME + 1])
def test_receives_from_any_source_serve_all_senders_in_turn(device, size, me, n):
    sends, got = [dist.isend(NOISE[:size], 0) for _ in range(8 if me else 0)], ~NOISE[:size]
    dist.barrier()
    if me == 0:
        sources = [dist.recv(got) for _ in range(8 * (n - 1))]
        assert set(sources[: 2 * (n - 1)]) == set(range(1, n)), sources
    assert all(send.wait() for send in sends)

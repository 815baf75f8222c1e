"""Jobs that start or end in ways of their own: `python -m tests.jobs.pytorch.scenarios DEVICE NAME...`

Each runs on 3 ranks, which are forked, so that PyTorch is imported once for all. A line tells how it ended.
"""

import concurrent.futures
import datetime
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import pyshmem as shmem
import pyshmem.torch
from pyshmem._runtime.job import current_job, running_job

RANKS, LIMIT_SECONDS = 3, 90


class Rank:
    def __init__(self, me, device, folder):
        self.me, self.device, self._folder, self._starts = me, device, folder, 0

    def store(self):
        self._starts += 1
        return dist.FileStore(f"{self._folder}/{self._starts}", RANKS)

    def start(self, backend="pyshmem", seconds=60):
        timeout = datetime.timedelta(seconds=seconds) if seconds else None
        dist.init_process_group(backend, store=self.store(), rank=self.me, world_size=RANKS, timeout=timeout)
        if self.device == "cuda":
            torch.cuda.set_device(self.me % torch.cuda.device_count())

    def ones(self, count=1, **keywords):
        return torch.ones(count, device=self.device, **keywords)

    def count(self, group=None):
        dist.all_reduce(x := self.ones(), group=group)
        return x.item()

    def fails(self, error, text, call):
        """On the GPU, the error comes from a later call."""
        with pytest.raises(error, match=text):
            call()
            dist.barrier()
        dist.destroy_process_group()


def starting_again(rank):
    for _ in range(2):
        rank.start()
        assert (shmem.my_pe(), shmem.n_pes(), rank.count(), rank.count(dist.new_group())) == (
            rank.me,
            3,
            3,
            3,
        )
        pending = dist.all_reduce(x := rank.ones(), async_op=True)
        dist.destroy_process_group()
        assert pending.wait() and x.item() == 3
        with pytest.raises(RuntimeError, match="not running"):
            shmem.my_pe()
        assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("pyshmem")]
    assert rank.device == "cuda" or not torch.cuda.is_initialized()


def joining_a_running_job(rank):
    shmem.init(store=rank.store(), rank=rank.me, n_pes=RANKS)
    x = pyshmem.torch.ones(1, device=rank.device)
    with pytest.raises(ValueError, match=f"has it as PE {rank.me} of 3"):
        dist.init_process_group("pyshmem", store=dist.HashStore(), rank=0, world_size=1)
    for total in (3, 9):
        rank.start(seconds=None)
        dist.all_reduce(x)
        dist.destroy_process_group()
        assert x.item() == total
    shmem.barrier_all()
    shmem.finalize()


def a_graph_outlives_its_process_group(rank):
    """It still moves the next group's messages, though it was captured with the first one's memory."""
    shmem.init(store=rank.store(), rank=rank.me, n_pes=RANKS, timeout=20)
    rank.start(seconds=None)
    assert rank.count() == RANKS
    ones, total, graph = rank.ones(), rank.ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shmem.sum_reduce(total, ones)
    dist.destroy_process_group()
    litter = [shmem.ones(1 << 20, "int64", device="cuda") for _ in range(8)]
    graph.replay()
    assert total.item() == RANKS and all((array == 1).all() for array in litter)

    rank.start(seconds=None)
    assert rank.count() == RANKS
    x = rank.ones(3_000_000) * rank.me
    total += 1
    works = [dist.isend(x, 1)] if rank.me == 0 else []
    if rank.me == 1:
        time.sleep(0.3)
        dist.recv(x, 0)
    graph.replay()
    for _ in range(3000):  # This fills the launch queue.
        total += 1
    for work in works:
        work.wait()
    assert total.item() == RANKS + 3000 and (x == (2 if rank.me == 2 else 0)).all()
    dist.destroy_process_group()
    shmem.finalize()


def beside_gloo(rank):
    rank.start("gloo")
    if rank.me:
        with pytest.raises(ValueError, match="must have all ranks"):
            dist.new_group([1, 2], backend="pyshmem", use_local_synchronization=True)
    everyone, pair = dist.new_group(backend="pyshmem"), dist.new_group([0, 1], backend="pyshmem")
    assert rank.count(everyone) == 3
    dist.destroy_process_group(everyone)  # It is the third rank's last.
    dist.barrier()
    assert rank.me == 2 or rank.count(pair) == 2
    assert rank.count(dist.new_group(backend="pyshmem")) == 3
    dist.destroy_process_group()
    assert not running_job()


def choosing_the_timeout(rank):
    os.environ.pop("PYSHMEM_TIMEOUT", None)
    for asked, seconds in [(None, 600), (1800, 1800)]:
        rank.start(seconds=asked)
        assert current_job().settings.timeout == seconds
        dist.destroy_process_group()


def messages_stay_in_their_group(rank):
    """Later groups take the slot of the first, in which a send and a receive were left without a match."""
    rank.start()
    rank.count()
    stale = -rank.ones()
    for step in range(20):
        group, x = dist.new_group(), rank.ones() * step * (rank.me == 0)
        if step == 0 and rank.me < 2:
            dist.irecv(stale, 0, group, tag=1) if rank.me else dist.isend(stale, 1, group, tag=0)
        for tag in range(2) if step and rank.me < 2 else ():
            dist.recv(x.zero_(), 0, group, tag) if rank.me else dist.send(x, 1, group, tag)
            assert x.item() == step
        dist.barrier()
        dist.destroy_process_group(group)
    assert stale.item() == -1
    dist.destroy_process_group()


def a_small_group_takes_a_large_ones_place(rank):
    rank.start()
    groups = []
    with pytest.raises(MemoryError, match="destroy some"):
        while True:
            groups.append(dist.new_group())
    assert rank.count() == rank.count(groups[0]) == 3
    dist.destroy_process_group(groups[0])
    dist.barrier()
    pair = dist.new_group([0, 1])
    assert rank.me == 2 or rank.count(pair) == 2
    dist.destroy_process_group(pair)
    assert rank.count(dist.new_group()) == 3
    dist.destroy_process_group()


def a_send_comes_first(rank):
    """The third rank goes straight to the end, and must stay to help the others start the GPU."""
    rank.start()
    if rank.me < 2:
        time.sleep(0.2)
        x = rank.ones(1000) * rank.me
        dist.send(x, 0) if rank.me else dist.recv(x, 1)
        assert x.sum() == 1000 and ("cuda" in current_job().heaps) == x.is_cuda
    dist.destroy_process_group()


def a_subgroup_comes_first(rank):
    """The third rank is in an allocation meanwhile."""
    rank.start()
    group = dist.new_group([0, 1])
    if rank.me < 2:
        assert rank.count(group) == 2 and ("cuda" in current_job().heaps) == (rank.device == "cuda")
    assert pyshmem.torch.ones(2).sum() == 2 and rank.count() == 3
    dist.destroy_process_group()


def disagreeing(rank):
    x, odd = rank.ones(6), rank.me == 1
    for text, call in [
        ("reduce", lambda: dist.all_reduce(x[odd:])),
        (
            "reduce",
            lambda: dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, async_op=True).wait(),
        ),
        ("broadcast", lambda: dist.broadcast(x, 0) if odd else dist.all_reduce(x)),
        ("e5m2", lambda: dist.broadcast(x.to(torch.float8_e5m2 if odd else torch.float8_e4m3fn), 0)),
        (r"all_gather\(\[5, 5, 5\]", lambda: dist.all_gather([x[odd:] + 0 for _ in range(3)], x[odd:])),
        ("root", lambda: dist.reduce(x, int(odd))),
        (
            "expects another|rows",
            lambda: dist.all_to_all_single(x + 0, x, [2] * 3, [1, 2, 3] if odd else [2] * 3),
        ),
    ]:
        rank.start()
        rank.count()
        rank.fails(shmem.MismatchError, text, call)


def disagreeing_on_a_message(rank):
    rank.start()
    rank.count()
    calls = [
        lambda: dist.send(rank.ones(5), 1, tag=-7),
        lambda: dist.recv(rank.ones(5).int(), 0, tag=-7),
        dist.barrier,
    ]
    text = (
        "PE 0 sends 5 elements of torch.float32 with tag -7 to PE 1, which expects 5 elements of torch.int32"
    )
    rank.fails(shmem.MismatchError, text, calls[rank.me])


def ended_receives_leave_no_entries(rank):
    """Together they would overflow the GPU's tables, of both the receiver and the sender."""
    rank.start()
    got, left, right = rank.ones(), (rank.me - 1) % RANKS, (rank.me + 1) % RANKS
    for turn in range(4):
        group = dist.new_group()
        for _ in range(8500):
            dist.irecv(got, left, group)
        for work in [dist.irecv(got, left), dist.isend(rank.ones() * (rank.me + turn), right)]:
            work.wait()  # The sender has then read all those receives' requests.
        assert got.item() == left + turn
        dist.destroy_process_group(group)
    dist.destroy_process_group()


def too_many_messages(rank):
    """A rank's own are refused at once. Those that others' receives add fail the job."""
    rank.start()
    group, x = dist.new_group(), rank.ones()
    rank.count()
    if rank.me == 0:
        for _ in range(2**15 - 1):
            dist.irecv(x, 1, group)
        with pytest.raises(RuntimeError, match="can have 32,767 CUDA messages"):
            dist.irecv(x, 1, group)
    dist.barrier()
    rank.fails(shmem.Error, "PE 1 has too many messages", lambda: rank.me == 1 and dist.recv(x, 2))


def one_rank_has_an_unsupported_dtype(rank):
    rank.start()
    x = rank.ones().to(torch.float8_e5m2 if rank.me == 1 else torch.float32)
    expected = (TypeError, "float8_e5m2") if rank.me == 1 else (shmem.MismatchError, "bad argument")
    with pytest.raises(expected[0], match=expected[1]):
        dist.all_reduce(x)
        dist.barrier()
    rank.fails(shmem.MismatchError, "bad argument", dist.barrier)


def a_future_carries_the_error(rank):
    rank.start()
    future = dist.all_reduce(torch.ones(1 + rank.me), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="MismatchError"):
        future.wait()
    rank.fails(shmem.MismatchError, "reduce", dist.barrier)


def a_callback_races_in_another_group(rank):
    rank.start()
    group, x = dist.new_group(), torch.ones(1)
    future = dist.barrier(async_op=True).get_future()
    with pytest.raises((shmem.MismatchError, RuntimeError), match="in a future's callback"):
        dist.all_reduce(x, group=group) if rank.me else future.then(
            lambda _: dist.all_reduce(x, group=group)
        ).wait()
    rank.fails(shmem.MismatchError, "callback", dist.barrier)


def ddp_raises_a_futures_error(rank):
    for hook in (None, allreduce_hook):
        rank.start()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if hook:
            model.register_comm_hook(None, hook)
        with pytest.raises((shmem.MismatchError, RuntimeError), match="called all_reduce"):
            model(torch.ones(2)).sum().backward() if rank.me else dist.barrier()
        rank.fails(shmem.MismatchError, "all_reduce", dist.barrier)


def a_receives_future_times_out(rank):
    rank.device = "cpu"
    rank.start(seconds=1)
    with pytest.raises(RuntimeError, match=r"recv on PE \d timed out after 1 s waiting for PE \d"):
        torch.futures.wait_all([dist.irecv(torch.ones(1), (rank.me + 1) % RANKS).get_future()])
    rank.fails(shmem.TimeoutError, "recv", dist.barrier)


def other_messages_do_not_put_off_a_timeout(rank):
    rank.device = "cpu"

    def chatter():
        with pytest.raises(shmem.TimeoutError):
            for _ in range(10_000):
                dist.group.WORLD.send([torch.ones(1)], rank.me, 0).wait()
                dist.group.WORLD.recv([torch.ones(1)], rank.me, 0).wait()
                time.sleep(0.001)

    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        rank.start(seconds=1)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            chat = pool.submit(chatter)
            with pytest.raises((shmem.TimeoutError, RuntimeError), match="timed out after 1 s"):
                wait(dist.irecv(torch.ones(1), (rank.me + 1) % RANKS))
        chat.result()
        rank.fails(shmem.TimeoutError, "recv", dist.barrier)


def the_last_rank_receives_its_own_messages(rank):
    """It takes them from any source, and they are still on their way when it begins to."""
    os.environ["PYSHMEM_TRANSPORT"] = "loopback"
    rank.start()
    if rank.me == 0:
        for other in range(1, RANKS):
            with pytest.raises(RuntimeError, match="left the job"):
                dist.irecv(torch.ones(1), other).get_future().wait()
        for tag in range(200):
            dist.group.WORLD.send([torch.tensor(tag)], 0, tag)
            assert dist.irecv(got := torch.tensor(-1), tag=tag).wait() and got == tag
    dist.destroy_process_group()


def a_stuck_callback_times_out(rank):
    rank.device = "cpu"
    rank.start(seconds=1)
    attached, freed = threading.Event(), threading.Event()
    future = dist.barrier(async_op=True).get_future()
    thread = threading.Thread(target=future.then, args=[lambda _: (attached.set(), freed.wait(20))])
    thread.start()
    attached.wait()
    with pytest.raises(shmem.TimeoutError, match="waiting for the callback"):
        dist.barrier()
    freed.set()
    thread.join()
    dist.destroy_process_group()


def timing_out(rank):
    rank.start(seconds=2)
    if rank.me == 2:
        time.sleep(3)
    rank.fails(
        shmem.TimeoutError, "timed out after 2 s waiting for PE 2", lambda: dist.all_reduce(torch.ones(1))
    )


def a_sender_has_left(rank):
    rank.start()
    rank.count()
    with pytest.raises(shmem.PeerError, match="PE 1 left the job while PE 0 waited in recv"):
        dist.destroy_process_group() if rank.me else dist.recv(torch.ones(1), 1)


def a_futures_sender_has_left(rank):
    """It has left only the backend, and waits in the job."""
    shmem.init(store=rank.store(), rank=rank.me, n_pes=RANKS, timeout=60)
    rank.start()
    if rank.me == 0:
        with pytest.raises(RuntimeError, match="PE 1 left the job while PE 0 waited in recv"):
            dist.irecv(torch.ones(1), 1).get_future().wait()
    dist.destroy_process_group()
    shmem.barrier_all()
    shmem.finalize()


def finalizing_with_messages_pending(rank):
    """One message is part way, and the others have no match."""
    shmem.init(store=rank.store(), rank=rank.me, n_pes=RANKS, timeout=60)
    rank.start()
    left, right, long = (rank.me - 1) % RANKS, (rank.me + 1) % RANKS, torch.ones(1 << 24)
    unmatched = [dist.irecv(torch.ones(1), left, tag=1), dist.isend(long, right, tag=2)]
    dist.irecv(long + 1, left), dist.isend(long, right)
    dist.barrier()
    shmem.finalize()
    for work in unmatched:
        with pytest.raises(RuntimeError, match=r"was destroyed|left the job"):
            work.get_future().wait()
    with pytest.raises(RuntimeError, match="not running"):
        dist.isend(long, right)
    dist.destroy_process_group()


def aborting(rank):
    rank.start()
    rank.count()
    if rank.me == 1:
        time.sleep(0.2)
        return dist.distributed_c10d._abort_process_group()
    rank.fails(shmem.PeerError, "PE 1 aborted a process group", rank.count)


def one_rank_skips_the_backward_pass(rank):
    x, weight = rank.ones(4).view(1, 1, 4).requires_grad_(), rank.ones(3).view(1, 1, 3)
    for call in (
        lambda: pyshmem.torch.conv(x, weight, padding=1),
        lambda: pyshmem.torch.attention(*[x[None]] * 3),
    ):
        rank.start()
        loss = call().sum()
        rank.fails(shmem.MismatchError, "backward pass", rank.count if rank.me == 1 else loss.backward)


def run(scenario, rank):
    try:
        scenario(rank)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main(device, *names):
    torch.set_num_threads(1)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [Rank(me, device, folder) for me in range(RANKS)]
            fork = multiprocessing.get_context("fork")
            processes = [fork.Process(target=run, args=(globals()[name], rank)) for rank in ranks]
            deadline = time.monotonic() + LIMIT_SECONDS
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()
            print(name, [process.exitcode for process in processes], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

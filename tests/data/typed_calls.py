"""Calls for mypy to judge. Each wrong one has a `type: ignore`, which `--strict` reports if it is unused."""

from typing import Any, Literal, assert_type

import numpy
from numpy.typing import NDArray

import pyshmem as shmem
import pyshmem.torch as split
from pyshmem import external, ops, qp
from pyshmem.compat import shmem as compat

Host = NDArray[Any]
one, ranks, half = numpy.int64(1), numpy.arange(2), numpy.float32(0.5)
x, signal = shmem.zeros(one, "int64", align=one), shmem.new_signal()


def arrays(device: Literal["cpu", "cuda", "auto"], unknown: Any) -> None:
    assert_type(shmem.empty((one, 2)), Host)
    assert_type(shmem.zeros(4, device="cpu"), Host)
    assert_type(shmem.ones(ranks), Host)
    assert_type(shmem.full(4, 1.5), Host)
    assert_type(shmem.array([1, 2]), Host)
    assert_type(signal, NDArray[numpy.uint64])
    assert_type(shmem.ptr(x, one), Host | None)
    assert_type(shmem.TEAM_WORLD.ptr(x, one), Host | None)
    assert_type(shmem.get_at(x, [0], one), Host)
    assert_type(shmem.atomic_fetch_add_at(x, [0, 0], 1, ranks), Host)
    assert_type(shmem.zeros(4, device=device), Host | Any)
    assert_type(shmem.zeros(4, device=unknown), Any)
    assert_type(shmem.get_at(unknown, [0], [0]), Any)
    shmem.zeros(4, device="cuda").get()
    shmem.zeros(4).get()  # type: ignore[attr-defined]
    shmem.empty(4, device="gpu")  # type: ignore[call-overload]
    shmem.zeros(4, device="gpu")  # type: ignore[call-overload]
    shmem.ones(4, device="gpu")  # type: ignore[call-overload]
    shmem.full(4, 1, device="gpu")  # type: ignore[call-overload]
    shmem.array([1], device="gpu")  # type: ignore[call-overload]
    shmem.new_signal(device="gpu")  # type: ignore[call-overload]
    shmem.zeros(4, order="K")  # type: ignore[call-overload]


def calls() -> None:
    shmem.init(transport="auto", timeout=one, rank=one, n_pes=one)
    shmem.init(transport=shmem.transport(one, device="cuda"))
    shmem.put(x, 1, pe=numpy.int64(0), size=numpy.uint8(1))
    shmem.put_signal(x, 1, ranks[0], signal, numpy.uint64(1), shmem.SIGNAL_ADD)
    shmem.ibput(x, x, one, one, one, one, one)
    shmem.atomic_compare_swap(x, one, half, one)
    shmem.wait_until(x, ">=", one)
    shmem.test_any(x, shmem.CMP_GE, one)
    shmem.pe_quiet(ranks)
    shmem.broadcast(x, x, root=one)
    shmem.reduce(x, x, op="avg")
    shmem.Team.of(ranks).split(one, one).split_strided(one, one, one).split_2d(one)
    shmem.init(transport="tcp")  # type: ignore[arg-type]
    shmem.transport(0, device="auto")  # type: ignore[arg-type]
    shmem.put(x, 1, pe=half)  # type: ignore[arg-type]
    shmem.put_at(x, [0], 1, pe=0.5)  # type: ignore[arg-type]
    shmem.atomic_add(x, "one", 0)  # type: ignore[arg-type]
    shmem.signal_add(signal, 0.5, 0)  # type: ignore[arg-type]
    shmem.wait_until(x, "=>", 1)  # type: ignore[arg-type]
    shmem.test_any(x, "=", 1)  # type: ignore[arg-type]
    shmem.reduce(x, x, op="bogus")  # type: ignore[arg-type]
    shmem.reduce_scatter(x, x, op="mean")  # type: ignore[arg-type]


def commands(buffer: shmem.CommandBuffer) -> None:
    buffer.put_signal(x, x, one, signal, one, shmem.SIGNAL_SET)
    buffer.collective("sum_reduce", x, x)
    buffer.collective(shmem.sum_reduce, x, x)
    buffer.advise(x, "willneed")
    shmem.CommandBuffer(device="gpu")  # type: ignore[arg-type]
    buffer.put_signal(x, x, 0, signal, 1, "set")  # type: ignore[arg-type]
    buffer.wait_until(x, "=>", 1)  # type: ignore[arg-type]
    buffer.collective("allreduce", x, x)  # type: ignore[arg-type]
    buffer.advise(x, "soon")  # type: ignore[arg-type]


def queue_pairs_and_imports() -> None:
    pair = qp.QueuePair(one, depth=one, device="cuda")
    pair.atomic(x, "compare_swap", one, one)
    external.import_memory(one, one).array(one, "uint8", one)
    external.import_semaphore(one, "timeline").wait(one)
    qp.QueuePair(0, device="auto")  # type: ignore[arg-type]
    pair.atomic_fetch(x, "sum", 1)  # type: ignore[arg-type]
    qp.decode_wqe(b"", "UD")  # type: ignore[arg-type]
    external.import_semaphore(3, "fence")  # type: ignore[arg-type]


def operations(tensor: Any, flag: bool) -> None:
    part = ops.shard(x, one, device="auto").reshard(one)
    ops.from_local(x, device=part.device)
    ops.conv(part, x, strides=ranks, pads=[one, 1], group=one)
    ops.max_pool(part, ranks, auto_pad="SAME_UPPER")
    ops.halo_exchange(ops.rms_norm(part, eps=half), one, one)
    assert_type(ops.attention(part, part, part, scale=half), ops.ShardedArray)
    ops.attention(part, part, part, return_lse=flag)
    split.zeros(one, one)
    split.conv(tensor, tensor, None, one, "same", (one, 1), one, dim=one, sizes=ranks)
    ops.shard(x, device="gpu")  # type: ignore[arg-type]
    ops.conv(part, x, auto_pad="SAME")  # type: ignore[arg-type]
    ops.average_pool(part, [2.5])  # type: ignore[list-item]
    split.conv(tensor, tensor, padding="full")  # type: ignore[arg-type]


def shmem4py() -> None:
    compat.iput(compat.zeros(one), x, one, one, one, one)
    compat.reduce(x, x, "SUM")
    compat.atomic_op(x, one, compat.AMO_ADD, one)
    compat.wait_until(x, "GE", one)
    compat.reduce(x, x, "avg")  # type: ignore[arg-type]
    compat.atomic_op(x, 1, "min", 0)  # type: ignore[arg-type]
    compat.wait_until(x, "=>", 1)  # type: ignore[arg-type]

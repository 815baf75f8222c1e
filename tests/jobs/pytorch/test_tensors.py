"""Symmetric tensors."""

import gc

import pytest
import torch
import torch.distributed as dist

import pyshmem as shmem
import pyshmem.torch
from tests.jobs.pytorch.helpers import same, values


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("zeros", (2, 3), {}),
        ("zeros", ((0, 3),), {}),
        ("zeros", (), {"size": (2,)}),
        ("ones", ([],), {"dtype": torch.bfloat16}),
        ("ones", (4,), {"dtype": torch.complex64, "requires_grad": True}),
        ("full", ((2, 2), 7), {}),
        ("full", ((3,), True), {}),
        ("full", ((3,), 1.5), {"dtype": torch.float8_e4m3fn}),
    ],
)
def test_they_are_as_pytorchs(device, name, arguments, keywords):
    ours, theirs = (
        getattr(module, name)(*arguments, device=device, **keywords) for module in (pyshmem.torch, torch)
    )
    same(ours, theirs)
    assert (ours.requires_grad, ours.is_leaf, ours.stride()) == (theirs.requires_grad, True, theirs.stride())


def test_the_default_device_applies(device):
    with torch.device(device):
        assert pyshmem.torch.empty(3).device.type == device


@pytest.mark.parametrize(
    "barrier", [shmem.barrier_all, dist.barrier, lambda: dist.barrier(async_op=True).wait()]
)
def test_a_barrier_completes_puts_to_them(device, barrier, me, left, right):
    x, sent = pyshmem.torch.full((4, 1 << 20), float(me), device=device), values(me, (3, 1 << 20), device)
    expected = torch.cat([x[:1], values(left, sent.shape, device)])
    shmem.put_nbi(x[1:], sent, right)
    barrier()
    assert x[-1, -1] == expected[-1, -1]
    same(x, expected)


@pytest.mark.parametrize("async_op", [False, True])
def test_as_operands_of_the_backend(device, async_op, me, n):
    x = pyshmem.torch.empty(1 << 20, device=device).copy_(values(me, 1 << 20, device))
    if work := dist.all_reduce(x, async_op=async_op):
        work.get_future().wait()
    assert torch.equal(x, sum(values(rank, 1 << 20, device) for rank in range(n)))


def test_memory_lasts_as_long_as_a_view_and_no_longer(device):
    view = pyshmem.torch.ones(1000, device=device)[10:]
    gc.collect()
    addresses = {pyshmem.torch.zeros(1000, device=device).data_ptr() for _ in range(20)}
    assert view.sum() == 990 and len(addresses) < 10


def test_bad_arguments_raise_on_every_rank(device):
    with pytest.raises(RuntimeError, match="negative dimension"):
        pyshmem.torch.zeros(-1, device=device)
    with pytest.raises(RuntimeError, match="can require gradients"):
        pyshmem.torch.zeros(1, dtype=torch.int32, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="not on meta"):
        pyshmem.torch.zeros(1, device="meta")

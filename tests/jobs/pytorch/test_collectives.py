"""Each collective against the same arithmetic in one process."""

import datetime
import functools

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.fx.experimental.proxy_tensor import make_fx

from pyshmem.torch import _collectives
from tests.jobs.pytorch.helpers import blank, same, strided, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # PyTorch 2.13 deprecates 2.11's names.

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
MOVED = [torch.float32, torch.bool, torch.complex64, torch.bfloat16]


@pytest.fixture(params=["sync", "async"])
def call(request):
    def call(function, *arguments, **keywords):
        if work := function(*arguments, **keywords, async_op=request.param == "async"):
            work.wait()

    return call


@pytest.fixture(params=["contiguous", "strided"])
def lay(request):
    return strided if request.param == "strided" else lambda tensor: tensor


@pytest.fixture
def small_pieces(monkeypatch):
    """A piece has 4 floats from each."""
    monkeypatch.setattr(_collectives, "STAGING_BYTES", 16 * dist.get_world_size())


def total(n, *arguments, **keywords):
    return sum(values(rank, *arguments, **keywords) for rank in range(n))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.bool]
)
def test_each_operation(device, dtype, me, n):
    for name, fold in FOLDS.items():
        if not (dtype.is_floating_point and name.startswith("B")):
            x = values(me, 70, device, dtype)
            dist.all_reduce(x, getattr(ReduceOp, name))
            same(x, functools.reduce(fold, [values(rank, 70, device, dtype) for rank in range(n)]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (700, 1001)])
def test_all_reduce(device, shape, call, lay, me, n):
    x = lay(values(me, shape, device))
    call(dist.all_reduce, x)
    same(x, total(n, shape, device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_averages(device, dtype, me, n):
    x, part, rooted = (
        values(me, (n, 9), device, dtype),
        blank(9, device, dtype),
        values(me, (n, 9), device, dtype),
    )
    dist.reduce_scatter_tensor(part, x, ReduceOp.AVG)
    dist.all_reduce(x, ReduceOp.AVG)
    dist.reduce(rooted, 0, ReduceOp.AVG)
    torch.testing.assert_close(x, total(n, (n, 9), device, dtype) / n)
    same(part, x[me])
    same(rooted, values(me, (n, 9), device, dtype) if me else x)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_premultiplied_sums(device, as_tensor, me, n):
    op = dist._make_nccl_premul_sum(torch.tensor([me + 0.5], device=device) if as_tensor else me + 0.5)
    x, part = values(me, (n, 9), device), blank(9, device)
    expected = sum(values(rank, (n, 9), device) * (rank + 0.5) for rank in range(n))
    dist.reduce_scatter_tensor(part, x, op)
    dist.all_reduce(x, op)
    same((x, part), (expected, expected[me]))


@pytest.mark.parametrize("dtype", MOVED)
def test_broadcast(device, dtype, call, lay, me, n):
    x = lay(values(me, (4, 5), device, dtype))
    call(dist.broadcast, x, n - 1)
    same(x, values(n - 1, (4, 5), device, dtype))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_any_dtype_can_be_moved(device, dtype, me, n):
    gathered = blank(n * 6, device, torch.uint8)
    dist.all_gather_into_tensor(gathered.view(dtype), values(me, 6, device, torch.uint8).view(dtype))
    same(gathered, torch.cat([values(rank, 6, device, torch.uint8) for rank in range(n)]))


@pytest.mark.parametrize("dtype", MOVED)
def test_all_gather_into_a_tensor(device, dtype, call, lay, me, n):
    gathered = lay(blank((n * 2, 3), device, dtype))
    call(dist.all_gather_into_tensor, gathered, lay(values(me, (2, 3), device, dtype)))
    same(gathered, torch.cat([values(rank, (2, 3), device, dtype) for rank in range(n)]))


def test_gathering_and_scattering_in_place(device, me, n):
    x = values(me, (n, 5000), device)
    dist.reduce_scatter_tensor(x[me], x)
    dist.all_gather_into_tensor(x, x[me])
    same(x, total(n, (n, 5000), device))


@pytest.mark.parametrize("rows", [0, 3, 4, "uneven"])
def test_lists_of_blocks(device, rows, call, lay, small_pieces, me, n):
    shapes = [(2 * rank if rows == "uneven" else rows, 3) for rank in range(n)]
    gathered = [lay(blank(shape, device)) for shape in shapes]
    call(dist.all_gather, gathered, lay(values(me, shapes[me], device)))
    same(gathered, [values(rank, shapes[rank], device) for rank in range(n)])

    blocks = [lay(values(me, shape, device, salt=rank)) for rank, shape in enumerate(shapes)]
    part = lay(blank(shapes[me], device))
    call(dist.reduce_scatter, part, blocks)
    same(part, total(n, shapes[me], device, salt=me))
    same(blocks, [values(me, shape, device, salt=rank) for rank, shape in enumerate(shapes)])


@pytest.mark.parametrize("shape", [(), (0,), (4, 3), (7, 5)])
def test_rooted_calls(device, shape, call, lay, small_pieces, me, n):
    root, everyones = n - 1, [values(rank, shape, device) for rank in range(n)]
    x = lay(values(me, shape, device))
    gathered = [lay(blank(shape, device)) for _ in range(n)] if me == root else None
    call(dist.gather, x, gathered, root)
    same(gathered, everyones if me == root else None)

    part = lay(blank(shape, device))
    call(dist.scatter, part, gathered, root)
    same(part, everyones[me])

    call(dist.reduce, x, root)
    same(x, sum(everyones) if me == root else everyones[me])


def test_a_list_longer_than_the_staging_buffer(device, me, n):
    count = _collectives.STAGING_BYTES // 4 // n + 1001
    gathered = [blank(count, device) for _ in range(n)]
    dist.all_gather(gathered, torch.arange(count, device=device) + float(me))
    assert all(
        torch.equal(gathered[rank], torch.arange(count, device=device) + float(rank)) for rank in range(n)
    )


@pytest.mark.parametrize("dtype", MOVED)
def test_all_to_all(device, dtype, call, lay, me, n):
    def block(sender, receiver, rows):
        return values(sender, (rows(sender, receiver), 3), device, dtype, salt=receiver)

    for is_even, rows in [(True, lambda *_: 2), (False, lambda sender, receiver: 2 * sender + receiver)]:
        sent, expected = [block(me, r, rows) for r in range(n)], [block(r, me, rows) for r in range(n)]
        sizes = [] if is_even else [[len(part) for part in parts] for parts in (expected, sent)]
        whole = lay(blank(torch.cat(expected).shape, device, dtype))
        call(dist.all_to_all_single, whole, lay(torch.cat(sent)), *sizes)
        same(whole, torch.cat(expected))

        parts = [lay(blank(part.shape, device, dtype)) for part in expected]
        call(dist.all_to_all, parts, [lay(part) for part in sent])
        same(parts, expected)


@pytest.mark.parametrize("with_device", [False, True])
def test_coalescing(device, with_device, me, n):
    def coalesced(function, *lists):
        with dist._coalescing_manager(
            device=torch.device(device) if with_device else None, async_ops=True
        ) as calls:
            for arguments in zip(*lists, strict=True):
                function(*arguments)
        calls.wait()

    sizes = (1, 300)
    tensors, parts = (
        [values(me, (n, size), device) for size in sizes],
        [blank(size, device) for size in sizes],
    )
    gathered = [blank((n, size), device) for size in sizes]
    coalesced(dist.reduce_scatter_tensor, parts, tensors)
    coalesced(dist.all_gather_into_tensor, gathered, parts)
    coalesced(dist.all_reduce, tensors)
    same(tensors + gathered, [total(n, (n, size), device) for size in sizes] * 2)

    lists = [[blank(size, device) for size in sizes] for _ in range(n)]
    dist.all_gather_coalesced(lists, parts)
    same(lists, [[tensor[rank] for tensor in tensors] for rank in range(n)])


def test_the_groups_own_short_forms(device, me, n):
    group, limit = dist.group.WORLD, datetime.timedelta(seconds=60)
    everyones = torch.stack([values(rank, n, device) for rank in range(n)])
    x = [everyones[me].clone() for _ in range(5)]
    parts, lists, swapped = blank((2, n), device), blank((2, n, n), device), blank(n, device)
    for work in [
        group.allreduce(x[0]),
        group.allreduce([x[1]], ReduceOp.MAX),
        group.allreduce(tensor=x[2], op=ReduceOp.MIN, timeout=limit),
        group.broadcast(x[3], 1),
        group.reduce(x[4], 0),
        group.allgather(list(lists[0]), everyones[me]),
        group.gather([] if me else list(lists[1]), everyones[me], root=0),
        group.scatter(parts[0], [] if me else list(everyones), 0),
        group.reduce_scatter(parts[1], list(everyones)),
        group.alltoall_base(swapped, everyones[me], [], [], limit),
        group.barrier(limit),
    ]:
        work.wait()
    same(x[:4], [everyones.sum(0), everyones.amax(0), everyones.amin(0), everyones[1]])
    same((lists[0], *parts, swapped), (everyones, everyones[me], n * everyones[me], everyones[:, me]))
    if me == 0:
        same((x[4], lists[1]), (everyones.sum(0), everyones))


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_sparse_sums(device, shape, call, me, n):
    x = (values(me, shape, device) * me).to_sparse(1)  # Rank 0 has no entries.
    call(dist.all_reduce, x)
    same(x.to_dense(), sum(values(rank, shape, device) * rank for rank in range(n)))


def test_autocast_leaves_the_lists_alone(device, me, n):
    blocks = list(values(me, (n, 3), device, torch.float16))
    parts, swapped = blank((2, 3), device, torch.float16), blank((n, 3), device, torch.float16)
    with torch.autocast(device, torch.bfloat16):
        dist.reduce_scatter(parts[0], blocks)
        dist.scatter(parts[1], None if me else blocks, 0)
        dist.all_to_all(list(swapped), blocks)
    mine = torch.stack([values(rank, (n, 3), device, torch.float16)[me] for rank in range(n)])
    same((*parts, swapped), (mine.sum(0), mine[0], mine))


def test_a_call_within_torch_func(device, n):
    def loss(x):
        dist.all_reduce(weight := x.detach() + 1)
        return (weight * x).sum()

    x = torch.arange(3.0, device=device)
    same(torch.func.grad(loss)(x), n * (x + 1))


@pytest.mark.only("cpu")
def test_tensors_without_values_need_no_other_rank(device, me):
    if me == 0:
        for mode in (FakeTensorMode(), torch.device("meta")):
            with mode:
                assert dist.all_reduce(torch.ones(3), async_op=True).is_completed()
                assert dist.isend(torch.ones(3), 1).is_completed()
        with pytest.raises(RuntimeError, match="would leave this call out"):
            make_fx(lambda x: dist.all_reduce(x), tracing_mode="fake")(torch.ones(3))


def test_objects(device, me, n):
    gathered, sent, part = [None] * n, [{"from": me}, "x" * 1000 * me], [None]
    dist.all_gather_object(gathered, {"rank": me, "tensor": values(me, me, device)})
    same(gathered, [{"rank": rank, "tensor": values(rank, rank, device)} for rank in range(n)])
    dist.broadcast_object_list(sent, 1, device=torch.device(device))
    assert sent == [{"from": 1}, "x" * 1000]
    dist.scatter_object_list(part, [[rank] * rank for rank in range(n)] if me == 0 else None)
    assert part == [[me] * me]


def test_autograd_and_inference_tensors_are_left_alone(device, call, lay, me, n):
    weight = values(me, 4, device).requires_grad_()
    saved = lay(weight.detach().clone())
    loss = (weight * saved).sum()
    call(dist.all_reduce, saved)
    loss.backward()
    same(weight.grad, total(n, 4, device))

    with torch.inference_mode():
        gathered = [lay(blank(4, device)) for _ in range(n)]
        call(dist.all_gather, gathered, lay(values(me, 4, device)))
    same(gathered, [values(rank, 4, device) for rank in range(n)])


def test_a_conjugate_input(device, me, n):
    part = blank(4, device, torch.complex64)
    dist.reduce_scatter_tensor(part, values(me, (n, 4), device, torch.complex64).conj())
    same(part, total(n, (n, 4), device, torch.complex64)[me].conj())


def test_bad_arguments_raise_on_every_rank_and_the_job_goes_on(device, call, me, n):
    x, freed = values(me, n, device), torch.ones(9, device=device)
    freed.untyped_storage().resize_(0)
    for error, text, *arguments in [
        (TypeError, "no ReduceOp.SUM for torch.float8_e5m2", dist.all_reduce, x.to(torch.float8_e5m2)),
        (TypeError, "no ReduceOp.AVG for torch.int32", dist.all_reduce, x.int(), ReduceOp.AVG),
        (TypeError, "no ReduceOp.BAND for torch.float32", dist.reduce, x, 0, ReduceOp.BAND),
        (TypeError, "not sparse", dist.broadcast, x.to_sparse(), 0),
        (TypeError, "no ReduceOp.MAX for sparse", dist.all_reduce, x.to_sparse(), ReduceOp.MAX),
        (ValueError, "has lost its memory", dist.all_reduce, freed),
        (ValueError, "share memory", dist.all_reduce, x.expand(2, n)),
        (ValueError, f"must have {n * n} elements, not {n}", dist.all_gather_into_tensor, x, x),
        (TypeError, "must have dtype torch.float32", dist.all_gather_into_tensor, x.double(), x[:1]),
        (ValueError, f"outputs must be {n}, not 1", dist.all_gather, [x], x),
        (ValueError, "do not divide the", dist.all_to_all_single, x, x, [2] * n, [2] * n),
        (ValueError, "do not divide among", dist.all_to_all_single, x[1:], x[1:]),
    ]:
        with pytest.raises(error, match=text):
            call(*arguments)
    call(dist.all_reduce, x)
    same(x, total(n, n, device))

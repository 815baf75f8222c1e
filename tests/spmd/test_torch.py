"""PyTorch tensors as local operands, and as views of symmetric arrays."""

from functools import partial

import ml_dtypes
import pytest

import pyshmem as shmem
from pyshmem import ops
from tests.spmd.helpers import host

pytestmark = pytest.mark.large  # Importing PyTorch takes seconds.


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    return torch


def test_from_dlpack_shares_a_symmetric_arrays_memory(torch, device, me, left, right):
    a = shmem.zeros((2, 3), "float32", device=device)
    tensor = torch.from_dlpack(a)
    assert tensor.device.type == device
    shmem.put(a[0], me + 1, right)
    shmem.put(tensor[1, 1:], [5, 6], right)
    shmem.barrier_all()
    tensor[1, 0] = 4
    assert tensor.tolist() == host(a).tolist() == [[left + 1] * 3, [4, 5, 6]]


@pytest.mark.parametrize("name", ["int64", "float16", "bfloat16", "float32", "complex64"])
def test_put_and_get(torch, device, me, left, right, name):
    def values(pe):
        return (torch.arange(12).reshape(3, 4) + pe).to(getattr(torch, name))

    a = shmem.empty((4, 3), ml_dtypes.bfloat16 if name == "bfloat16" else name, device=device)
    for home in sorted({"cpu", device}):
        shmem.put(a, values(me).to(home).T, right)
        shmem.barrier_all()
        got = values(0).to(home)
        shmem.get(got.T, a, me)
        assert got.tolist() == values(left).tolist()
        shmem.barrier_all()


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_collectives_on_tensors_that_require_grad(torch, device, me, n, name):
    def full(count, value):
        return torch.full((count,), value, dtype=getattr(torch, name)).to(device).requires_grad_()

    weights, gathered = full(3000, me + 1), full(2 * n, 0)
    shmem.fcollect(gathered, weights[:2])
    shmem.sum_reduce(weights, weights)
    assert gathered.tolist() == [pe + 1 for pe in range(n) for _ in range(2)]
    assert weights.tolist() == [n * (n + 1) // 2] * 3000 and weights.requires_grad


def test_a_default_device_changes_nothing(torch, device, me, n):
    """It is a mode that sees every call on a tensor, and which the core turns off while it reads one."""
    with torch.device(device):
        for _ in range(2):  # The core reads a tensor by itself once it has seen the dtype.
            total, rows = torch.nn.Parameter(torch.zeros(())), torch.zeros(n, 2)
            shmem.sum_reduce(total, torch.tensor(me + 1.0))
            shmem.fcollect(rows.T[1], total)
            assert rows.tolist() == [[0, n * (n + 1) // 2]] * n and total._version == rows._version == 1
        assert torch.empty(0).device.type == device


def test_alltoallv_returns_a_tensor_for_a_tensor(torch, device, me, n):
    source, target = (
        torch.full((n * me, 2), me, device=device),
        torch.zeros(n * n, 2, dtype=torch.int64, device=device),
    )
    for counts in (torch.full((n,), me, dtype=torch.int32, device=device), torch.full((n,), me)):
        received = shmem.alltoallv(target, source, counts)
        assert (received.device, received.dtype, received.tolist()) == (
            counts.device,
            torch.int64,
            [*range(n)],
        )
        assert target[: received.sum(), 1].tolist() == received.repeat_interleave(received).tolist()


def test_sums_keep_subnormal_numbers_that_pytorch_flushes(torch, n):
    tiny = torch.ones(3, dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        shmem.sum_reduce(tiny, tiny)
    finally:
        torch.set_flush_denormal(False)
    assert tiny.view(torch.int32).tolist() == [n] * 3


def test_tensors_in_atomics(torch, device, right):
    a, fetch = shmem.array([5, 0, 0], device=device), torch.tensor([0]).to(device)
    shmem.atomic_fetch_inc_nbi(fetch, a[:1], right)
    shmem.atomic_add_at(a, torch.tensor([1, 2, 1]).to(device), torch.tensor([1, 2, 3]).to(device), right)
    shmem.barrier_all()
    assert fetch.item() == 5 and list(host(a)) == [6, 4, 2]


def test_access_by_index_to_a_tensor_gives_tensors(torch, device, me, right):
    table = torch.from_dlpack(shmem.full((5, 2), me, "int16", device=device)).view(torch.bfloat16)
    counts, indices = (
        torch.from_dlpack(shmem.zeros(5, "int32", device=device)),
        torch.tensor([4, 1]).to(device),
    )
    rows = torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16).to(device)
    shmem.put_at(table, indices, rows, right)
    shmem.quiet()
    got, version = shmem.get_at(table, indices.flip(0), torch.full_like(indices, right)), counts._version
    assert got.device == table.device and torch.equal(got, rows.flip(0))
    old = shmem.atomic_fetch_add_at(counts, [2, 2], 7, me)
    assert old.dtype == torch.int32 and sorted(old.tolist()) == [0, 7] and counts._version > version


def test_dtypes_must_be_equal(torch, device, right):
    a = shmem.zeros(2, "float16", device=device)
    with pytest.raises(TypeError, match="bfloat16"):
        shmem.put(a, torch.ones(2, dtype=torch.bfloat16).to(device), right)
    shmem.barrier_all()
    assert not host(a).any()


def test_tensor_operations(torch, device, me, n):
    torch.manual_seed(0)
    image, weight = torch.randn(1, 4, 3 * n, 5).double(), torch.randn(6, 4, 3, 3).double()
    part = image[:, :, 3 * me : 3 * me + 3].to(device).contiguous(memory_format=torch.channels_last)
    x = ops.from_local(part, 2)
    assert torch.from_dlpack(x.local).data_ptr() == part.data_ptr()
    out = torch.empty(1, 6, 3 * n, 5, dtype=torch.float64, device=device)
    with torch.no_grad():
        ops.conv(x, torch.nn.Parameter(weight.to(device)), pads=[1] * 4).gather(out=out)
    torch.testing.assert_close(out.cpu(), torch.conv2d(image, weight, padding=1))


def test_autograds_zeros_are_zeros(torch, device):
    def zeros():
        x = torch.ones(5, device=device, requires_grad=True)
        (slope,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x)
        assert curvature._is_zerotensor()
        return curvature

    total, in_place = torch.ones(5, device=device), zeros()
    shmem.sum_reduce(total, zeros())
    shmem.sum_reduce(in_place, total + 1)
    assert total.tolist() == [0] * 5 and in_place.tolist() == [shmem.n_pes()] * 5


def test_a_saved_tensor_that_a_call_changes_is_refused_by_autograd(torch, device, me, right):
    a = shmem.ones(4, "float32", device=device)

    def replay(record, *bindings):
        commands = shmem.CommandBuffer(device=device)
        record(commands)
        commands.end()
        return lambda: commands.submit(bindings=bindings).wait()

    def split(tensor):
        return ops.from_local(tensor[None])

    # Each prepares a call, before the tensor is saved.
    changes = [
        lambda t: lambda: shmem.get(t, a, right),
        lambda t: lambda: shmem.iget(t, a, right),
        lambda t: lambda: shmem.sum_reduce(t, a),
        lambda t: lambda: shmem.atomic_fetch_nbi(t[:1], a[:1], right),
        lambda t: partial(ops.rms_norm, split(torch.ones_like(t)), out=split(t)),
        lambda t: replay(lambda commands: commands.copy(t, a)),
        lambda t: replay(lambda commands: commands.fill(commands.slot(a)[1:], 2.0), t),
    ]
    for prepare in changes:
        saved, weight = torch.ones(4, device=device), torch.ones(4, device=device, requires_grad=True)
        change = prepare(saved)
        loss = (weight * saved).sum()
        change()
        shmem.quiet()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    # Neither a source nor this PE's copy of a peer's target changes.
    view = torch.from_dlpack(a)
    loss = (weight * saved * view).sum()
    if right != me:
        shmem.put(view, torch.ones_like(saved), right)
    shmem.sum_reduce(torch.empty_like(saved), saved)
    loss.backward()


def test_tensors_whose_memory_is_not_their_values_are_refused(torch, device, n, right):
    a, dense = shmem.zeros(2, "float32", device=device), torch.ones(2, device=device)
    freed = dense.clone()
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    for tensor, error, message in [
        (dense.to_sparse(), TypeError, "sparse_coo"),
        (dense.to("meta"), TypeError, "meta"),
        (fake, TypeError, "FakeTensor"),
        (freed, ValueError, "lost its memory"),
        (torch._neg_view(dense), ValueError, "resolve_neg"),
    ]:
        with pytest.raises(error, match=message):
            shmem.put(a, tensor, right)
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(lambda row: shmem.put(a, row, right))(dense.expand(3, 2))
    with pytest.raises(ValueError, match="share memory"):
        shmem.fcollect(dense[:1].expand(2 * n), dense)
    shmem.barrier_all()
    assert not host(a).any() and dense.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_tensors_move(torch, device, me, n, name):
    mine = torch.full((3, 2), me % 4 + 1.0, device=device).to(getattr(torch, name))
    everyone = torch.zeros(3, 2 * n, device=device).to(mine.dtype)
    shmem.fcollect(everyone.T, mine.T)
    assert everyone.float().tolist() == [[pe % 4 + 1 for pe in range(n) for _ in range(2)]] * 3


def test_operations_refuse_tensors_that_want_gradients(torch, device):
    weight, rows = torch.nn.Parameter(torch.ones(3, 2, device=device)), torch.ones(4, 2, device=device)
    x = ops.shard(rows)
    with torch.no_grad():
        split_weight = ops.from_local(weight)
        assert ops.linear(x, weight).gather().tolist() == [[2] * 3] * 4
    for call in (
        lambda: ops.linear(x, weight),
        lambda: ops.linear(x, split_weight),
        lambda: ops.shard(weight * 2),
        lambda: ops.from_local(weight),
        lambda: x.with_local(weight),
    ):
        with pytest.raises(ValueError, match=r"requires gradients.*torch\.no_grad"):
            call()


def test_calls_within_a_compiled_function(torch, device, me, n, left, right):
    a, counts = shmem.zeros(4, "float32", device=device), shmem.zeros(2, "int64")

    @torch.compile(backend="aot_eager")
    def step(x):
        y = x * 2
        shmem.sum_reduce(y, y)
        shmem.put(a[1:], y[:3] + shmem.my_pe(), right)
        shmem.atomic_add_at(counts, [1, 1], 1, right)
        shmem.barrier_all()
        z = torch.empty(4 * n, device=device)
        ops.from_local(y + 1).gather(out=z)
        return z * 3

    for value in (1, 2):
        assert step(torch.full((4,), float(value), device=device)).tolist() == [6 * value * n + 3] * 4 * n
        assert host(a).tolist() == [0] + [2 * value * n + left] * 3 and counts.tolist() == [0, 2 * value]
        shmem.barrier_all()


@pytest.mark.parametrize("move", ["resize_", "data"])
def test_a_kept_tensor_that_has_moved_is_refused(torch, device, move):
    tensor, commands = torch.ones(4, device=device), shmem.CommandBuffer(device=device)
    x = ops.from_local(tensor)
    commands.copy(torch.empty_like(tensor), tensor)
    commands.end()
    tensor.resize_(1 << 20) if move == "resize_" else setattr(tensor, "data", tensor * 3)
    for use in (x.gather, commands.submit):
        with pytest.raises(ValueError, match="has left the memory"):
            use()


def test_a_slot_of_an_operation_refuses_a_tensor_that_wants_gradients(torch, device):
    weight, x = torch.ones(2, 2, device=device), ops.shard(torch.ones(4, 2, device=device))
    commands = shmem.CommandBuffer(device=device)
    commands.call(ops.linear, x, commands.slot(weight), out=ops.linear(x, weight))
    commands.end()
    with pytest.raises(ValueError, match="requires gradients"):
        commands.submit(bindings=[torch.nn.Parameter(weight)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_that_would_drop_a_call_are_refused(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    def summed(x):
        shmem.sum_reduce(x, x)
        return x * 1

    for trace in (partial(torch.jit.trace, summed), make_fx(summed)):
        with pytest.raises(RuntimeError, match="leave this call out"):
            trace(torch.ones(2))


def test_a_view_of_autograds_zeros_is_no_target(torch, me):
    with pytest.raises(ValueError, match="read-only"):
        shmem.get(torch._efficientzerotensor(4)[:2], shmem.ones(2, "float32"), me)

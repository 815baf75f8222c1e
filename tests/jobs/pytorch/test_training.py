"""PyTorch's ways of training in parallel give the parameters that one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.jobs.pytorch.helpers import same, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

WIDTH, BATCH = 24, 48  # Up to 4 ranks divide them.


@pytest.fixture(autouse=True)
def one_gpu(device):
    """A mesh would otherwise choose a device by rank."""
    if device == "cuda":
        torch.cuda.set_device(torch.cuda.current_device())


def network(device, blocks=2, seed=0):
    torch.manual_seed(seed)
    layers = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(blocks)
    ]
    return nn.Sequential(*layers).to(device, torch.float64)


def batch(device):
    return torch.randn(BATCH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(
        device
    )


def train(model, x, backward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        backward() if backward else nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
    return model


def check(model, reference):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(reference.parameters()), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("variant", ["plain", "views", "unused", "hook"])
def test_ddp(device, variant, me, n):
    options = {"gradient_as_bucket_view": variant == "views", "find_unused_parameters": variant == "unused"}
    model = nn.parallel.DistributedDataParallel(network(device, seed=me), bucket_cap_mb=0.005, **options)
    if variant == "hook":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    check(train(model, batch(device).chunk(n)[me]), train(network(device), batch(device)))


def test_powersgd_gives_the_same_whether_or_not_its_buckets_overlap(device, me, n):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the hook would synchronize a GPU")

    def trained(overlap):
        def hook(state, bucket):
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            if not overlap:
                future.wait()
            return future

        model = nn.parallel.DistributedDataParallel(network(device, 4), bucket_cap_mb=0.005)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), hook)
        return train(train(model, x), x)

    x = batch(device).chunk(n)[me]
    check(trained(overlap=True), trained(overlap=False))


def test_ddp_with_sparse_gradients(device, me, n):
    model = nn.parallel.DistributedDataParallel(nn.Embedding(n + 1, 2, sparse=True, device=device))
    model(torch.tensor([me, n], device=device)).sum().backward()
    torch.testing.assert_close(model.module.weight.grad.to_dense()[:, 0].tolist(), [1 / n] * n + [1.0])


def test_compiled_ddp(device, me, n):
    model = network(device, seed=me)
    model.register_buffer("rank", torch.tensor(me, device=device))  # DDP broadcasts it in each forward pass.
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    check(train(compiled, batch(device).chunk(n)[me]), train(network(device), batch(device)))


def test_a_compiled_function_breaks_its_graph_at_other_calls(device, me, n, left, right):
    @torch.compile(backend="eager")
    def function(x):
        x, got = x + 1, torch.empty_like(x)
        dist.broadcast(x, 1)
        dist.all_reduce(x, async_op=True).wait()
        send = dist.isend(x + me, right)
        dist.recv(got, left)
        send.wait()
        return got * 2

    same(function(values(me, 4, device)), 2 * (n * (values(1, 4, device) + 1) + left))


def test_fsdp2(device, me, n):
    model, mesh = network(device), init_device_mesh(device, (n,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    check(train(model, batch(device).chunk(n)[me]), train(network(device), batch(device)))


def test_tensor_parallelism_within_fsdp2(device, n):
    """With 4 ranks, the mesh is 2 by 2."""
    rows = 2 if n == 4 else 1
    model, mesh = (
        network(device),
        init_device_mesh(device, (rows, n // rows), mesh_dim_names=("data", "tensor")),
    )
    for block in model:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    x = batch(device).chunk(rows)[mesh["data"].get_local_rank()]
    check(train(model, x), train(network(device), batch(device)))


@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B])
def test_pipelining(device, kind, me, n):
    x, stage = batch(device), network(device, n)[me]
    schedule = kind(PipelineStage(stage, me, n, x.device), 4, loss_fn=nn.functional.mse_loss)
    train(stage, x, lambda: schedule.step(*[x] * (me == 0), target=x if me == n - 1 else None))
    check(stage, train(network(device, n), x)[me])


def test_redistributing_a_dtensor(device, n):
    x, mesh = values(0, (7, 10), device), init_device_mesh(device, (n,))
    same(distribute_tensor(x, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).full_tensor(), x)
    same(DTensor.from_local(x, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).full_tensor(), n * x)


def test_a_distributed_checkpoint(device, tmp_path, n):
    from torch.distributed import checkpoint

    folder, mesh = [tmp_path], init_device_mesh(device, (n,))
    dist.broadcast_object_list(folder)
    saved, loaded = (distribute_tensor(values(i, (7, 10), device), mesh, [Shard(i)]) for i in range(2))
    checkpoint.async_save({"x": saved}, checkpoint_id=folder[0]).result()
    checkpoint.load({"x": loaded}, checkpoint_id=folder[0])
    same(loaded.full_tensor(), values(0, (7, 10), device))


def test_a_compiled_function(device, me, n):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        part = functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)
        whole = functional.all_gather_tensor(part + 1, 0, dist.group.WORLD)
        dist.all_reduce(whole)
        return functional.all_to_all_single(whole, None, None, dist.group.WORLD) * 2

    total = sum(values(rank, (n, 4), device) for rank in range(n))
    same(function(values(me, (n, 4), device)), (2 * n * (total[me] + 1)).expand(n, 4))


@pytest.mark.only("cuda")
def test_inductors_cuda_graphs(device, n):
    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def function(x):
        return (
            functional.all_gather_tensor(
                functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, 0, dist.group.WORLD
            )
            + 1
        )

    for step in range(4):  # It warms up, captures, and replays.
        assert function(torch.full((1000,), float(step), device=device)).unique().tolist() == [
            2 * n * step + 2
        ]


@pytest.mark.parametrize("backend", ["pyshmem", "gloo"])
def test_the_compilers_calls_with_outputs(device, backend, me, n):
    operators, group = torch.ops._c10d_functional, dist.new_group(backend=backend)
    part, whole = torch.empty(4, device=device), torch.empty(n * 4, device=device)
    x = values(me, n * 4, device)
    operators.wait_tensor(operators.reduce_scatter_tensor_out(x, "sum", n, group.group_name, out=part))
    operators.wait_tensor(operators.all_gather_into_tensor_out(part, n, group.group_name, out=whole))
    same(whole, sum(values(rank, n * 4, device) for rank in range(n)))
    dist.destroy_process_group(group)


def test_a_graph_may_wait_for_an_eager_call(device, n):
    x = torch.ones(1 << 20, device=device)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        assert functional.wait_tensor(x).unique().tolist() == [n]

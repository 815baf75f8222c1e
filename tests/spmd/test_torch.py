"""PyTorch tensors as local operands, and as views of symmetric arrays."""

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


def test_tensors_in_atomics(torch, device, right):
    a, fetch = shmem.array([5, 0, 0], device=device), torch.tensor([0]).to(device)
    shmem.atomic_fetch_inc_nbi(fetch, a[:1], right)
    shmem.atomic_add_at(a, torch.tensor([1, 2, 1]).to(device), torch.tensor([1, 2, 3]).to(device), right)
    shmem.barrier_all()
    assert fetch.item() == 5 and list(host(a)) == [6, 4, 2]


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
    ops.conv(x, torch.nn.Parameter(weight.to(device)), pads=[1] * 4).gather(out=out)
    torch.testing.assert_close(out.cpu(), torch.conv2d(image, weight, padding=1))

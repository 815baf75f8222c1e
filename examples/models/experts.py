"""Train a layer of experts that are spread over the PEs, and compare it with the same layer in one process.

pyshmem run -n 3 examples/models/experts.py
"""

import copy
import itertools

import torch
from torch import nn

import pyshmem as shmem
from pyshmem import moe

EXPERTS, TOP_K, WIDTH, TOKENS, STEPS = 8, 2, 32, 64, 30  # TOKENS on each PE


class Layer(nn.Module):
    """The whole layer, in one process."""

    def __init__(self):
        super().__init__()
        self.embed, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )

    def forward(self, x):
        x = self.embed(x)
        scores, ids = self.router(x).topk(TOP_K)
        return x + self.mix(x, ids, scores.softmax(1))

    def mix(self, x, ids, weights):
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        return (outputs.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


class SpreadLayer(Layer):
    """A copy of a layer with only this PE's experts."""

    def __init__(self, whole, device):
        super().__init__()
        self.dispatcher = moe.Dispatcher(EXPERTS, TOP_K, TOKENS, WIDTH, torch.float64, device)
        self.embed, self.router = copy.deepcopy(whole.embed), copy.deepcopy(whole.router)
        self.experts = nn.ModuleList(copy.deepcopy(whole.experts[e]) for e in self.dispatcher.experts)

    def mix(self, x, ids, weights):
        batch = self.dispatcher.dispatch(x, ids)
        bounds = itertools.pairwise(batch.offsets.tolist())  # A grouped product would leave them on the GPU.
        outputs = [expert(batch.tokens[a:b]) for expert, (a, b) in zip(self.experts, bounds, strict=True)]
        return self.dispatcher.combine(torch.cat(outputs) if outputs else batch.tokens, batch, weights)


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
on_gpu = torch.cuda.is_available()
device = torch.device("cuda", shmem.zeros(0, device="cuda").device.id) if on_gpu else torch.device("cpu")

torch.manual_seed(0)  # Every PE draws the same layer and data.
whole = Layer().to(device, torch.float64)
inputs = torch.randn(n * TOKENS, WIDTH).to(device, torch.float64)
targets = inputs.roll(1, 1).tanh()
spread, mine = SpreadLayer(whole, device), slice(me * TOKENS, (me + 1) * TOKENS)

losses = []
for _ in range(STEPS):
    # The experts' gradients already count every PE's tokens. Those of the shared parameters need a sum.
    loss = (spread(inputs[mine]) - targets[mine]).square().sum() / targets.numel()
    loss.backward()
    loss = loss.detach()
    for total in (loss, *(p.grad for part in (spread.embed, spread.router) for p in part.parameters())):
        shmem.sum_reduce(total, total)
    losses.append(loss.item())

    expected = (whole(inputs) - targets).square().mean()
    expected.backward()
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-10, atol=0)
    with torch.no_grad():
        for parameter in (*spread.parameters(), *whole.parameters()):
            parameter -= 2 * parameter.grad
            parameter.grad = None

for e, expert in zip(spread.dispatcher.experts, spread.experts, strict=True):
    torch.testing.assert_close(expert.state_dict(), whole.experts[e].state_dict(), rtol=0, atol=1e-10)
assert losses[-1] < losses[0] / 4
if me == 0:
    print(f"{n} PEs: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as it does in one process")

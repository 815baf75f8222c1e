"""Compares an operation on parts, and all its gradients, with one process's in float64."""

import itertools
import random

import torch

from tests.jobs.pytorch.helpers import WORLD

TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def random_sizes(seed, total, ranks=WORLD.size):
    """Uneven parts, and often empty ones."""
    rng = random.Random(seed)
    cuts = sorted(rng.choice([0, total, *[rng.randint(0, total)] * 6]) for _ in range(ranks - 1))
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def assert_near(actual, expected, dtype, label):
    """Errors are relative to the largest entry, since a sum's small entries have the errors of its terms."""
    assert actual.shape == expected.shape, label
    bound = TOLERANCES[dtype] * max(float(expected.detach().abs().max()) if expected.numel() else 0, 0.1)
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=0, atol=bound, msg=lambda text: f"{label}: {text}"
    )


def compare(ours, theirs, split, whole, dim, device, dtype=torch.float64, sizes=None, seed=0, prepare=None):
    """`split` and `whole` are operands in float64, and both functions take them in that order.

    `sizes` has those of each split operand. Returns the lengths of the result's parts.
    """
    split, whole = (
        [None if t is None else t.to(dtype).double().detach() for t in group] for group in (split, whole)
    )
    sizes = sizes or [random_sizes(seed, t.shape[dim]) for t in split]
    parts = [
        t.split(lengths, dim)[WORLD.rank].to(device, dtype, copy=True)
        for t, lengths in zip(split, sizes, strict=True)
    ]
    own = [
        *map(prepare or torch.Tensor.contiguous, parts),
        *(None if t is None else t.to(device, dtype, copy=True) for t in whole),
    ]
    for tensor in (*own, *split, *whole):
        if tensor is not None:
            tensor.requires_grad_()
    y, expected = ours(*own), theirs(*split, *whole)
    lengths, dy = WORLD.allgather(y.shape[dim]), normal(seed + 1, *expected.shape).to(dtype).double()
    assert y.dtype == dtype and sum(lengths) == expected.shape[dim]
    assert_near(y, expected.split(lengths, dim)[WORLD.rank], dtype, "the result")
    y.backward(dy.split(lengths, dim)[WORLD.rank].to(device, dtype))
    expected.backward(dy)
    for index, (part, tensor, lengths_in) in enumerate(zip(own, split, sizes, strict=False)):
        assert_near(
            part.grad, tensor.grad.split(lengths_in, dim)[WORLD.rank], dtype, f"the gradient of part {index}"
        )
    for index, (mine, tensor) in enumerate(zip(own[len(split) :], whole, strict=True)):
        if tensor is not None:
            assert_near(
                sum(WORLD.allgather(mine.grad.cpu().double())),
                tensor.grad,
                dtype,
                f"the gradient of weight {index}",
            )
    return lengths


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)

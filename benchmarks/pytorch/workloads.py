"""The operands of the suites that train."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..harness.world import check

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
TOKENS, HEADS = {"cpu": 2048, "cuda": 16384}, {"cpu": 4, "cuda": 16}
IMAGES = {"cpu": (1, 32, 384, 384), "cuda": (1, 64, 2048, 2048)}


def random(shape: tuple[int, ...], device: str, seed: int) -> Tensor:
    """The same on every PE."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, dtype=DTYPES[device], device=device, generator=generator)


def conv_operands(device: str, order: str, shape: tuple[int, ...] | None = None) -> list[Tensor]:
    """An image and 3 x 3 filters that keep its channels, which are "first" or "last" in memory."""
    shape = shape or IMAGES[device]
    memory_format = torch.channels_last if order == "last" else torch.contiguous_format
    operands = random(shape, device, 0), random((shape[1], shape[1], 3, 3), device, 1)
    return [operand.contiguous(memory_format=memory_format).requires_grad_() for operand in operands]


def finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def check_near(actual: Iterable[Tensor], expected: Iterable[Tensor], name: str) -> None:
    for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
        error = float(((ours - right).abs().max() / right.abs().max()).detach())
        check(error < (2**-5 if ours.itemsize == 2 else 1e-3), f"result {index} of {name} is off by {error}")

"""Both passes of pyshmem.torch's attention and convolution on one PE, beside PyTorch's own."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import pyshmem.torch as pt
from pyshmem.ops._attention import launch

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from .workloads import HEADS, TOKENS, check_near, conv_operands, finish, random

SINKS, WINDOW = 128, 4096
DOCUMENTS = [0, 1000, 5000, 9000, 9300, 12800, TOKENS["cuda"]]

Attend = Callable[..., Tensor]
Sees = Callable[[Any, Any], Any]  # whether query i sees key j


def tables(ctx: Context) -> Iterator[TableSpec]:
    where = "CPU" if ctx.device == "cpu" else "GPU"
    cases = {f"channels {order}": partial(_conv_case, ctx, order) for order in ("first", "last")}
    yield TableSpec(f"{where} convolution, both passes, 1 PE", "ms", cases, communicates=False)
    if ctx.device == "cpu":
        return
    shapes = {f"width {w}, {mask}": (w, mask == "causal") for w in (64, 128) for mask in ("full", "causal")}
    cases = {name: partial(_dense_case, ctx, *shape) for name, shape in shapes.items()}
    cases |= {f"{name}, as ranges": partial(_dense_case, ctx, *shape, True) for name, shape in shapes.items()}
    cases |= {name: partial(_sparse_case, ctx, name) for name in ("sink and window", "causal documents")}
    yield TableSpec("GPU bfloat16 attention, backward, 1 PE", "TFLOP/s", cases, communicates=False)
    for way in ("forward", "backward"):
        cases = {
            name: partial(_ampere_case, ctx, *shape, way == "backward") for name, shape in shapes.items()
        }
        yield TableSpec(
            f"GPU bfloat16 attention by Ampere's kernel, {way}", "TFLOP/s", cases, communicates=False
        )


def _conv_case(ctx: Context, order: str) -> Case:
    operands, iters = conv_operands(ctx.device, order), ctx.iters(5 if ctx.device == "cuda" else 1)
    dy = torch.randn_like(operands[0])

    def step(conv: Callable[..., Tensor]) -> list[Tensor]:
        y = conv(*operands, padding=1)
        return [y, *torch.autograd.grad(y, operands, dy)]

    def sample(conv: Callable[..., Tensor]) -> float:
        return timing.slowest(timing.loop(iters, step, conv, then=partial(finish, ctx.device))) / iters * 1e3

    check_near(step(pt.conv), step(functional.conv2d), "convolution")
    return Case(
        partial(sample, pt.conv), {"PyTorch": lambda: partial(sample, functional.conv2d)}, 0.95, samples=5
    )


class _Attention:
    """Operands under one mask. Only the pairs that it leaves count as work, and 2.5 times backwards."""

    def __init__(self, ctx: Context, width: int, sees: Sees, backward: bool = True) -> None:
        self._iters, self._backward = ctx.iters(5), backward
        shape = 1, TOKENS["cuda"], HEADS["cuda"], width
        *self._operands, self._dy = (random(shape, "cuda", seed) for seed in range(4))
        positions = torch.arange(shape[1], device="cuda")
        self._seen = sees(positions[:, None], positions).expand(shape[1], -1)
        self._flops = (10 if backward else 4) * int(self._seen.count_nonzero()) * shape[2] * width

    def sampler(self, attend: Attend) -> timing.Sampler:
        operands = [operand.detach().requires_grad_(self._backward) for operand in self._operands]
        y = attend(*operands)
        step = (
            partial(torch.autograd.grad, y, operands, self._dy, retain_graph=True)
            if self._backward
            else partial(attend, *operands)
        )
        check_near(
            [y[:, :, :1], *(g[:, :, :1] for g in (step() if self._backward else ()))],
            self._first_head(),
            "attention",
        )
        batch = timing.loop(self._iters, step, then=torch.cuda.synchronize)
        return lambda: self._flops * self._iters / timing.elapsed(batch) / 1e12

    def _first_head(self) -> list[Tensor]:
        """Its result and gradients, from the whole matrix of scores in float32."""
        q, k, v = operands = [x[0, :, 0].float().requires_grad_() for x in self._operands]
        y = (q @ k.T * q.shape[1] ** -0.5).masked_fill(~self._seen, -torch.inf).softmax(1) @ v
        gradients = torch.autograd.grad(y, operands, self._dy[0, :, 0].float()) if self._backward else ()
        return [x[None, :, None] for x in (y, *gradients)]


def _dense(causal: bool) -> Sees:
    return (lambda i, j: j <= i) if causal else (lambda i, j: j >= 0)


def _by_head(attend: Attend, *operands: Tensor) -> Tensor:
    return attend(*(operand.transpose(1, 2) for operand in operands)).transpose(1, 2)


def _pytorch(backend: SDPBackend, causal: bool, *operands: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _by_head(partial(functional.scaled_dot_product_attention, is_causal=causal), *operands)


def _dense_case(ctx: Context, width: int, causal: bool, as_ranges: bool = False) -> Case:
    """One PE leaves a plain call to PyTorch. With ranges, it takes the kernels that split calls take."""
    problem = _Attention(ctx, width, _dense(causal))
    ranges = torch.tensor([0, TOKENS["cuda"], 0, 0], device="cuda") if as_ranges else None
    ours = problem.sampler(partial(pt.attention, causal=causal, key_ranges=ranges))
    peer = partial(problem.sampler, partial(_pytorch, SDPBackend.CUDNN_ATTENTION, causal))
    return Case(ours, {"cuDNN": peer}, 0.95, samples=3)


def _ampere_case(ctx: Context, width: int, causal: bool, backward: bool) -> Case:
    """A range that holds every key makes the call take pyshmem's own kernels."""
    problem = _Attention(ctx, width, _dense(causal), backward)
    every_key = torch.tensor([0, TOKENS["cuda"], 0, 0], device="cuda")
    gpu = launch.describe_gpu(torch.cuda.current_device())
    as_ampere = mock.patch.object(launch, "describe_gpu", lambda _: gpu and gpu._replace(is_hopper=False))
    ours = as_ampere(problem.sampler)(partial(pt.attention, causal=causal, key_ranges=every_key))
    peer = partial(problem.sampler, partial(_pytorch, SDPBackend.FLASH_ATTENTION, causal))
    return Case(as_ampere(ours), {"FlashAttention-2": peer}, 0.85, samples=3)


def _sparse_case(ctx: Context, name: str) -> Case:
    tokens = TOKENS["cuda"]
    positions = torch.arange(tokens, device="cuda")
    document = torch.bucketize(positions, torch.tensor(DOCUMENTS, device="cuda"), right=True)
    ranges = torch.tensor([0, SINKS, 1 - WINDOW, WINDOW], device="cuda").repeat(tokens, 1)
    ranges[:, 2] += positions
    has_window = name == "sink and window"

    def sees(i: Any, j: Any) -> Any:
        return (j <= i) & ((j < SINKS) | (i - j < WINDOW) if has_window else document[i] == document[j])

    def peer() -> timing.Sampler:
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        torch._functorch.config.donated_buffer = False  # The backward pass runs many times.
        mask = flex.create_block_mask(lambda batch, head, i, j: sees(i, j), 1, 1, tokens, tokens)
        return problem.sampler(
            partial(_by_head, partial(torch.compile(flex.flex_attention, dynamic=False), block_mask=mask))
        )

    problem = _Attention(ctx, 128, sees)
    limit: dict[str, Any] = {"key_ranges": ranges} if has_window else {"cu_seqlens": DOCUMENTS}
    return Case(
        problem.sampler(partial(pt.attention, causal=True, **limit)), {"FlexAttention": peer}, 1.25, samples=3
    )

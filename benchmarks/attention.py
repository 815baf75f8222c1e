"""bfloat16 attention on one PE's GPU, beside PyTorch's cuDNN attention and FlexAttention.

Only the pairs of query and key that the mask leaves are counted as work.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import harness
import pyshmem as shmem
from harness import Case, Options, check
from kernel_sides import note_gpu
from pyshmem import ops

TOKENS, HEADS = 16384, 16
SINKS, WINDOW = 128, 4096
DOCUMENT_TOKENS = 256, 4096  # lengths are uniform between these
CHECKED = np.linspace(0, TOKENS - 1, 100, dtype=int)  # queries

Rule = Callable[[Any, Any], Any]  # whether query i sees key j, for arrays of both


class Problem:
    """Random operands, and the trials that attend over them under one mask."""

    def __init__(self, width: int, sees: Rule, options: Options) -> None:
        rng = cupy.random.default_rng(width)
        self._rounds = options.rounds(10)
        self._operands = [
            rng.standard_normal((TOKENS, HEADS, width), np.float32).astype(ml_dtypes.bfloat16) for _ in "qkv"
        ]
        positions = cupy.arange(TOKENS, dtype=np.int32)
        visible = cupy.broadcast_to(sees(positions[:, None], positions), (TOKENS, TOKENS))
        self._flops = 4 * int(cupy.count_nonzero(visible)) * HEADS * width

        q, k, v = (a.astype(np.float32).astype(np.float64).swapaxes(0, 1) for a in self._operands)
        weights = cupy.exp(q[:, CHECKED] @ k.swapaxes(1, 2) / width**0.5) * visible[CHECKED]
        self._expected = (weights @ v / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)

    def ours(self, **keywords: Any) -> harness.Trial:
        attend = partial(ops.attention, *(ops.from_local(a, 0) for a in self._operands), **keywords)
        return partial(self._trial, attend, lambda y: y.local.astype(np.float32))

    def theirs(self, torch: Any, attend: Callable[..., Any]) -> harness.Trial:
        """PyTorch gets its own layout, with the tokens of a head together."""
        tensors = [torch.from_dlpack(a.view(np.int16)).view(torch.bfloat16) for a in self._operands]
        attend = partial(attend, *(tensor.transpose(0, 1).contiguous()[None] for tensor in tensors))
        return partial(self._trial, attend, lambda y: cupy.from_dlpack(y[0].transpose(0, 1).float()))

    def _trial(self, attend: Callable[[], Any], as_floats: Callable[[Any], Any]) -> float:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        y = attend()  # the GPU is busy when the clock starts
        start.record()
        for _ in range(self._rounds):
            y = attend()
        stop.record()
        error = abs(as_floats(y)[CHECKED] - self._expected).max(axis=2) / abs(self._expected).max(axis=2)
        check(error.max() < 2**-6, f"attention is off by {error.max()} of a row's largest value")
        return float(self._flops * self._rounds / cupy.cuda.get_elapsed_time(start, stop) / 1e9)


def start(options: Options) -> Any:
    """Returns PyTorch, if it is wanted and can use the GPU."""
    shmem.init()
    shmem.device_ctx()
    note_gpu()
    return harness.cuda_pytorch() if options.peers else None


def cudnn(torch: Any, causal: bool, *operands: Any) -> Any:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=causal)


def flex(torch: Any, sees: Rule) -> Callable[..., Any]:
    module = importlib.import_module("torch.nn.attention.flex_attention")
    mask = module.create_block_mask(lambda batch, head, i, j: sees(i, j), 1, 1, TOKENS, TOKENS)
    return partial(torch.compile(module.flex_attention, dynamic=False), block_mask=mask)


def dense(options: Options) -> Iterator[Case]:
    torch = start(options)
    for width in (64, 128):
        for name, sees in (("full", lambda i, j: j >= 0), ("causal", lambda i, j: j <= i)):
            problem, causal = Problem(width, sees, options), name == "causal"
            peers = {"cuDNN": problem.theirs(torch, partial(cudnn, torch, causal))} if torch else {}
            yield Case(f"attention {width}, {name}", "TFLOP/s", problem.ours(causal=causal), peers, 0.9)
    shmem.finalize()


def in_window(i: Any, j: Any) -> Any:
    return (j <= i) & ((j < SINKS) | (i - j < WINDOW))


def in_document(firsts: Any, i: Any, j: Any) -> Any:
    return (j <= i) & (firsts[i] <= j)


def sparse(options: Options) -> Iterator[Case]:
    torch = start(options)

    def case(name: str, ranges: Any, sees: Rule, peer_sees: Rule) -> Case:
        problem = Problem(128, sees, options)
        ours = problem.ours(key_ranges=ops.KeyRanges(ranges), causal=True)
        peers = {"FlexAttention": problem.theirs(torch, flex(torch, peer_sees))} if torch else {}
        return Case(f"attention 128, {name}", "TFLOP/s", ours, peers, 1.25)

    yield case(
        "sink and window", [[0, SINKS, i + 1 - WINDOW, WINDOW] for i in range(TOKENS)], *[in_window] * 2
    )

    lengths = np.random.default_rng(0).integers(*DOCUMENT_TOKENS, TOKENS // min(DOCUMENT_TOKENS))
    firsts = np.repeat(lengths.cumsum() - lengths, lengths)[:TOKENS].astype(np.int32)
    on_gpu = cupy.asarray(firsts)
    rules = (partial(in_document, table) for table in (on_gpu, torch and torch.from_dlpack(on_gpu)))
    yield case("causal documents", [[first, TOKENS, 0, 0] for first in firsts], *rules)
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"dense": dense, "sparse": sparse}, default=["dense"], pes=1)

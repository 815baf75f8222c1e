"""bfloat16 attention on one PE's GPU, beside PyTorch's cuDNN attention and FlexAttention.

Only the pairs of query and key that the mask leaves are counted as work.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import pyshmem as shmem
from pyshmem import ops
from pyshmem._bench import harness
from pyshmem._bench.attention_trials import TOKENS, Problem, Rule, cudnn
from pyshmem._bench.harness import Case, Options
from pyshmem._bench.machine import note_gpu

SINKS, WINDOW = 128, 4096
DOCUMENT_TOKENS = 256, 4096  # lengths are uniform between these


def start(options: Options) -> Any:
    """Returns PyTorch, if it is wanted and can use the GPU."""
    shmem.init()
    note_gpu()
    return harness.cuda_pytorch() if options.peers else None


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

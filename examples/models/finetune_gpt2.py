"""Teaches DistilGPT-2 a text, with DDP or FSDP2 on the backend "pyshmem".

torchrun --nproc-per-node 2 examples/models/finetune_gpt2.py [--fsdp] [--split-sequence] [text.txt]

Only the import, the backend's name and the attention's are pyshmem's. Ranks may share a GPU.
"""

import argparse
import codecs
import contextlib
import io
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

import pyshmem.torch  # noqa: F401


def zen_of_python():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", nargs="?", type=Path, help="default: The Zen of Python")
parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model of the hub, or its folder")
parser.add_argument(
    "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
)
parser.add_argument("--fsdp", action="store_true", help="shard the parameters, in place of DDP's copies")
parser.add_argument("--split-sequence", action="store_true", help="give each rank a stretch of every passage")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=8, help="passages in a step, over all ranks")
parser.add_argument("--tokens", type=int, default=32, help="in a passage")
options = parser.parse_args()

dist.init_process_group("pyshmem")
rank, ranks = dist.get_rank(), dist.get_world_size()
if (options.tokens - 1 if options.split_sequence else options.batch) < ranks:
    parser.error(f"--batch or --tokens is too small for {ranks} ranks")
if options.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

text = options.text.read_text() if options.text else zen_of_python()
tokens = torch.tensor(
    PreTrainedTokenizerFast.from_pretrained(options.weights).encode(text), device=options.device
)
passages = tokens.unfold(0, options.tokens, 1)

# Loading leaves dropout off, so any number of ranks computes the same losses.
attention = "pyshmem" if options.split_sequence else None
model = GPT2LMHeadModel.from_pretrained(options.weights, attn_implementation=attention).to(options.device)
if options.fsdp:
    mesh = init_device_mesh(options.device, (ranks,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

sampler = torch.Generator().manual_seed(0)  # Every rank draws the whole batch, and takes its share.
for step in range(1, options.steps + 1):
    batch = passages[torch.randint(len(passages), (options.batch,), generator=sampler)]
    positions = torch.arange(options.tokens - 1, device=options.device).expand(options.batch, -1)
    inputs, labels, own_positions = (
        whole.tensor_split(ranks, dim=int(options.split_sequence))[rank]
        for whole in (batch[:, :-1], batch[:, 1:], positions)
    )
    logits = model(inputs, position_ids=own_positions, use_cache=False).logits
    # The mean of the ranks' losses is then the mean over all tokens, however those are shared out.
    loss = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum") * ranks / positions.numel()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step}: loss {mean:.4f}", flush=True)

dist.destroy_process_group()

"""Teaches DistilGPT-2 a text, with DDP or FSDP2 on the backend "pyshmem".

torchrun --nproc-per-node 2 examples/models/finetune_gpt2.py [--fsdp] [text.txt]

Only the import and the backend's name are pyshmem's. Ranks may share a GPU.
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
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=8, help="passages in a step, over all ranks")
parser.add_argument("--tokens", type=int, default=32, help="in a passage")
options = parser.parse_args()

dist.init_process_group("pyshmem")
rank, ranks = dist.get_rank(), dist.get_world_size()
if options.batch % ranks:
    parser.error(f"--batch must be a multiple of the {ranks} ranks")
if options.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

text = options.text.read_text() if options.text else zen_of_python()
tokens = torch.tensor(
    PreTrainedTokenizerFast.from_pretrained(options.weights).encode(text), device=options.device
)
passages = tokens.unfold(0, options.tokens, 1)

# Loading leaves dropout off, so any number of ranks computes the same losses.
model = GPT2LMHeadModel.from_pretrained(options.weights).to(options.device)
if options.fsdp:
    mesh = init_device_mesh(options.device, (ranks,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

sampler = torch.Generator().manual_seed(0)  # Every rank draws the whole batch, and takes its share.
for step in range(1, options.steps + 1):
    batch = passages[torch.randint(len(passages), (options.batch,), generator=sampler).chunk(ranks)[rank]]
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step}: loss {mean:.4f}", flush=True)

dist.destroy_process_group()

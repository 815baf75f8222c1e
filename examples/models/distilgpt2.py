"""DistilGPT-2 on a text that is split by tokens. Only attention looks beyond a PE's own.

pyshmem run -n 4 examples/models/distilgpt2.py ["The text to continue"]
"""

import json
import math

import numpy as np
from tokenizers import Tokenizer

import pretrained
import pyshmem as shmem
from pyshmem import ops

TEXT = (
    "Four friends shared out a long book, and each read a quarter of it. When they met again, nobody knew "
    "the whole story, so they sat down together and talked to each"
)


def gpt2(tokens, weights, config):
    """Logits for the token after each of `tokens`, split as they are."""
    xp, width, heads = pretrained.namespace(tokens), config["n_embd"], config["n_head"]

    def linear(x, name):
        return ops.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(x, name):
        return ops.layer_norm(
            x, weights[f"{name}.weight"], weights[f"{name}.bias"], config["layer_norm_epsilon"]
        )

    def attention(x, name):
        qkv = linear(x, f"{name}.c_attn").local.reshape(-1, 3, heads, width // heads)
        y = ops.attention(*map(x.with_local, qkv.swapaxes(0, 1)), causal=True)
        return linear(x.with_local(y.local.reshape(-1, width)), f"{name}.c_proj")

    def perceptron(x, name):
        h = linear(x, f"{name}.c_fc").local
        gelu = h / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
        return linear(x.with_local(gelu), f"{name}.c_proj")

    positions = slice(*tokens.bounds[shmem.my_pe() :][:2])
    x = tokens.with_local(weights["wte.weight"][tokens.local] + weights["wpe.weight"][positions])
    for layer in range(config["n_layer"]):
        x.local[...] += attention(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn").local
        x.local[...] += perceptron(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp").local
    return ops.linear(norm(x, "ln_f"), weights["wte.weight"])


parser = pretrained.parser(__doc__)
parser.add_argument("text", nargs="?", default=TEXT)
options = parser.parse_args()

shmem.init()
files = ["config.json", "tokenizer.json", "model.safetensors"]
folder = pretrained.locate(options.weights, "distilbert/distilgpt2", files)
config = json.loads((folder / "config.json").read_text())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
ids = tokenizer.encode(options.text).ids
if not 1 <= len(ids) <= config["n_positions"]:
    raise SystemExit(f"The text has {len(ids)} tokens, but the model takes 1 to {config['n_positions']}.")

tokens = ops.shard(np.array(ids), device=options.device)
weights = pretrained.load(folder, pretrained.namespace(tokens))
logits = gpt2(tokens, {name.removeprefix("transformer."): w for name, w in weights.items()}, config)

# Only the PE with the last token has a row to give.
(last,) = pretrained.gather(ops.from_local(logits.local[len(ids) - 1 - logits.bounds[shmem.my_pe()] :]))
whole = pretrained.gather(logits) if options.save else None
if shmem.my_pe() == 0:
    print(f"{shmem.n_pes()} PEs on {tokens.device}: {len(ids)} tokens, split at {tokens.bounds}")
    print(f"... {tokenizer.decode(ids[-12:]).strip()}")
    pretrained.print_likeliest(last, lambda index: repr(tokenizer.decode([index], skip_special_tokens=False)))
    if options.save:
        np.save(options.save, whole)

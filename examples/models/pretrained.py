"""What the model examples share: their options, their weights, and how they show a prediction."""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from safetensors.numpy import load_file


def parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda", "auto"], default="auto")
    parser.add_argument(
        "--weights", type=Path, metavar="FOLDER", help="the model's files (default: download)"
    )
    parser.add_argument("--save", type=Path, metavar="FILE.npy", help="also write the logits")
    return parser


def locate(folder, model, files):
    """The folder with `files`. Without one, PE 0 fetches them into the hub's cache, which all must see."""
    if folder is None:
        from huggingface_hub import snapshot_download

        world = MPI.COMM_WORLD
        folder = Path(
            world.bcast(snapshot_download(model, allow_patterns=files) if world.rank == 0 else None)
        )
    if absent := [name for name in files if not (folder / name).is_file()]:
        raise SystemExit(f"{folder} lacks {', '.join(absent)}, from huggingface.co/{model}")
    return folder


def load(folder, xp):
    """Every tensor by name, as an array of `xp`. Weights are whole on every PE."""
    tensors = load_file(folder / "model.safetensors")
    return {name: xp.asarray(tensor, np.float32) for name, tensor in tensors.items()}


def namespace(x):
    """NumPy or CuPy, whichever holds the parts of a sharded array."""
    if x.device == "cpu":
        return np
    import cupy

    return cupy


def gather(x):
    """The whole of a sharded array, on the host."""
    return x.gather() if x.device == "cpu" else x.gather().get()


def print_likeliest(logits, name_of):
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"{odds[index] / odds.sum():7.1%}  {name_of(int(index))}")

"""float32 convolution and attention on the CPU, with one thread for each PE.

`peers` sets one PE beside ONNX Runtime and PyTorch, and `scaling` sets two PEs beside one.
"""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, Trial
from pyshmem._bench.ops_cpu_trials import PEERS, alone, timed, together
from pyshmem._bench.ops_cpu_work import Attention, Conv, Work


def workloads(options: Options) -> Iterator[tuple[Work, bool]]:
    """Each with whether the targets apply to it. They are made one at a time, to save memory."""
    shrink = 8 if options.quick else 1
    for last in (False, True):
        conv = partial(Conv, channels_last=last)
        yield conv("3x3, 64 channels", (64, 384 // shrink, 384), 64, 3), True
        yield conv("3x3, 256 channels", (256, 96 // shrink, 96), 256, 3), True
        yield conv("3x3x3, 32 channels", (32, 64 // shrink, 56, 56), 32, 3), True
        yield conv("7x7, stride 2", (3, 1024 // shrink, 1024), 64, 7, stride=2), False
        yield conv("1x1, 256 to 64", (256, 256 // shrink, 256), 64, 1), False
        yield conv("3x3, depthwise", (128, 256 // shrink, 256), 128, 3, group=128), False
    for width in (64, 128):
        for causal in (False, True):
            yield Attention(2048 // shrink, 8, width, causal), True


def start() -> None:
    if os.environ.get("OMP_NUM_THREADS") != "1":
        raise RuntimeError("the targets are for one thread: set OMP_NUM_THREADS=1, as benchmarks/run.py does")
    shmem.init(transport="direct")


def beside_peers(options: Options) -> Iterator[Case]:
    if WORLD.size != 1:
        raise RuntimeError("this group takes 1 PE: start it with `pyshmem run -n 1`")
    start()
    installed = [name for name, modules in PEERS.items() if all(map(importlib.util.find_spec, modules))]
    for name in PEERS.keys() - installed:
        harness.note(f"{name} is left out: it needs `pip install {' '.join(PEERS[name])}`")
    for work, targeted in workloads(options):
        makers = {"ONNX Runtime": work.onnx_runtime, "PyTorch": work.pytorch}
        peers: dict[str, Trial] = {
            name: partial(timed, work, makers[name]()) for name in installed if options.peers
        }
        ours = partial(timed, work, work.ours(shmem.TEAM_WORLD))
        yield Case(f"1 PE: {work.name}", "ms", ours, peers, speedup=1 / 2.5 if targeted else None, repeats=5)
    shmem.finalize()


def scaling(options: Options) -> Iterator[Case]:
    if WORLD.size != 2:
        raise RuntimeError("this group takes 2 PEs: start it with `pyshmem run -n 2`")
    start()
    own_team, _ = shmem.TEAM_WORLD.split_2d(1)
    for work, targeted in workloads(options):
        if targeted:
            two = partial(together, work, work.ours(shmem.TEAM_WORLD))
            one = partial(alone, work, work.ours(own_team))
            yield Case(f"2 PEs: {work.name}", "ms", two, {"1 PE": one}, speedup=1.7, repeats=5)
    shmem.finalize()


if __name__ == "__main__":
    default = "peers" if WORLD.size == 1 else "scaling"
    harness.main(__doc__, {"peers": beside_peers, "scaling": scaling}, default=[default], pes=None)

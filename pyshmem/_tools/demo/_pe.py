"""What each PE of the demo runs. PE 0 leaves the results and the measurements in a folder."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy

import pyshmem as shmem
from pyshmem import ops
from pyshmem._base.types import DeviceOrAuto
from pyshmem._tools.demo import _latency, _task
from pyshmem._tools.demo._report import COUNTERS
from pyshmem.ops._local.arrays import to_device


def main(folder: Path, device: DeviceOrAuto) -> None:
    shmem.init()
    photograph = numpy.load(folder / "photograph.npy")

    x = ops.shard(photograph[None], axis=2, device=device)
    ops.halo_exchange(x, 0, 0)  # sets up the workspace, which is not to be counted
    edges, conv_counts = counted(lambda: ops.conv(x, _task.edge_filters(), pads=[_task.RADIUS] * 4))

    *tokens, key_ranges = _task.attention_inputs(photograph)
    q, k, v = (ops.shard(array, axis=0, device=device) for array in tokens)
    rebuilt, attention_counts = counted(lambda: ops.attention(q, k, v, key_ranges, scale=_task.SCALE))

    results = {"conv": to_device(edges.gather(), "cpu"), "attention": to_device(rebuilt.gather(), "cpu")}
    measurements = {
        "device": x.device,
        "bounds": x.bounds,
        "counts": {"conv": conv_counts, "attention": attention_counts},
        "latencies": _latency.measure(x.device),
    }
    if shmem.my_pe() == 0:
        stem = folder / shmem.transport(1)
        numpy.savez(stem.with_suffix(".npz"), **results)
        stem.with_suffix(".json").write_text(json.dumps(measurements))
    shmem.finalize()


def counted(operation: Callable[[], ops.ShardedArray]) -> tuple[ops.ShardedArray, dict[str, int]]:
    """Run ``operation``. Return its result, and what it added to the counters of all PEs."""
    shmem.quiet()
    before = shmem.stats()
    result = operation()
    shmem.quiet()  # waits for the stream too
    after = shmem.stats()
    counts = ops.from_local([[after[name] - before[name] for name in COUNTERS]]).gather().sum(axis=0)
    return result, dict(zip(COUNTERS, counts.tolist(), strict=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]), cast(DeviceOrAuto, sys.argv[2]))

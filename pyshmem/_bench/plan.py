"""What one job of `pyshmem bench` is to measure."""

from dataclasses import dataclass

# They run in this order. A kernel's ping-pong would take what the GPU's sums leave behind for signals.
SUITES = ("latency", "bandwidth", "rate", "atomics", "collectives", "tensor")


@dataclass(frozen=True)
class Plan:
    suites: list[str]
    devices: list[str]
    needs_gpu: bool  # otherwise, a GPU that cannot be used is only noted
    transport: str | None
    quick: bool
    peers: bool
    file: str  # for the results, which is rewritten after each table
    append: bool = False  # to those of an earlier job

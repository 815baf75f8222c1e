"""What each job of `pyshmem bench` measures, and how it is started. This starts no MPI."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pyshmem._system.cores import usable_cores
from pyshmem._tools.cli import mps

from ..suites import BENCHMARKS, MPI_ON_TCP, MPI_YIELDS, STANDARD, Benchmark


@dataclass(frozen=True)
class Plan:
    """What to measure. It reaches a job's PEs as JSON."""

    indices: list[int]  # into BENCHMARKS
    needs_gpu: bool  # Otherwise a GPU that cannot be used is only noted.
    transport: str | None
    quick: bool
    peers: bool
    match: str  # a regular expression that selects cases
    file: str  # for the results, which is rewritten after each table
    append: bool = False  # to the results of an earlier job

    @property
    def benchmarks(self) -> list[Benchmark]:
        return [BENCHMARKS[index] for index in self.indices]

    def groups(self) -> Iterator["Plan"]:
        """Splits the plan into runs of benchmarks that can share a job and its arrays."""

        def key(index: int) -> object:
            return (BENCHMARKS[index].device, BENCHMARKS[index].launch) if index < len(STANDARD) else index

        for _, indices in itertools.groupby(self.indices, key):
            yield dataclasses.replace(self, indices=list(indices))


class Job(NamedTuple):
    plan: Plan
    n_pes: int
    use_mps: bool
    env: dict[str, str]


def jobs(plan: Plan, n_pes: int | None, n_gpus: int) -> Iterator[Job]:
    """The jobs that carry out a plan. `n_pes` and `plan.transport` are None unless the user chose them."""
    for number, group in enumerate(plan.groups()):
        device, launch = group.benchmarks[0].device, group.benchmarks[0].launch
        if device == "cuda" and not n_gpus:
            continue
        if not n_gpus and number == 0:  # Given the GPU's benchmarks too, it records why they cannot run.
            skipped = [index for index in plan.indices if BENCHMARKS[index].device == "cuda"]
            group = dataclasses.replace(group, indices=group.indices + skipped)
        chosen = None if launch.fixed_transport else plan.transport
        counts = launch.pes if n_pes is None or launch.fixed_pes else (n_pes,)
        for count, transport in itertools.product(counts, (chosen,) if chosen else launch.transports):
            env = {
                # Open MPI is fastest with this RMA component, and if it yields only where cores are short.
                "OMPI_MCA_osc": "sm",
                MPI_YIELDS: str(int(count > usable_cores())),
                "OMP_NUM_THREADS": "1",
                **(MPI_ON_TCP if chosen == "fabric" else {}),
                **{name: value for name, value in os.environ.items() if name != mps.SHARE_VARIABLE},
                **launch.env,
            }
            if launch.equal_shares and count > n_gpus:
                env[mps.SHARE_VARIABLE] = str(max(1, 100 // math.ceil(count / n_gpus)))
            use_mps = device == "cuda" and launch.mps
            yield Job(dataclasses.replace(group, transport=transport), count, use_mps, env)

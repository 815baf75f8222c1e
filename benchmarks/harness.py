"""What every benchmark script shares: cases, interleaved trials and the command line.

A script gives `main` its groups of rows. A group is a generator that sets up, yields `Case`s and tears down.
Every PE runs every trial, and PE 0's figures are the ones reported.
"""

import argparse
import importlib
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpi4py import MPI

import report
from report import Figure, Row, Unit

WORLD = MPI.COMM_WORLD

# One timed batch. It checks its own results, and returns a figure in the case's unit.
Trial = Callable[[], float]


@dataclass(frozen=True)
class Case:
    """One row to measure. Of several peers, the best is reported."""

    name: str
    unit: Unit
    ours: Trial
    peers: Mapping[str, Trial] = field(default_factory=dict)
    speedup: float | None = None  # a target: this many times as fast as the peer
    goal: float | None = None  # a target: a figure at least this good
    repeats: int = 7
    warm_up: bool = True


@dataclass(frozen=True)
class Options:
    quick: bool = False  # results are checked, but the figures mean nothing
    peers: bool = True

    def rounds(self, full: int) -> int:
        return min(full, 3) if self.quick else full


Group = Callable[[Options], Iterable[Case]]

_stamps = itertools.count(1)


def stamp() -> int:
    """A value that no earlier trial has written, the same on every PE, with room to count up from it."""
    return next(_stamps) << 32


def check(correct: object, what: str) -> None:
    """End the job unless a result is right: a wrong answer has no speed."""
    if not correct:
        raise RuntimeError(f"wrong result on PE {WORLD.rank}: {what}")


def check_barrier(barrier: Callable[[], object]) -> None:
    """A barrier leaves no data to check, so check that one more holds back the PEs that come first."""
    time.sleep(0.001 * WORLD.rank)
    entered = time.monotonic()
    barrier()
    left = time.monotonic()
    check(left >= max(WORLD.allgather(entered)), "left a barrier before another PE entered")


def slowest(work: Callable[[], object]) -> float:
    """Seconds until the last PE has done `work`. A broadcast's root, say, may finish long before that."""
    WORLD.Barrier()
    start = time.perf_counter()
    work()
    return float(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))


def note(text: str) -> None:
    if WORLD.rank == 0:
        print(f"# {text}", flush=True)


def cuda_pytorch() -> Any:
    """PyTorch as a peer on the GPU, or None."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        torch = None
    if torch is None or not torch.cuda.is_available():
        note("there is no peer without PyTorch for CUDA")
        return None
    note(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    return torch


def note_mpi() -> None:
    vendor, version = MPI.get_vendor()
    note(f"mpi4py is on {vendor} {'.'.join(map(str, version))}")


def size_label(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def measure(case: Case, options: Options) -> Row:
    peers = case.peers if options.peers else {}
    trials = [case.ours, *peers.values()]
    samples: list[list[float]] = [[] for _ in trials]
    if case.warm_up and not options.quick:
        for trial in trials:
            trial()
    for repeat in range(1 if options.quick else case.repeats):
        # The order alternates, so that neither side always inherits the other's caches and clocks.
        for index in sorted(range(len(trials)), reverse=repeat % 2 == 1):
            samples[index].append(trials[index]())

    ours, *others = map(Figure, samples)
    best = max if case.unit in report.RATES else min
    peer_name, peer = best(zip(peers, others, strict=True), key=lambda p: p[1].median, default=("", None))
    speedup, goal = (None, None) if options.quick else (case.speedup, case.goal)
    return Row(case.name, case.unit, ours, peer_name, peer, speedup, goal)


def main(
    description: str | None, groups: Mapping[str, Group], default: Sequence[str] = (), pes: int | None = 2
) -> None:
    """Measure the groups that the command line names (else `default`, else all).

    `pes` is the size of job that they need, or None if any will do.
    """
    default = list(default or groups)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; default: {' '.join(default)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows, with their samples")
    parser.add_argument("--quick", action="store_true", help="only check that every case runs correctly")
    parser.add_argument("--no-peers", action="store_true", help="measure pyshmem alone")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in groups]:
        parser.error(f"no such group: {', '.join(unknown)}; choose from {', '.join(groups)}")
    if pes not in (None, WORLD.size):
        parser.error(f"this takes {pes} PEs, not {WORLD.size}: start it with `pyshmem run -n {pes}`")

    rows: list[Row] = []
    if WORLD.rank == 0:
        print(report.HEADING, flush=True)
    options = Options(arguments.quick, not arguments.no_peers)
    for row in _rows([groups[name] for name in arguments.groups or default], options):
        rows.append(row)
        if WORLD.rank == 0:
            print(row, flush=True)
            if arguments.json:
                report.save(rows, arguments.json)  # after each row, so that a failure loses none


def _rows(groups: Sequence[Group], options: Options) -> Iterator[Row]:
    for group in groups:
        try:
            for case in group(options):
                yield measure(case, options)
        except Exception:
            # Another PE may be waiting inside a peer library, which would never notice.
            traceback.print_exc()
            sys.stderr.flush()
            WORLD.Abort(1)

"""What each PE of `pyshmem bench` runs. PE 0 prints the tables and keeps the file of results."""

import datetime
import importlib
import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import pyshmem as shmem
from pyshmem._base.types import TransportOrAuto
from pyshmem._cuda.gpu import why_no_gpu_on_any_pe

from . import machine, sampling
from .cases import Context
from .plan import Plan
from .results import Results, Table, as_comments
from .world import ORIGIN, WORLD


def run(plan: Plan) -> int:
    """Collective. Returns the exit status."""
    try:
        return _run(plan)
    except Exception:
        # Another PE may be waiting inside a peer library, which would never notice that this one has left.
        traceback.print_exc()
        sys.stderr.flush()
        WORLD.Abort(1)


def _run(plan: Plan) -> int:
    init = plan.benchmarks[0].launch.init
    try:
        (_resolve(init) if init else shmem.init)(transport=cast(TransportOrAuto | None, plan.transport))
    except shmem.TransportError as error:
        return _fail(str(error))
    wants_gpu = any(benchmark.device == "cuda" for benchmark in plan.benchmarks)
    no_gpu = next(iter(why_no_gpu_on_any_pe()), None) if wants_gpu else None
    if no_gpu and plan.needs_gpu:
        status = _fail(f"the job cannot use the GPU: {no_gpu}")
    else:
        status = 0
        _record(plan, machine.Gpus() if wants_gpu and not no_gpu else None, no_gpu)
    shmem.finalize()
    return status


def _record(plan: Plan, gpus: machine.Gpus | None, no_gpu: str | None) -> None:
    path = Path(plan.file)
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    results = Results.load(path) if plan.append and ORIGIN else Results(now, plan.quick)
    printed = results.facts
    for name, value in (machine.hosts() | (gpus.facts if gpus else {})).items():
        results.hardware.setdefault(name, value)  # The first job to know a fact gives it.
    results.versions = machine.versions()
    if no_gpu:
        results.not_measured["cuda"] = no_gpu
    if ORIGIN:
        if not plan.append:
            print(results.heading, flush=True)
        elif news := {name: value for name, value in results.facts.items() if name not in printed}:
            print(f"\n{as_comments(news)}", flush=True)
        results.save(path)

    for table in _tables(plan, gpus):
        if results.hardware["pes"] != WORLD.size:
            table.notes.append(f"This table's job had {WORLD.size} PE{'s' * (WORLD.size > 1)}.")
        results.tables.append(table)
        if ORIGIN:
            print(table, flush=True)
            results.save(path)  # A failure then loses no finished table.


def _tables(plan: Plan, gpus: machine.Gpus | None) -> Iterator[Table]:
    for group in plan.groups():
        device = group.benchmarks[0].device
        if device == "cuda" and not gpus:
            continue
        ctx = Context(device, gpus, quick=plan.quick, peers=plan.peers)
        for number, benchmark in enumerate(group.benchmarks, 1):
            for function in benchmark.tables:
                for spec in _resolve(function)(ctx):
                    if names := sampling.select(spec, plan.match):
                        _say(f"[{device}, {number}/{len(group.indices)} {benchmark.suite}] {spec.title}")
                        yield sampling.measure_table(ctx, benchmark.suite, spec, names)
        ctx.close()


def _resolve(name: str) -> Any:
    module, function = name.split(":")
    return getattr(importlib.import_module(f"..{module}", __package__), function)


def _say(text: str) -> None:
    if ORIGIN:
        print(text, file=sys.stderr, flush=True)


def _fail(problem: str) -> int:
    _say(f"pyshmem bench: {problem}")
    return 1


if __name__ == "__main__":
    sys.exit(run(Plan(**json.loads(sys.argv[1]))))

"""What every PE does, stage by stage. After each the PEs pool their records, and stop if any has an error."""

import contextlib
import math
import re
import statistics
import time
from collections.abc import Callable

import pyshmem as shmem
from pyshmem._base.types import TransportOrAuto
from pyshmem._bootstrap import Bootstrap, join
from pyshmem._cuda.gpu import current_gpu, why_no_gpu
from pyshmem._runtime import handshake
from pyshmem._runtime.job import current_job, running_job
from pyshmem._tools.doctor import rdma, software
from pyshmem._tools.doctor.job import findings, schedule, traffic
from pyshmem._tools.doctor.job.records import Exchange, Progress, Timing, describe_error
from pyshmem._tools.doctor.probes import core
from pyshmem._tools.doctor.probing import ProbeResult

_MIN_TRIALS = 48  # for each PE, however few its peers
_TIMING_SECONDS = 0.1  # for each figure
_LATENCY_PUTS, _BULK_PUTS = 20, 2  # in a batch


def connect(progress: Progress, timeout: float) -> Bootstrap:
    bootstrap = join(timeout, lambda _: None)
    progress.own.pe, progress.own.version = bootstrap.me, handshake.version()
    _pool(bootstrap, progress)
    return bootstrap


def run(bootstrap: Bootstrap, progress: Progress, transport: TransportOrAuto | None, timeout: float) -> None:
    def passes(stage: str, work: Callable[[], None]) -> bool:
        with progress.stage(stage):
            try:
                work()
            except Exception as error:
                progress.fail(describe_error(error), secondhand=_is_secondhand(error))
                if job := running_job():  # The others would wait for this PE until the timeout.
                    job.runtime.fail(f"PE {job.me} failed with {describe_error(error)}")
            _pool(bootstrap, progress)
        return not any(record.error for record in progress.records)

    stages = {
        findings.SURVEY: lambda: _survey(progress),
        findings.INIT: lambda: _init(progress, transport, timeout),
        findings.HOST: lambda: _exchange(progress, traffic.HostTraffic()),
        findings.GPU: lambda: _start_gpu(progress),
        findings.KERNEL: lambda: _exchange(progress, traffic.KernelTraffic()),
        findings.FINALIZE: shmem.finalize,
    }
    for stage, work in stages.items():
        if stage in (findings.GPU, findings.KERNEL) and any(record.no_gpu for record in progress.records):
            continue
        if not passes(stage, work):
            with contextlib.suppress(shmem.Error):  # It is the failure that the records already hold.
                shmem.finalize()
            return


def _is_secondhand(error: Exception) -> bool:
    """In init, PEs raise another's error behind its number."""
    return isinstance(error, shmem.PeerError) or bool(re.search(r"PE \d+( could not start)?: ", str(error)))


def _pool(bootstrap: Bootstrap, progress: Progress) -> None:
    if not progress.own.error:
        progress.step("waiting for the other PEs to finish this stage")
    records = bootstrap.allgather(progress.own)
    records[bootstrap.me] = progress.own
    progress.records = records


def _survey(progress: Progress) -> None:
    own = progress.own
    if next(record for record in progress.records if record.hostname == own.hostname) is own:
        facts = ProbeResult(core.examine())
        found = [*software.package(facts), *rdma.findings(rdma.Nics(facts, None))]
        own.local = [finding for finding in found if finding.name != "pyverbs"]


def _init(progress: Progress, transport: TransportOrAuto | None, timeout: float) -> None:
    shmem.init(transport=transport, timeout=timeout)
    job, own = current_job(), progress.own
    own.host, own.machine = job.topology.hosts[job.me], job.topology.machines[job.me]
    own.link = job.runtime.link_description
    own.nic = own.link if job.network == "fabric" else own.link.partition(",")[0]
    own.no_gpu = why_no_gpu() or ""


def _start_gpu(progress: Progress) -> None:
    import cupy

    ordinal, cuda = current_gpu().ordinal, cupy.cuda.runtime
    name = cuda.getDeviceProperties(ordinal)["name"].decode(errors="replace")
    progress.own.gpu = f"{name} at {cuda.deviceGetPCIBusId(ordinal)}"


def _exchange(progress: Progress, calls: traffic.Traffic) -> None:
    me, n = progress.me, len(progress.records)
    result = progress.own.exchanges[progress.stages[-1]] = Exchange()
    hosts = [record.host for record in progress.records]
    rails = schedule.rails(hosts, [(record.nic, record.gpu) for record in progress.records])
    for place, local in (findings.WITHIN, True), (findings.BETWEEN, False):
        peers = [pe for pe in range(n) if (hosts[pe] == hosts[me]) == local and (pe != me or n == 1)]
        if names := sorted({shmem.transport(pe, device=calls.device) for pe in peers}):
            result.routes[place] = " and ".join(names)

    shifts = schedule.shifts(hosts, rails)
    trials = traffic.TRIALS * math.ceil(_MIN_TRIALS / traffic.TRIALS / len(shifts))
    for number, shift in enumerate(shifts):
        receiver, sender = (me + shift) % n, (me - shift) % n
        progress.step(f"sending to PE {receiver} and receiving from PE {sender}")
        for fault in calls.exchange(receiver, sender, range(number * trials, (number + 1) * trials)):
            result.add_fault(fault, sender if fault in ("order", "put") else receiver)
        result.peers += 1

    for pairs in schedule.timed_pairs(hosts, rails):
        progress.step(f"timing puts to PE {pairs[me]}" if me in pairs else "waiting for others' timings")
        shmem.barrier_all()
        if me in pairs:
            latency = _median_seconds(calls, pairs[me], 1, _LATENCY_PUTS)
            bulk = _median_seconds(calls, pairs[me], traffic.BULK_WORDS, _BULK_PUTS)
            result.timing = Timing(pairs[me], latency * 1e6, 8 * traffic.BULK_WORDS / bulk / 1e9)
    shmem.barrier_all()
    progress.own.link = current_job().runtime.link_description  # It now tells how kernels ring, too.


def _median_seconds(calls: traffic.Traffic, pe: int, words: int, count: int) -> float:
    calls.time_puts(pe, words, 1)  # This connects, and wakes the engine.
    deadline = time.perf_counter() + _TIMING_SECONDS
    seconds = [calls.time_puts(pe, words, count)]
    while time.perf_counter() < deadline:
        seconds.append(calls.time_puts(pe, words, count))
    return statistics.median(seconds) / count

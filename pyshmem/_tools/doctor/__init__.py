"""`pyshmem doctor`: what works on this machine, and how to fix what does not.

This process loads neither the core nor any driver. Whatever could crash or hang is a script in `probes/`.
Under `--job` it is a PE instead: see `job/`.
"""

import argparse
import json
import math
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyshmem._base.settings import TRANSPORTS
from pyshmem._system.cores import usable_cores
from pyshmem._tools.doctor import gpu, job, rdma, report, software, transports
from pyshmem._tools.doctor.probing import Prober
from pyshmem._tools.doctor.report import Finding

JOB_REPORT = Path("pyshmem-doctor.json")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pyshmem doctor",
        description="Say what works on this machine, and how to fix what does not.",
        epilog="The exit status is 0 if a job can run at all, or with --job, if every check passes. "
        "Only --job contacts other machines.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--transport", choices=TRANSPORTS, help="try a job on this one only")
    parser.add_argument(
        "--timeout", type=float, metavar="S", help="seconds for each probe (30), or each wait of --job (60)"
    )
    parser.add_argument("--job", action="store_true", help="under mpirun, test the links between all PEs")
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"the report of --job ({JOB_REPORT})")
    options = parser.parse_args(argv)
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        parser.error(f"--timeout must be a positive number of seconds, not {options.timeout:g}")
    if options.job:
        output = options.output or JOB_REPORT
        return job.main(options.transport, options.timeout or 60, output, as_json=options.json)
    if options.output:
        parser.error("--output needs --job")

    sections = examine([options.transport] if options.transport else TRANSPORTS, options.timeout or 30)
    working = [finding.name for finding in sections["Transports"] if finding.status == "ok"]
    if options.json:
        findings = report.as_list(sections)
        print(json.dumps({"host": socket.gethostname(), "working": working, "findings": findings}, indent=2))
    else:
        print(report.render(sections, working))
    return 0 if working else 1


def examine(names: Sequence[str], seconds: float) -> dict[str, list[Finding]]:
    # The prober is left first, so that an interrupt does not wait for the pool.
    with ThreadPoolExecutor(max(2, usable_cores())) as pool, Prober(seconds) as prober:
        pyverbs = pool.submit(prober.run_pyverbs)
        core, gpus = pool.submit(prober.run, "core"), pool.submit(prober.run, "gpus")
        jobs = {name: pool.submit(prober.run, "job", name) for name in names}
        mpi = software.mpi()
        nics = rdma.Nics(core.result(), pyverbs.result())
        return {
            "Software": [*software.package(nics.core), *mpi, *software.settings()],
            "GPU": gpu.findings(gpus.result(), nics),
            "RDMA": rdma.findings(nics),
            "Transports": transports.findings({name: job.result() for name, job in jobs.items()}, nics),
        }

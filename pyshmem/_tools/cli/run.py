"""`pyshmem run`: start a Python program on several PEs of this host."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence

from pyshmem._base import launcher
from pyshmem._system import gpus, limits
from pyshmem._system.cores import usable_cores
from pyshmem._tools.cli import mpirun, mps, pe
from pyshmem._tools.cli.supervisor import Supervisor

# About what mpirun needs.
MPIRUN_DESCRIPTORS, DESCRIPTORS_PER_PE, MPIRUN_FILE_BYTES = 32, 4, 16 << 20


def main(argv: Sequence[str]) -> int:
    options, program = parse(argv)
    try:
        return launch(options.n, program, use_mps=not options.no_mps, transport=options.transport)
    except mpirun.NotFoundError as error:
        _warn(str(error))
        return 1


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Split a command line into our options and the interpreter's arguments."""
    from pyshmem._core import MAX_PES  # `doctor` imports this module, and must run without the core.

    parser = argparse.ArgumentParser(
        prog="pyshmem run",
        usage="%(prog)s -n N [--no-mps] [--transport T] (script.py | -m module) [args]",
        description="Start a Python program on N PEs of this host.",
        epilog=f"{mpirun.OVERRIDE} names the mpirun to use, with any options to give it.",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, required=True, help="the number of PEs")
    parser.add_argument("--no-mps", action="store_true", help="let PEs that share a GPU take turns on it")
    parser.add_argument("--transport", metavar="T", help="set PYSHMEM_TRANSPORT for the job")

    # argparse never sees the program's arguments: it would claim `--` and `--help`.
    end = 0
    while end < len(argv) and argv[end].startswith("-") and argv[end] != "-m":
        end += 2 if argv[end] in ("-n", "--transport") else 1
    options, program = parser.parse_args(argv[:end]), list(argv[end:])

    if options.n < 1:
        parser.error(f"-n must be at least 1, not {options.n}")
    if options.n > MAX_PES:
        parser.error(f"-n must be at most {MAX_PES}, not {options.n}")
    if program in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if program[0] != "-m" and not os.path.exists(program[0]):
        parser.error(f"no such script: {program[0]}")
    return options, program


def launch(
    n_pes: int,
    program: Sequence[str],
    *,
    use_mps: bool = True,
    transport: str | None = None,
    env: Mapping[str, str] = os.environ,
) -> int:
    """Run `python *program` on `n_pes` PEs, and return the job's exit status."""
    env = dict(env)
    if transport is not None:
        env["PYSHMEM_TRANSPORT"] = transport
    if not use_mps:
        env.pop(mps.PIPE_VARIABLE, None)
    # Every BLAS reads this one, and lets a variable of its own override it.
    env.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // n_pes)))

    with Supervisor() as supervisor, contextlib.ExitStack() as cleanup:
        command = mpirun.command(n_pes)
        env = cleanup.enter_context(mpirun.session_folder()) | env
        devices = gpus.visible()
        if use_mps and 0 < len(devices) < n_pes:
            try:
                if not mps.already_running():
                    env |= cleanup.enter_context(mps.private(devices))
                    devices = [str(index) for index in range(len(devices))]  # MPS renumbers its GPUs
                sharers = math.ceil(n_pes / len(devices))
                env = mps.queues(sharers, env.get("PYSHMEM_TRANSPORT")) | env
            except mps.UnavailableError as error:
                _warn(f"{error}\nWithout MPS, PEs that share a GPU take turns on it, which is far slower.")
        env[pe.JOB_VARIABLE] = json.dumps(
            {
                "argv": [sys.executable, *program],
                "gpus": devices,
                "local_rank_variables": [names.local_rank for names in launcher.VARIABLES],
            }
        )
        status = supervisor.run([*command, sys.executable, "-I", "-S", pe.__file__], env)
    if status:  # mpirun does not name a limit that it has run into.
        descriptors = MPIRUN_DESCRIPTORS + n_pes * DESCRIPTORS_PER_PE
        for advice in (limits.descriptor_advice(descriptors), limits.file_size_advice(MPIRUN_FILE_BYTES)):
            if advice:
                _warn(advice)
    return status


def _warn(message: str) -> None:
    print(f"pyshmem run: {message}", file=sys.stderr, flush=True)

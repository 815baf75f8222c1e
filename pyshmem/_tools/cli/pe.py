"""What mpirun starts for each PE: choose the PE's GPU, then become the user's program.

The program's arguments come in the environment, because mpirun takes some (`:`, `--mca`) for its own.
This file runs as a script under `python -I -S`, so it imports only the standard library.
"""

import json
import os
import sys

JOB_VARIABLE = "PYSHMEM_JOB"


def local_rank(variables: list[str]) -> int:
    for name in variables:
        if name in os.environ:
            return int(os.environ[name])
    sys.exit(f"pyshmem run: cannot choose a GPU, as mpirun set none of {', '.join(variables)}")


def main() -> None:
    job = json.loads(os.environ.pop(JOB_VARIABLE))
    if gpus := job["gpus"]:
        # The PE's own GPU becomes device 0. The others stay visible, so that it can map its peers' heaps.
        own = local_rank(job["local_rank_variables"]) % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[own:] + gpus[:own])
    os.environ["_PYSHMEM_RUN"] = "1"  # It starts the pytest plugin before any test has imported pyshmem.
    os.execv(job["argv"][0], job["argv"])


if __name__ == "__main__":
    main()

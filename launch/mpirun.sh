#!/usr/bin/env bash
# Plain mpirun on one host:  launch/mpirun.sh 4 script.py [args]
# The mpirun on PATH must belong to the MPI library that mpi4py loads.
# With GPUs, each PE takes device (local rank % device count), unless the program has already chosen one.
set -euo pipefail
n=${1:?usage: $0 N script.py [args]}
shift

# Every PE's BLAS would otherwise start a thread for every core.
cores=$(nproc)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > n ? cores / n : 1))}

options=()
if [[ $(mpirun --version) =~ Open\ MPI|OpenRTE ]]; then
  # Open MPI's default binding would pin a PE and its engine thread to one core.
  options=(--bind-to none --oversubscribe)
  ((EUID != 0)) || options+=(--allow-run-as-root)
fi
exec mpirun "${options[@]}" -n "$n" python3 "$@"

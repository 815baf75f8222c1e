#!/usr/bin/env bash
# mpirun on several hosts, here with 4 PEs on each:  launch/hosts.sh node1,node2 4 script.py [args]
# Every host needs ssh without a password, and Python, MPI, this folder and the script at the same paths.
# The mpirun on PATH must belong to the MPI library that mpi4py loads: Open MPI or MPICH.
set -euo pipefail
(($# >= 3)) || { echo "usage: $0 HOST,HOST,... PES_PER_HOST script.py [args]" >&2 && exit 2; }
IFS=, read -ra hosts <<<"$1"
each=$2
shift 2

if [[ $(mpirun --version) =~ Open\ MPI|OpenRTE ]]; then
  options=(--host "$(IFS=, && echo "${hosts[*]/%/:$each}")" --bind-to none)
  ((EUID != 0)) || options+=(--allow-run-as-root)
  # MPICH passes the whole environment to other hosts, and Open MPI only what is named.
  for name in $(compgen -e); do
    case $name in
      PYSHMEM_* | FI_* | CUDA_* | OMP_* | PYTHON* | PATH | LD_LIBRARY_PATH) options+=(-x "$name") ;;
    esac
  done
else
  options=(-hosts "$(IFS=, && echo "${hosts[*]}")" -ppn "$each" -bind-to none)
fi

# By their full paths, because a remote shell has a PATH of its own. Open MPI finds its daemon beside mpirun.
exec "$(command -v mpirun)" "${options[@]}" -n $((${#hosts[@]} * each)) \
  "$(command -v python3)" "$(realpath "$(dirname "$0")")/bind.py" "$@"

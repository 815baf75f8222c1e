#!/usr/bin/env bash
# Slurm, on any number of nodes, with a GPU for each PE:  sbatch --nodes=8 launch/slurm.sbatch script.py [args]
# Slurm runs a copy of this file, so submit it from the folder above launch/, or give bind.py's path in BIND.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
# The login node's `ulimit -l`, often too low for RDMA, must not replace the compute nodes'.
#SBATCH --propagate=NONE
set -euo pipefail

# Slurm binds nothing, and bind.py deals out what the job has on each node. A PE maps its neighbours' GPU
# memory, so it must see every GPU: no --gpus-per-task. Add --exclusive to be sure of cores near each GPU.
# --mpi is pmix for Open MPI and pmi2 for MPICH; `srun --mpi=list` shows what the cluster has.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none --gpu-bind=none \
  --kill-on-bad-exit python3 "${BIND:-launch/bind.py}" "$@"

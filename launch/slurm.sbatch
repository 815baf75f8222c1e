#!/usr/bin/env bash
# One Slurm node, a GPU for each PE:  sbatch launch/slurm.sbatch script.py [args]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=2
set -euo pipefail

# Of each PE's cores, one is left for its engine thread.
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > 1 ? SLURM_CPUS_PER_TASK - 1 : 1))

# A PE maps its peers' GPU memory, so it must see every GPU: no --gpus-per-task, and no binding.
# --mpi is pmix for Open MPI and pmi2 for MPICH; `srun --mpi=list` shows what the cluster has.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --gpu-bind=none python3 "$@"

#!/usr/bin/env bash
# Several PEs on one GPU, side by side under MPS:  launch/shared-gpu.sh 4 script.py [args]
# `pyshmem run` does this by itself. MPS needs neither root nor any change to the card's settings.
set -euo pipefail

# A short path, because the folder holds Unix sockets.
folder=$(mktemp -d /tmp/mps-XXXXXX)
export CUDA_MPS_PIPE_DIRECTORY=$folder/pipe CUDA_MPS_LOG_DIRECTORY=$folder/log
mkdir "$CUDA_MPS_PIPE_DIRECTORY" "$CUDA_MPS_LOG_DIRECTORY"
trap 'echo quit | timeout 10 nvidia-cuda-mps-control || true; rm -rf "$folder"' EXIT

# The daemon takes the first visible GPU, which its clients then know as device 0.
gpus=${CUDA_VISIBLE_DEVICES:-0}
CUDA_VISIBLE_DEVICES=${gpus%%,*} nvidia-cuda-mps-control -d
CUDA_VISIBLE_DEVICES=0 "$(dirname "$0")/mpirun.sh" "$@"

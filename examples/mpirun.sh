#!/usr/bin/env bash
# Checks the ranks, then trains a small model with overlap. Arguments go to Megatron.
# Usage: [RANKS=16] [MPIRUN="mpirun --hostfile hosts --bind-to none"] examples/mpirun.sh [FLAG ...]
# It works with Open MPI and MPICH. Several nodes need `pip install mpi4py`.
set -euo pipefail
# Open MPI takes neither PATH nor other variables to other nodes, so the command carries both.
# Megatron insists on this one under tensor parallelism.
launch=(${MPIRUN:-mpirun --bind-to none} -np "${RANKS:-2}"
    env CUDA_DEVICE_MAX_CONNECTIONS=1 "$(command -v te-backend)")

"${launch[@]}" check
"${launch[@]}" pretrain $(<"$(dirname "$0")/overlap.flags") "$@"

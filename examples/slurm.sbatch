#!/usr/bin/env bash
# Checks the nodes, then trains a small model with overlap. Arguments go to Megatron.
# Usage, from the repository's root: sbatch [--partition NAME] examples/slurm.sbatch [FLAG ...]
#SBATCH --job-name te-backend
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 8
# Not --gpus-per-task, which can hide from a rank the GPUs whose memory it has to map.
#SBATCH --gpus-per-node 8
#SBATCH --time 15
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron insists on it under tensor parallelism

srun --kill-on-bad-exit te-backend check
srun --kill-on-bad-exit te-backend pretrain $(<examples/overlap.flags) "$@"

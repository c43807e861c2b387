#!/usr/bin/env bash
# Checks one node, then trains a small model with overlap. Arguments go to Megatron.
# Usage: [RANKS=8] examples/torchrun.sh [FLAG ...]
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron insists on it under tensor parallelism
launch=(torchrun --nproc-per-node "${RANKS:-2}" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0
    --local-addr 127.0.0.1 --no-python)

"${launch[@]}" te-backend check
"${launch[@]}" te-backend pretrain $(<"$(dirname "$0")/overlap.flags") "$@"

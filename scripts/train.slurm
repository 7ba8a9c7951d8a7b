#!/usr/bin/env bash
# One torchrun agent on each node. The arguments are those of `moe-fp8 train`:
#   sbatch --nodes 2 scripts/train.slurm configs/small.yaml expert_model_parallel_size=16 save=checkpoints
# With `save`, a job that is requeued or submitted again goes on from its newest checkpoint.
#SBATCH --job-name=moe-fp8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Megatron's overlap of communication needs kernels to start in the order in which they are issued.
export CUDA_DEVICE_MAX_CONNECTIONS=1

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
  -m moe_fp8 train "$@"

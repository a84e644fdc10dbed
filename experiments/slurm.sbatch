#!/bin/bash
# A scan as a job array that survives pre-emption:
#     sbatch experiments/slurm.sbatch classify --data=DIR --scan=... --out=SHARED/run
# Each task takes a slice of the trials, and the last to finish draws the report.
# --out is a folder that all nodes share, or a gs:// or s3:// address.
# Slurm requeues after pre-emption but not at the time limit: then submit the whole array again.
#SBATCH --job-name=sae-jax
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, ask the job to save.
#SBATCH --signal=TERM@120

# That signal and the warning of a pre-emption reach job steps only, so sae-jax must be one.
srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" sae-jax "$@" \
    --task_index=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN)) \
    --task_count="$SLURM_ARRAY_TASK_COUNT"

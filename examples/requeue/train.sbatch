#!/bin/bash
# Submit it from this folder, with the arguments of train.py: sbatch train.sbatch HalfCheetah-v5
# A requeued job keeps its id, and so finds its checkpoint.
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec python -u train.py --checkpoint "checkpoint-$SLURM_JOB_ID.pickle" "$@"

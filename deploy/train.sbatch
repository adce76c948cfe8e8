#!/bin/bash
# Serves pool.toml beside train.py, which calls Pool.connect. Submit it from their folder.
# The trainer, its envs and all servers share what is asked for here, so fit it to their number.
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --gpus=2
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

# Two jobs on one node must not find each other's pools.
export ENVPOOL_MGR_RUN_DIR="${TMPDIR:-/tmp}/envpool-mgr-job-$SLURM_JOB_ID"

# If serve is killed, as for lack of memory, it is started again, and each env loses one episode.
(
    trap 'kill "$serve"; wait "$serve"; exit' TERM
    for _ in 1 2 3 4 5; do
        envpool-mgr serve pool.toml &
        serve=$!
        wait "$serve" && break
    done
) &
server=$!
trap 'kill "$server" || true; wait; rm -rf "$ENVPOOL_MGR_RUN_DIR"' EXIT
# Slurm stops a job with SIGTERM to every process. This lets the trainer save before the script ends.
trap 'exit 143' TERM

for _ in $(seq 60); do
    envpool-mgr status > /dev/null 2>&1 && break
    sleep 1
done
# Unbuffered, or the trainer's last lines would be lost when the job is stopped.
python -u train.py

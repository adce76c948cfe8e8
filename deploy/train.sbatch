#!/bin/bash
# Serves pool.toml beside train.py, which calls Pool.connect. Submit it from their folder.
#SBATCH --nodes=1
#SBATCH --gpus=2
#SBATCH --time=24:00:00
#SBATCH --requeue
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

for _ in $(seq 60); do
    envpool-mgr status > /dev/null 2>&1 && break
    sleep 1
done
python train.py

#!/usr/bin/env bash
# A run as a plain batch job, with one rank a node. Overrides follow the script's name:
#   sbatch examples/train.sbatch environment=pong
#SBATCH --job-name=rollcast
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the limit, save and stop. `rollcast train --resume RUN` goes on from there.
# B: and `exec` below send the signal to Rollcast itself, which a run with one rank needs.
#SBATCH --signal=B:USR2@180

# A requeued job keeps its id, so it finds its own folder and continues.
exec rollcast train "run_dir=runs/job-$SLURM_JOB_ID" resume=auto "$@"

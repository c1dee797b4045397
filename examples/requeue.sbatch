#!/bin/bash
# sbatch examples/requeue.sbatch scripts/train_example.py --steps 1000000
# Two minutes before the time limit the ranks get SIGUSR1. Once they have saved and left, the job is requeued.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, forgelaunch is the batch shell, and so gets its signal.
exec forgelaunch run --requeue --max-restarts 3 --shutdown-timeout 90 "$@"

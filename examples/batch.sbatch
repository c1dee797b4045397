#!/bin/bash
# sbatch examples/batch.sbatch train.py --lr 3e-4
# forgelaunch calls srun itself, and starts one worker for each GPU of each node.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00

forgelaunch probe --quick || exit
exec forgelaunch run "$@"

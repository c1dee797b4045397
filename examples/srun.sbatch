#!/bin/bash
# sbatch examples/srun.sbatch train.py --lr 3e-4
# One task for each GPU, and one worker in each task. One task a node works too, and starts sooner.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00

srun forgelaunch run "$@"

"""What started this process: a batch scheduler, and srun or mpirun."""

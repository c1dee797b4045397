"""Ways to get a node running on each host: locally, by ssh, through SLURM, or by letting in those that call."""

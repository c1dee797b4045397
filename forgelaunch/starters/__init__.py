"""Ways to get a node process running on a host: locally, by ssh, by srun."""

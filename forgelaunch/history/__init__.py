"""What earlier runs and probes have found of each host."""

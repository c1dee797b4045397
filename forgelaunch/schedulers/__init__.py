"""Batch schedulers, behind one protocol. SLURM is the only one so far."""

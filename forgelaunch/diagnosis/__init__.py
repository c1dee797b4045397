"""Pure functions from evidence to faults."""

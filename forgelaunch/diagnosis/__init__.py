"""Pure functions from evidence to faults and warnings."""

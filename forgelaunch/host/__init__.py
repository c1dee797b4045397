"""What one host has: its GPUs, its network interfaces, its limits, and the variables that its workers get."""

"""What can be set, the layers that set it, and the host files."""

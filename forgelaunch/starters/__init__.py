"""Ways to get a node process running on a host: locally, by ssh, or through a scheduler."""

"""How fast a job goes, and why it goes no faster. Pure."""

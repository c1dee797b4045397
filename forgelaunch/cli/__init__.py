"""The commands, and everything that is drawn."""

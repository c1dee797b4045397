"""The process that the user started: its plan, its output, its signals."""

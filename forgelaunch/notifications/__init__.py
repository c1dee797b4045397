"""Telling a run's events to programs outside it. None of them can hold the job up, or change how it ends."""

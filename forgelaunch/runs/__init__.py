"""What a run leaves on disk, and how another process reads it."""

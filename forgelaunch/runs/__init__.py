"""What a run tells the world outside it, and leaves on disk: events, logs, hooks, metrics and the hosts' history."""

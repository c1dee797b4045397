"""What may be imported ahead of a script, without changing what the script does. Standard library only."""

"""Looking at the script's weights, losses, batches and checkpoints, from hooks in the script's own thread."""

"""The messages between the coordinator and its nodes, and the channel that carries them."""

"""Nodes that start themselves: the leader lets the others in, and each follower relays for its own node."""
